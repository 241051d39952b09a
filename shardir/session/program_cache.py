"""The programs of one model, by the digests of their traces. They all work on the same state."""

import warnings
from collections import Counter, OrderedDict
from collections.abc import Container, Mapping
from dataclasses import replace
from functools import partial

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.env import Env
from shardir.backend.random_streams import RandomStreams
from shardir.comm.agreement import together
from shardir.dialects.convention import ADAM_MOMENTS, Held, convention_of, set_convention
from shardir.dialects.module import states_of
from shardir.dialects.settings import options_of, update_options
from shardir.eager.state.live_state import LiveState
from shardir.frontend.export import program_of
from shardir.frontend.traced_step import TracedStep
from shardir.options.definitions import Options
from shardir.passes.sharding.zero import zero_axes
from shardir.runtime.executable import Executable
from shardir.runtime.room import Room
from shardir.runtime.sharded_state import Entry, listed
from shardir.session.compiler import compile_program
from shardir.session.traces.cache import OFTEN, Selection
from shardir.support.caches import clear_shape_caches
from shardir.support.errors import ShardirError, ShardirWarning

MAX_PROGRAMS = 64
"""The least recently used one goes first."""


class ProgramCache:
    """Every rank asks for the same digests in the same order, so all compile, and evict, together."""

    def __init__(self, live: LiveState, envs: Mapping[int, Env], backend: str) -> None:
        """`envs` are those that the state was started in."""
        self.compiles = 0
        self.zero: int | None = None
        """The ZeRO stage. If it is open, the first program chooses it for all."""
        self.held = Held()
        """What the loop is known to hold beside the programs, which a memory limit must leave room for."""
        self._zero_group: int | None = None
        self._awaits_budget = False
        self._live, self._state, self._backend = live, live.bindings.state, backend
        self._world, self._first_envs = live.bindings.world, envs
        self._programs: OrderedDict[str, Executable] = OrderedDict()
        self._generation = live.generation
        self._causes: Counter[str] = Counter()

    def add_first(self, digest: str, executable: Executable) -> None:
        """For a program that has started the state itself."""
        self._programs[digest], self.compiles, self.zero = (
            executable,
            1,
            options_of(executable.module).zero or 0,
        )
        self._zero_group = options_of(executable.module).zero_group

    def await_budget(self) -> None:
        """Leaves the layouts to the first program with a backward pass. Those before it are drafts, which it drops."""
        self._awaits_budget = True

    def plan_again(self, held: Held, options: Options) -> None:
        """Has the next program choose the layouts and whatever `options` leave open anew, with room for `held`."""
        self.close()
        self.held = held
        self.zero = options.zero
        self._zero_group = options.zero_group
        self.await_budget()

    def has(self, digest: str) -> bool:
        return digest in self._programs and self._generation == self._live.generation

    def get(self, selection: Selection) -> Executable:
        """Collective."""
        if self._generation != self._live.generation:
            self.close()
            self._generation = self._live.generation
        if (digest := selection.guard.digest) not in self._programs:
            assert selection.traced, "the trace cache traces whatever has no program"
            self._programs[digest] = self._compile(selection.traced)
            self._count(selection.cause)
            if len(self._programs) > MAX_PROGRAMS:
                self._programs.popitem(last=False)[1].close()
                clear_shape_caches()
        self._programs.move_to_end(digest)
        self._follow_constants(self._programs[digest])
        return self._programs[digest]

    def close(self) -> None:
        while self._programs:
            self._programs.popitem()[1].close()

    def _compile(self, traced: TracedStep) -> Executable:
        state, world = self._state, self._world
        export = partial(
            program_of, traced, state.mesh, has_state=True, strict_plan=not self.compiles
        )
        module = together(world.all_gather_object, export)[0].module
        more_moments = self.held.moments - ADAM_MOMENTS
        convention = replace(
            convention_of(module), more_moments=more_moments, keeps_gradients=self.held.gradients
        )
        set_convention(module, convention)
        is_draft = self._awaits_budget and not (convention.gradients or convention.input_gradients)
        if self._awaits_budget and not is_draft:
            self.close()
            state.provisional.update(state.entries)
        placed = self._placed_states(module)
        zero = 3 if is_draft and self.zero is None and state.zero_axes else self.zero
        update_options(module, zero=zero, zero_group=self._zero_group)
        compile_program(module, world, {name: entry.layout for name, entry in placed.items()})
        state.zero_axes, self._awaits_budget = zero_axes(module), is_draft
        if not is_draft:
            self.zero, self._zero_group = (
                options_of(module).zero or 0,
                options_of(module).zero_group,
            )
        rooms = {rank: self._room(rank, placed) for rank in world.ranks}
        envs = {rank: self._env(rank, traced, room) for rank, room in rooms.items()}
        executable = Executable(module, world, envs, self._backend)
        executable.start()
        states = states_of(module).items()
        new = [
            Entry.declared_by(op)
            for name, op in states
            if name not in placed and op.role != "captured"
        ]
        self._live.adopt(new, rooms)
        return executable

    def _placed_states(self, module: ModuleOp) -> dict[str, Entry]:
        """The state that earlier programs use, and whose layout is therefore fixed."""
        entries, states = self._state.entries.items(), states_of(module)
        placed = {
            n: entry
            for n, entry in entries
            if n not in self._state.provisional and entry.role != "captured"
        }
        if odd := [name for name in placed.keys() & states if not placed[name].fits(states[name])]:
            raise ShardirError(
                f"this step needs {listed(odd)} in another shape or dtype than the earlier ones did"
            )
        return placed

    def _room(self, rank: int, placed: Container[str]) -> Room:
        """A parameter that has a value gives it to its new master too."""
        shards = {name: shard for name, shard in self._state.shards[rank].items() if name in placed}
        moving = [variable.name for variable in self._state.variables]
        return Room(
            shards,
            (name for own in moving for name in (own, f"{own}.master") if name not in placed),
        )

    def _env(self, rank: int, traced: TracedStep, room: Room) -> Env:
        """Evaluation has a random state of its own, so that it leaves the course of training as it is."""
        first = self._first_envs[rank]
        rng = RandomStreams(first.rng.seed + 1) if traced.job.eval_mode else first.rng
        changing = frozenset(self._live.bindings.changed_constants)
        return replace(first, state=room, given=_blank, rng=rng, changing=changing)

    def _follow_constants(self, executable: Executable) -> None:
        """Graphs keep what they have computed from a constant, so they are built again when it first changes."""
        changed = self._live.bindings.changed_constants
        if any(len(env.changing) != len(changed) for env in executable.envs.values()):
            for env in executable.envs.values():
                env.changing = frozenset(changed)
            executable.build()

    def _count(self, cause: str) -> None:
        self.compiles += 1
        self._causes[cause] += 1
        if (
            self._causes[cause] == OFTEN
            and sum(count >= OFTEN for count in self._causes.values()) == 1
        ):
            warnings.warn(
                f"the step has compiled {OFTEN} more programs because {cause} changed. The results are right, but "
                "each new value costs a compile; keep a number that changes in a tensor, and pad to fewer shapes",
                ShardirWarning,
                stacklevel=2,
            )


def _blank(*_: object) -> torch.Tensor:
    """A later program's @startup only makes room. The values are moved in afterwards."""
    return torch.zeros(())
