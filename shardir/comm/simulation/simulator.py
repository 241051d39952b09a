"""A `World` that runs every rank's own graph in one process.

Each rank has a thread, but only one runs at a time, until it must wait for others. So a run is
deterministic, and when no rank can go on, that is a deadlock to report.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from shardir.backend.collectives.interface import Comm
from shardir.backend.collectives.shards import assemble
from shardir.comm.in_step.blocks import Details, OpenBlock
from shardir.comm.interrupts import signals_held
from shardir.comm.simulation.scheduler import Scheduler
from shardir.comm.simulation.simulated_comm import SimulatedComm
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.support.errors import ShardirError

T = TypeVar("T")

MAX_SIMULATED = 4096


class Simulator:
    """A `World` of all the ranks of a mesh, on one device."""

    simulated = True

    def __init__(self, mesh: Mesh, device: torch.device | str = "cpu") -> None:
        if mesh.size > MAX_SIMULATED:
            raise ShardirError(
                f"the simulator runs up to {MAX_SIMULATED} ranks, but the mesh has {mesh.size}"
            )
        self.ranks: Sequence[int] = range(mesh.size)
        self.device = torch.device(device)
        self._scheduler = Scheduler(mesh.size)
        self._comms = [SimulatedComm(rank, self._scheduler) for rank in self.ranks]

    @contextmanager
    def in_step(
        self,
        name: str,
        details: Details | None = None,
        *,
        numbered: bool = False,
        restores: bool = False,
        saves: bool = False,
    ) -> Generator[OpenBlock]:
        # One caller drives all the ranks, so they cannot differ. Only a signal handler could get in
        # the way.
        with signals_held() if saves or restores else nullcontext():
            yield OpenBlock(restores=restores)

    def all_alike(self, name: str, value: Callable[[], object]) -> bool:
        return True

    def unchecked(self) -> AbstractContextManager[OpenBlock]:
        return nullcontext(OpenBlock())

    def patiently(self) -> AbstractContextManager[None]:
        return nullcontext()

    def expect_equal(self, name: str, value: object, advice: str, team: int | None = None) -> None:
        pass

    def close(self) -> None:
        pass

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

    def all_gather_object(self, value: T) -> list[T]:
        return [value]

    def side_channel(self) -> Callable[[Any], list[Any]]:
        return self.all_gather_object

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def whole(
        self, layout: Layout, dtype: torch.dtype, shards: Mapping[int, torch.Tensor | None]
    ) -> torch.Tensor:
        return assemble(layout, shards)
