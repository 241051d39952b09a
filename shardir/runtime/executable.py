"""One compiled program, with a graph for each rank of this process."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.comm import shards
from shardir.backend.compile import compile_rank
from shardir.backend.env import Env
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import StoreOp
from shardir.dialects.module import body_ops, states_of
from shardir.dialects.settings import options_of
from shardir.runtime.anomalies import detecting_anomalies
from shardir.runtime.distributed.agreement import together
from shardir.runtime.distributed.interrupts import signals_held
from shardir.runtime.distributed.world import World
from shardir.runtime.live.shards import Shards
from shardir.runtime.live.tensor import as_tensor
from shardir.runtime.progress import Progress
from shardir.runtime.signature import Binding, ProgramSignature, Results
from shardir.runtime.state.sharded import Entry, on_processes

Cutter = Callable[[int, Layout, int], torch.Tensor]
"""Gives a rank's shard of an input, from the input's position, its layout and the rank."""


class Executable:
    def __init__(self, module: ModuleOp, world: World, envs: Mapping[int, Env], backend: str) -> None:
        self.module, self.world, self.envs, self._backend = module, world, envs, backend
        self.signature = ProgramSignature(module)
        self._is_exact = options_of(module).rng == "exact"
        self.written = frozenset(op.symbol for op in body_ops(module) if isinstance(op, StoreOp))
        """The states that a run changes."""
        states = states_of(module).items()
        self.captured = {name: Entry.declared_by(op).layout for name, op in states if op.role == "captured"}
        self.replays = "cudagraphs" in backend
        self.build()

    def build(self) -> None:
        """Makes each rank's graphs, again if an `Env` has changed."""
        with Progress("building the graphs"):
            self.programs, _ = together(
                self.world.all_gather_object,
                lambda: {rank: compile_rank(self.module, rank, env, self._backend) for rank, env in self.envs.items()},
            )

    def start(self) -> None:
        with Progress("starting up"):
            self.world.run(lambda rank: self.programs[rank].startup())

    def run(
        self,
        leaves: Sequence[Any],
        binding: Binding,
        hyperparameters: Mapping[int, Mapping[str, float]],
        cut: Cutter | None = None,
    ) -> Results:
        signature, device = self.signature, self.world.device
        cut = cut or (lambda index, layout, rank: shards.cut(leaves[index], layout, rank))
        scalars = [float(hyperparameters[group][name]) for group, name in signature.hyperparameters]

        def step(rank: int) -> list[Any]:
            inputs = [
                float(leaves[index]) if layout is None else cut(index, layout, rank).detach().to(device).contiguous()
                for index, layout in enumerate(binding.inputs)
            ]
            return self.programs[rank].step(*inputs, *scalars, symbols=binding.symbols)

        run = self._run_with_generators if self._is_exact and self.world.simulated else self.world.run
        with self._in_step(), _without_autocast(device), detecting_anomalies(self.world, self.programs, self.envs):
            results = self._whole(run(step), binding)
        return signature.unpack(results, binding.symbols)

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
            call.writes = bool(self.written)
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

    def _whole(self, by_rank: Sequence[Sequence[Any]], binding: Binding) -> list[Any]:
        results = []
        for position, parts in enumerate(zip(*by_rank, strict=True)):
            result, held = binding.results[position], dict(zip(self.world.ranks, parts, strict=True))
            if result is None:
                results.append(parts[0])
            elif position in self.signature.stored:
                results.append(self._live(*result, held))
            else:
                results.append(self.world.whole(*result, held))
        return results

    def _live(self, layout: Layout, dtype: torch.dtype, held: Mapping[int, torch.Tensor | None]) -> torch.Tensor:
        """A result that stays sharded. It is copied, since it may be a state or a CUDA graph's buffer."""
        nothing = torch.empty(0, dtype=dtype, device=self.world.device)
        tensors = [held[rank] if layout.holds(layout.mesh.coords(rank)) else None for rank in self.world.ranks]
        parts = Shards.of(self.world, on_processes(layout), (nothing if part is None else part for part in tensors))
        return as_tensor(parts.clone().reduced())


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """The trace has made autocast's casts part of the program."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()
