"""A `World` that runs every rank's own graph in one process.

Each rank has a thread, but only one runs at a time, until it must wait for others. So a run is
deterministic, and when no rank can go on, that is a deadlock to report.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

from shardir.backend.collectives.interface import Comm
from shardir.backend.collectives.shards import assemble
from shardir.comm.alone import Alone
from shardir.comm.in_process import InProcess
from shardir.comm.interrupts import signals_held
from shardir.comm.simulation.scheduler import Scheduler
from shardir.comm.simulation.simulated_comm import SimulatedComm
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.support.errors import ShardirError

T = TypeVar("T")

MAX_SIMULATED = 4096


class Simulator(Alone, InProcess):
    """A `World` of all the ranks of a mesh, on one device."""

    def __init__(self, mesh: Mesh, device: torch.device | str = "cpu") -> None:
        if mesh.size > MAX_SIMULATED:
            raise ShardirError(
                f"the simulator runs up to {MAX_SIMULATED} ranks, but the mesh has {mesh.size}"
            )
        self.ranks: Sequence[int] = range(mesh.size)
        self.device = torch.device(device)
        self._scheduler = Scheduler(mesh.size)
        self._comms = [SimulatedComm(rank, self._scheduler) for rank in self.ranks]

    def comm(self, rank: int) -> Comm:
        return self._comms[rank]

    def run(self, function: Callable[[int], T]) -> list[T]:
        # Ctrl-C takes effect once all ranks have finished, since they update their state in place.
        with signals_held():
            return [function(0)] if len(self.ranks) == 1 else self._run_in_threads(function)

    def _run_in_threads(self, function: Callable[[int], T]) -> list[T]:
        grad = torch.is_grad_enabled()
        inference = torch.is_inference_mode_enabled()
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

        def as_the_caller(rank: int) -> T:  # these modes belong to a thread
            if stream is not None:
                torch.cuda.set_stream(stream)
            with (
                torch.inference_mode(inference),
                torch.set_grad_enabled(grad),
                self._comms[rank].running(),
            ):
                return function(rank)

        return self._scheduler.run(as_the_caller)

    def whole(
        self, layout: Layout, dtype: torch.dtype, shards: Mapping[int, torch.Tensor | None]
    ) -> torch.Tensor:
        return assemble(layout, shards)
