"""One compiled program, with a graph for each rank of this process."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.collectives import shards
from shardir.backend.compile import RankProgram, compile_rank
from shardir.backend.env import Env
from shardir.backend.rank_graphs import Paused
from shardir.comm.agreement import together
from shardir.comm.interrupts import signals_held
from shardir.comm.world import World
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.blocks.repetition import states_named_by
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.module import states_of, steps_of
from shardir.dialects.settings import options_of
from shardir.interop.autocast import without_autocast
from shardir.interop.transfers import input_on
from shardir.runtime.anomalies import detecting_anomalies
from shardir.runtime.draws import drawing, generator_of
from shardir.runtime.sharded_state import Entry, on_processes
from shardir.runtime.shards import ShardedTensor, Shards, shards_in
from shardir.runtime.signature import Binding, ProgramSignature, Results
from shardir.support.caches import shape_cache
from shardir.support.progress import Progress

Cutter = Callable[[int, Layout, int], torch.Tensor]
"""Gives a rank's shard of an input, from the input's position, its layout and the rank."""

Resume = Callable[[dict[int, torch.Tensor]], list[Any]]
"""Runs the rest of a paused program on one rank, from that rank's shards of the seeds."""

_on_processes = shape_cache(on_processes)


class RunSnapshot(NamedTuple):
    """All that a run both changes and depends on, saved so that the run can be repeated."""

    states: Mapping[int, Mapping[str, torch.Tensor]]
    step: int
    generator: torch.Tensor | None


class Executable:
    """Runs a program on the local ranks, from global inputs to global results.

    `run` does a whole step. A program with a `dist.yield` runs in two phases instead: `begin` is
    its forward pass, and `resume` its backward pass. All three are collective.
    """

    def __init__(
        self, module: ModuleOp, world: World, envs: Mapping[int, Env], backend: str
    ) -> None:
        self.module = module
        self.world = world
        self.envs = envs
        self.backend = backend
        self.variants: list[Executable] = []
        """Other forms of the program, on the same state. They are built and closed with it."""
        self.signature = ProgramSignature(module)
        self._is_exact = options_of(module).rng == "exact"
        self._draws = not self._is_exact and _has_random_ops(module)
        self._generator = torch.default_generator if self._is_exact else generator_of(world.device)
        self.written = frozenset(states_named_by(module, StoreOp))
        """The states that a run changes."""
        self.used = self.written.union(states_named_by(module, LoadOp))
        states = states_of(module).items()
        self.captured = {
            name: Entry.declared_by(op).layout for name, op in states if op.role == "captured"
        }
        self.replays = "cudagraphs" in backend
        self.build()

    @without_autocast()
    def build(self) -> None:
        """Compiles each rank's graphs. Call it again after an `Env` has changed."""

        def compile_ranks() -> dict[int, RankProgram]:
            return {
                rank: compile_rank(self.module, rank, env, self.backend)
                for rank, env in self.envs.items()
            }

        with Progress("building the graphs"):
            self.programs, _ = together(self.world.all_gather_object, compile_ranks)
        for variant in self.variants:
            variant.build()

    @without_autocast()
    def start(self) -> None:
        """Runs @startup, which makes the shards of the state."""
        with Progress("starting up"):
            self.world.run(lambda rank: self.programs[rank].startup())

    def run(
        self,
        leaves: Sequence[Any],
        binding: Binding,
        hyperparameters: Mapping[int, Mapping[str, float]],
        cut: Cutter | None = None,
    ) -> Results:
        """Runs one step on a flattened batch. `cut` replaces the usual way to shard the batch."""
        scalars = [
            float(hyperparameters[group][name]) for group, name in self.signature.hyperparameters
        ]
        with self._drawing(), self._running():
            results = self._collect(self._start(leaves, scalars, binding, cut), binding)
        return self.signature.unpack(results, binding.symbols)

    def begin(
        self, leaves: Sequence[Any], binding: Binding, cut: Cutter | None
    ) -> tuple[list[Shards], list[bool], list[Resume]]:
        """Runs a program up to its `dist.yield`.

        Returns the outputs, whether the rest of the program reads each, and what `resume` needs.
        """
        with self._drawing(), self._running():
            paused: list[Paused] = self._start(leaves, (), binding, cut)
            outputs = self._collect([rank.outputs for rank in paused], binding)
        are_read = [any(flags) for flags in zip(*(rank.are_read for rank in paused), strict=True)]
        return outputs, are_read, [rank.resume for rank in paused]

    def resume(
        self, paused: Sequence[Resume], seeds: Mapping[int, Shards], binding: Binding
    ) -> list[Shards]:
        """Runs the rest of a program with the outputs' gradients, and returns its results."""
        resumes = dict(zip(self.world.ranks, paused, strict=True))

        def finish(rank: int) -> list[Any]:
            return resumes[rank]({index: seed.tensors[rank] for index, seed in seeds.items()})

        with self._running(writes=False):
            return self._collect(self.world.run(finish), binding, self.signature.yielded)

    def before_run(self) -> RunSnapshot:
        """Returns a snapshot with which `repeating` can do the next run again."""
        states = {
            rank: {name: env.state[name].clone() for name in self.written & env.state.keys()}
            for rank, env in self.envs.items()
        }
        step = next(iter(self.envs.values())).rng.step
        generator = self._generator.get_state() if self._is_exact or self._draws else None
        return RunSnapshot(states, step, generator)

    @contextmanager
    def repeating(self, before: RunSnapshot) -> Generator[None]:
        """Makes a run in the block repeat the one that followed `before`, and leave no trace."""
        after = self.before_run()
        self._go_back_to(before)
        try:
            yield
        finally:
            self._go_back_to(after)

    def close(self) -> None:
        """Drops the graphs and their buffers. The state stays."""
        self.programs.clear()
        for variant in self.variants:
            variant.close()

    def _go_back_to(self, snapshot: RunSnapshot) -> None:
        for rank, env in self.envs.items():
            env.rng.step = snapshot.step
            for name, value in snapshot.states[rank].items():
                env.state[name].copy_(value)
        if snapshot.generator is not None:
            self._generator.set_state(snapshot.generator)

    def _start(
        self, leaves: Sequence[Any], scalars: Sequence[float], binding: Binding, cut: Cutter | None
    ) -> list[Any]:
        """Shards the inputs and calls each rank's graph. Returns what each rank gave."""
        world = self.world
        layouts = binding.inputs
        live = {
            index: shards_in(leaf, on_processes(layout), world).cast(leaf.dtype)
            for index, (leaf, layout) in enumerate(zip(leaves, layouts, strict=True))
            if layout and isinstance(leaf, ShardedTensor)
        }
        batch = len(leaves) - len(self.signature.seed_dtypes)

        def shard(index: int, layout: Layout, rank: int) -> torch.Tensor:
            if index in live:
                return live[index].tensors[rank]
            if cut and index < batch:
                return cut(index, layout, rank)
            return shards.cut(leaves[index], layout, rank)

        def step(rank: int) -> Any:
            inputs = [
                float(leaves[index])
                if layout is None
                else input_on(world.device, shard(index, layout, rank).detach())
                for index, layout in enumerate(layouts)
            ]
            symbols = binding.symbols
            if binding.rows is not None:
                indices, counts = binding.rows[rank]
                inputs[batch:batch] = (input_on(world.device, index) for index in indices)
                symbols = {**symbols, **counts}
            return self.programs[rank].step(*inputs, *scalars, symbols=symbols)

        if self._is_exact and world.simulated:
            return self._run_with_generators(step)
        return world.run(step)

    def _drawing(self) -> AbstractContextManager[None]:
        if not self._draws:
            return nullcontext()
        return drawing([env.rng for env in self.envs.values()], self.world)

    @contextmanager
    def _running(self, writes: bool = True) -> Generator[None]:
        anomalies = detecting_anomalies(self.world, self.programs, self.envs)
        with self._in_step(writes and bool(self.written)), without_autocast(), anomalies:
            yield

    @contextmanager
    def _in_step(self, writes: bool) -> Generator[None]:
        """Tells the world that a program runs, and on failure whether it has written state.

        A run that fails before its first write leaves the ranks as they were, so training can go
        on.
        """
        generator = torch.get_rng_state() if self._is_exact else None
        for env in self.envs.values():
            env.has_written = False
        with self.world.in_step("a program") as call:
            call.writes = writes
            try:
                yield
            except BaseException:
                call.writes = any(env.has_written for env in self.envs.values())
                if generator is not None and not call.writes:
                    # The ranks may have stopped at different draws.
                    torch.set_rng_state(generator)
                raise

    def _run_with_generators(self, step: Callable[[int], list[Any]]) -> list[list[Any]]:
        """Runs simulated ranks, each with its own copy of torch's generator, as processes have."""
        copies = [torch.default_generator.clone_state() for _ in self.envs]
        for env, copy in zip(self.envs.values(), copies, strict=True):
            env.rng.exact = copy
        with signals_held():
            results = self.world.run(step)
            torch.set_rng_state(copies[0].get_state())
        return results

    def _collect(
        self, by_rank: Sequence[Sequence[Any]], binding: Binding, first: int = 0
    ) -> list[Any]:
        """Returns the results from position `first` on, each as a global value or as `Shards`."""
        results = []
        addresses = set[int]()
        for position, parts in enumerate(zip(*by_rank, strict=True), first):
            result = binding.results[position]
            held = dict(zip(self.world.ranks, parts, strict=True))
            if result is None:
                results.append(parts[0])
            elif position in self.signature.sharded:
                results.append(self._shards(*result, held, addresses))
            else:
                results.append(self.world.whole(*result, held))
        return results

    def _shards(
        self, layout: Layout, dtype: torch.dtype, held: Mapping[int, Any], addresses: set[int]
    ) -> Shards:
        """Returns a result as `Shards` with memory of its own. `addresses` are those in use so far.

        Two results may be one tensor, such as the gradients of two summands.
        """
        layout = _on_processes(layout)
        tensors = {}
        for rank, part in held.items():
            if layout.at and not layout.holds(layout.mesh.coords(rank)):
                part = torch.empty(0, dtype=dtype, device=self.world.device)
            if part.data_ptr() in addresses:
                tensors[rank] = part.clone(memory_format=torch.contiguous_format)
            else:
                tensors[rank] = part.contiguous()
            addresses.add(part.data_ptr())
        return Shards(self.world, layout, tensors)


class Form(NamedTuple):
    """A form of a program, dense or packed, with all that it needs to run on one batch."""

    executable: Executable
    leaves: Sequence[Any]
    binding: Binding
    cut: Cutter | None


def _has_random_ops(module: ModuleOp) -> bool:
    ops = (op for step in steps_of(module) for op in step.body.block.ops)
    return any(isinstance(op, AtenOp) and op.is_random for op in ops)
