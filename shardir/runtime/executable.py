"""One compiled program, with a graph for each rank of this process."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.comm import shards
from shardir.backend.compile import compile_rank
from shardir.backend.env import Env
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import StoreOp
from shardir.dialects.module import body_ops, setting
from shardir.runtime.anomalies import detecting_anomalies
from shardir.runtime.distributed.agreement import together
from shardir.runtime.distributed.interrupts import signals_held
from shardir.runtime.distributed.world import World
from shardir.runtime.progress import Progress
from shardir.runtime.signature import ProgramSignature, Results

Cutter = Callable[[int, Layout, int], torch.Tensor]
"""Gives a rank's shard of an input, from the input's position, its layout and the rank."""


class Executable:
    def __init__(self, module: ModuleOp, world: World, envs: Mapping[int, Env], backend: str) -> None:
        self.world, self.envs = world, envs
        self.signature = ProgramSignature(module)
        self._is_exact = setting(module, "rng") == "exact"
        self._writes_state = any(isinstance(op, StoreOp) for op in body_ops(module))
        with Progress("building the graphs"):
            self.programs, _ = together(
                world.all_gather_object,
                lambda: {rank: compile_rank(module, rank, env, backend) for rank, env in envs.items()},
            )

    def start(self) -> None:
        with Progress("starting up"):
            self.world.run(lambda rank: self.programs[rank].startup())

    def run(
        self, leaves: Sequence[Any], hyperparameters: Mapping[int, Mapping[str, float]], cut: Cutter | None = None
    ) -> Results:
        signature, device = self.signature, self.world.device
        cut = cut or (lambda index, layout, rank: shards.cut(leaves[index], layout, rank))
        scalars = [float(hyperparameters[group][name]) for group, name in signature.hyperparameters]

        def step(rank: int) -> list[Any]:
            inputs = [
                float(leaves[index]) if layout is None else cut(index, layout, rank).detach().to(device).contiguous()
                for index, layout in enumerate(signature.inputs)
            ]
            return self.programs[rank].step(*inputs, *scalars)

        run = self._run_with_generators if self._is_exact and self.world.simulated else self.world.run
        with self._in_step(), detecting_anomalies(self.world, self.programs, self.envs):
            results = self._whole(run(step))
        return signature.unpack(results)

    def close(self) -> None:
        """Drops the graphs and their buffers. The state stays."""
        self.programs.clear()

    @contextmanager
    def _in_step(self) -> Generator[None]:
        """A run that fails before its first write leaves the ranks as they were, so training can go on."""
        generator = torch.get_rng_state() if self._is_exact else None
        for env in self.envs.values():
            env.has_written = False
        with self.world.in_step("a program") as call:
            call.writes = self._writes_state
            try:
                yield
            except BaseException:
                call.writes = any(env.has_written for env in self.envs.values())
                if generator is not None and not call.writes:  # the ranks may have stopped at different draws
                    torch.set_rng_state(generator)
                raise

    def _run_with_generators(self, step: Callable[[int], list[Any]]) -> list[list[Any]]:
        """Simulated ranks each draw from a copy of torch's generator, as the processes of a real run would."""
        copies = [torch.default_generator.clone_state() for _ in self.envs]
        for env, copy in zip(self.envs.values(), copies, strict=True):
            env.rng.exact = copy
        with signals_held():
            results = self.world.run(step)
            torch.set_rng_state(copies[0].get_state())
        return results

    def _whole(self, by_rank: Sequence[Sequence[Any]]) -> list[Any]:
        return [
            self.world.whole(*result, dict(zip(self.world.ranks, parts, strict=True))) if result else parts[0]
            for result, parts in zip(self.signature.results, zip(*by_rank, strict=True), strict=True)
        ]
