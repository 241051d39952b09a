"""One compiled program, with a graph for each rank of this process."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.collectives import shards
from shardir.backend.env import Env
from shardir.comm.agreement import together
from shardir.comm.groups import PeerError
from shardir.comm.interrupts import signals_held
from shardir.comm.world import World
from shardir.dialects.aten.op import AtenOp, CallOp
from shardir.dialects.blocks.repetition import states_named_by
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.module import body_ops, states_of, steps_of
from shardir.dialects.settings import options_of
from shardir.interop.autocast import without_autocast
from shardir.interop.private.adapters import original_name
from shardir.interop.private.op_schemas import find_op
from shardir.runtime import on_rank
from shardir.runtime.anomalies import detecting_anomalies
from shardir.runtime.draws import drawing, generator_of
from shardir.runtime.sharded_state import Entry, on_processes
from shardir.runtime.shards import ShardedTensor, Shards, shards_in
from shardir.runtime.signature import Binding, ProgramSignature, Results
from shardir.support.caches import shape_cache
from shardir.support.progress import Progress

Cutter = Callable[[int, Layout, int], torch.Tensor]
"""Gives a rank's shard of an input, from the input's position, its layout and the rank."""

Resume = Mapping[int, Callable[[dict[int, torch.Tensor]], list[Any]]]
"""For each rank, what runs the rest of a paused program from that rank's shards of the seeds."""

_on_processes = shape_cache(on_processes)


class RunSnapshot(NamedTuple):
    """All that a run both changes and depends on, saved so that the run can be repeated."""

    states: Mapping[int, on_rank.State] | None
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
        self._draws = not self._is_exact and has_random_ops(module)
        self._generator = torch.default_generator if self._is_exact else generator_of(world.device)
        self.written = frozenset(states_named_by(module, StoreOp))
        """The states that a run changes."""
        self.used = self.written.union(states_named_by(module, LoadOp))
        states = states_of(module).items()
        self.captured = {
            name: Entry.declared_by(op).layout for name, op in states if op.role == "captured"
        }
        self.replays = "cudagraphs" in backend
        self.programs: on_rank.Programs = {}
        self._custom_ops = custom_ops_in(module)
        self._kernels: list[object] = []
        self.build()

    @without_autocast()
    def build(self) -> None:
        """Compiles each rank's graphs. Call it again after an `Env` has changed."""
        world = self.world

        def compile_ranks() -> on_rank.Programs:
            world.share_ops(self._custom_ops)
            self._kernels = _kernels_of(self._custom_ops)
            envs = self._shared_envs
            (modules,) = world.map(partial(on_rank.just, self.module))
            build = partial(on_rank.build, modules, envs, self.backend)
            if not world.remote:
                return world.map(build)[0]
            # A worker that fails where no rank can be waiting for it need not abort its groups.
            world.run(partial(on_rank.open_groups, modules, envs))
            (programs,) = world.map(build, communicates=self.replays)
            world.run(partial(on_rank.just, None))
            return programs

        with Progress("building the graphs"):
            self.programs, _ = together(world.all_gather_object, compile_ranks)
        for variant in self.variants:
            variant.build()

    @without_autocast()
    def start(self) -> None:
        """Runs @startup, which makes the shards of the state."""
        own = self.world.scatter({rank: (env.state, env.given) for rank, env in self.envs.items()})
        with Progress("starting up"):
            states = self.world.run(partial(on_rank.start, self.programs, self._shared_envs, own))
        for env, state in zip(self.envs.values(), states, strict=True):
            env.state.update(state)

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
    ) -> tuple[list[Shards], list[bool], Resume]:
        """Runs a program up to its `dist.yield`.

        Returns the outputs, whether the rest of the program reads each, and what `resume` needs.
        """
        with self._drawing(), self._running():
            *results, flags, resume = self._start(leaves, (), binding, cut)
            outputs = self._collect(results, binding)
        return outputs, [any(own) for own in zip(*flags.values(), strict=True)], resume

    def resume(self, paused: Resume, seeds: Mapping[int, Shards], binding: Binding) -> list[Shards]:
        """Runs the rest of a program with the outputs' gradients, and returns its results."""
        first = self.signature.yielded
        tensors = {index: seed.tensors for index, seed in seeds.items()}
        kept = self._kept(binding, range(first, len(binding.results)))
        with self._running(writes=False):
            finish = partial(on_rank.resume, paused, self._shared_envs, tensors, kept)
            return self._collect(self.world.map(finish, communicates=True), binding, first)

    def copy_states(
        self, names: Collection[str], copy: Callable[[torch.Tensor], torch.Tensor] = torch.clone
    ) -> Mapping[int, on_rank.State]:
        """Returns each rank's copies of those of the named states that it holds."""
        return self.world.map(partial(on_rank.copy_states, self._shared_envs, names, copy))[0]

    def before_run(self) -> RunSnapshot:
        """Returns a snapshot with which `repeating` can do the next run again."""
        states = self.copy_states(self.written) if self.written else None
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
        self.programs = {}
        for variant in self.variants:
            variant.close()

    @property
    def _shared_envs(self) -> on_rank.Envs:
        return self.world.share_envs(self.envs)

    def _go_back_to(self, snapshot: RunSnapshot) -> None:
        for env in self.envs.values():
            env.rng.step = snapshot.step
        if snapshot.states is not None:
            self.world.for_each(partial(on_rank.restore_states, self._shared_envs, snapshot.states))
        if snapshot.generator is not None:
            self._generator.set_state(snapshot.generator)

    def _start(
        self, leaves: Sequence[Any], scalars: Sequence[float], binding: Binding, cut: Cutter | None
    ) -> Sequence[Mapping[int, Any]]:
        """Shards the inputs and calls each rank's graph. Returns each result, by rank."""
        world = self.world
        batch = len(leaves) - len(self.signature.seed_dtypes)
        from_plan = len(next(iter(binding.rows.values())).tensors) if binding.rows else 0
        live = {
            index + from_plan * (index >= batch): (
                shards_in(leaf, on_processes(layout), world).cast(leaf.dtype).tensors
            )
            for index, (leaf, layout) in enumerate(zip(leaves, binding.inputs, strict=True))
            if layout and isinstance(leaf, ShardedTensor)
        }

        def argument(index: int, layout: Layout | None, rank: int) -> torch.Tensor | float | None:
            if layout is None:
                return float(leaves[index])
            if isinstance(leaves[index], ShardedTensor):
                return None
            if cut and index < batch:
                return cut(index, layout, rank)
            return shards.cut(leaves[index], layout, rank)

        def inputs_of(rank: int) -> on_rank.Inputs:
            arguments = [argument(index, own, rank) for index, own in enumerate(binding.inputs)]
            if binding.rows is None:
                return on_rank.Inputs(arguments, binding.symbols)
            indices, counts = binding.rows[rank]
            arguments[batch:batch] = indices
            return on_rank.Inputs(arguments, {**binding.symbols, **counts})

        self._follow_custom_ops()
        inputs = world.scatter({rank: inputs_of(rank) for rank in world.ranks})
        kept = self._kept(binding, range(self.signature.yielded or len(binding.results)))
        step = partial(on_rank.step, self.programs, self._shared_envs, inputs, live, scalars, kept)
        with (
            self._with_own_generators()
            if self._is_exact and world.runs_all_ranks
            else nullcontext()
        ):
            return world.map(step, communicates=True)

    def _follow_custom_ops(self) -> None:
        """Builds the graphs anew if an op has been defined again, as when a cell is run twice."""
        if self._kernels != _kernels_of(self._custom_ops):
            self.build()
        self.world.share_ops(self._custom_ops)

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
                call.writes = self._has_written()
                if generator is not None and not call.writes:
                    # The ranks may have stopped at different draws.
                    torch.set_rng_state(generator)
                raise

    def _has_written(self) -> bool:
        if self.world.remote:
            with suppress(PeerError):  # which the caller is about to get anyway
                return any(self.world.run(partial(on_rank.has_written, self._shared_envs)))
        return any(env.has_written for env in self.envs.values())

    @contextmanager
    def _with_own_generators(self) -> Generator[None]:
        """Gives each rank its own copy of torch's generator, as those of `torchrun` have."""
        copies = [torch.default_generator.clone_state() for _ in self.envs]
        for env, copy in zip(self.envs.values(), copies, strict=True):
            env.rng.exact = copy
        with signals_held():
            yield
            torch.set_rng_state(copies[0].get_state())

    def _kept(self, binding: Binding, positions: range) -> list[on_rank.Kept]:
        """Returns those of some results that stay sharded, counted from the first of them."""
        return [
            on_rank.Kept(
                position - positions.start, _on_processes(own[0]) if own[0].at else None, own[1]
            )
            for position in self.signature.sharded
            if position in positions and (own := binding.results[position])
        ]

    def _collect(
        self, by_position: Sequence[Mapping[int, Any]], binding: Binding, first: int = 0
    ) -> list[Any]:
        """Returns the results from position `first` on, each as a global value or as `Shards`."""
        results = []
        for position, parts in enumerate(by_position, first):
            result = binding.results[position]
            if result is None:
                results.append(parts[self.world.ranks[0]])
            elif position in self.signature.sharded:
                results.append(Shards(self.world, _on_processes(result[0]), parts))
            else:
                results.append(self.world.whole(*result, parts))
        return results


class Form(NamedTuple):
    """A form of a program, dense or packed, with all that it needs to run on one batch."""

    executable: Executable
    leaves: Sequence[Any]
    binding: Binding
    cut: Cutter | None


def custom_ops_in(module: ModuleOp) -> list[str]:
    """Returns the names of the ops that a program calls and that torch does not have itself."""
    targets = {str(op.arg("target")) for op in body_ops(module) if isinstance(op, CallOp)}
    return sorted(target for target in targets if not target.startswith("aten."))


def _kernels_of(names: Sequence[str]) -> list[object]:
    return [find_op(original_name(name)) for name in names]


def has_random_ops(module: ModuleOp) -> bool:
    ops = (op for step in steps_of(module) for op in step.body.block.ops)
    return any(isinstance(op, AtenOp) and op.is_random for op in ops)
