"""The programs of one model, by the digests of their traces. They all work on the same state."""

import warnings
from collections import Counter, OrderedDict
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.env import Env
from shardir.backend.random_streams import RandomStreams
from shardir.dialects.compile_stage import update_record
from shardir.dialects.convention import ADAM_MOMENTS, Held, convention_of, set_convention
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.layout import Layout
from shardir.dialects.module import mesh_of, states_of
from shardir.dialects.offload import offloaded
from shardir.dialects.settings import options_of, update_options
from shardir.eager.state.live_state import LiveState
from shardir.frontend.export import program_of
from shardir.frontend.traced_step import TracedStep
from shardir.frontend.tracing.trace import Part
from shardir.options.definitions import Options
from shardir.passes.order import FOR_PARTS
from shardir.passes.searching.decisions import remembering
from shardir.passes.sharding.zero import zero_axes
from shardir.runtime.executable import Executable
from shardir.runtime.room import Room
from shardir.runtime.sharded_state import Entry, listed
from shardir.session.compiler import compile_program, on_every_rank
from shardir.session.meshes.choice import OpenMesh
from shardir.session.packing.forms import offer_packing
from shardir.session.siblings import Compiled, Siblings, first_sibling
from shardir.session.traces.cache import OFTEN, Selection
from shardir.support.caches import clear_shape_caches
from shardir.support.errors import ShardirError, ShardirWarning

MAX_PROGRAMS = 64
"""Past this many for the model, or for one of its parts, the least recently used one is dropped."""


class ProgramCache:
    """Compiles a trace when its digest is new, and fits the program to the state that exists.

    The first program chooses the layouts, the ZeRO stage and the offload, and later ones are pinned to them.
    Under a memory limit, only a program with a backward pass can choose well. Any before it is a
    draft, which is dropped when that one comes. The same holds while the mesh is open.

    Every rank asks for the same digests in the same order, so all compile, and evict, together.
    """

    def __init__(self, live: LiveState, envs: Mapping[int, Env], backend: str) -> None:
        """`envs` are those that the state was started in."""
        self.compiles = 0
        self.zero: int | None = None
        """The ZeRO stage, or None while it is open."""
        self.held = Held()
        """What the loop holds beside the programs. A memory limit must leave room for it."""
        self.has_parts = False
        """Whether a memory limit is shared by several programs in a call."""
        self.open_mesh: OpenMesh | None = None
        """Present until the first program with a backward pass has chosen the mesh."""
        self._options_of_mesh: Mapping[str, Any] = {}
        """What that choice has added to the options of such programs."""
        self._zero_group: int | None = None
        self._awaits_budget = False
        self._live = live
        self._state = live.bindings.state
        self._world = live.bindings.world
        self._backend = backend
        self._first_envs = envs
        self._programs: OrderedDict[str, Executable] = OrderedDict()
        self._parts: dict[str, Part | None] = {}
        """The part that each digest is of."""
        self._siblings = Siblings(self._world)
        self._generation = live.generation
        self._compiles_by_cause: Counter[tuple[Part | None, str]] = Counter()

    def add_first(self, digest: str, executable: Executable) -> None:
        """Takes in a program that has started the state itself, as that of `parallelize` does."""
        self._programs[digest] = executable
        self.compiles = 1
        self._keep_choices_of(executable.module)

    def start_with(self, options: Options) -> None:
        """Leaves the layouts, and whatever `options` do not fix, to the next program."""
        self.zero = options.zero
        self._zero_group = options.zero_group
        self._awaits_budget = bool(options.memory_limit or self.open_mesh)

    def plan_again(self, held: Held, options: Options) -> None:
        """Drops all programs, so that the next one chooses anew, with room for `held`."""
        self.close()
        self.held = held
        self.start_with(options)

    def offload(self, kinds: tuple[str, ...]) -> None:
        """Moves the state of these `kinds` to the host, and drops all programs. Collective."""
        dropped = list(self._programs.values())
        self.close()
        self._live.offload(kinds)
        # A call that awaits its backward pass still has its program, and so the old shards.
        for executable in dropped:
            for rank, env in executable.envs.items():
                shards = self._state.shards[rank]
                env.state.update({name: shards[name] for name in env.state if name in shards})

    def keep_mesh(self) -> None:
        """Settles an open mesh as it is, since no part of a model could choose for the rest."""
        if self.open_mesh:
            if self.zero is None and self._state.zero_axes:
                self.zero = 3
            options = {"zero": self.zero} if self.zero else {}
            self.open_mesh.announce(self._state.mesh, options, "with no trace of the whole model, ")
            self.open_mesh = None

    def has(self, digest: str) -> bool:
        return digest in self._programs and self._generation == self._live.generation

    def get(self, selection: Selection) -> Executable:
        """Returns the program for a trace, and compiles it if there is none. Collective."""
        if self._generation != self._live.generation:  # state that they use has left the model
            self.close()
            self._generation = self._live.generation
        digest = selection.guard.digest
        if digest not in self._programs:
            assert selection.traced, "the trace cache traces whatever has no program"
            part = selection.traced.job.part
            executable = self._programs[digest] = self._compile(selection.traced)
            self._parts[digest] = part
            if first_sibling(executable.module) is executable.module:
                self._count_compile(part, selection.cause)
            self._evict(part)
        self._programs.move_to_end(digest)
        self._follow_constants(self._programs[digest])
        return self._programs[digest]

    def drop(self, digest: str) -> None:
        """Drops one program, so that its next call compiles it anew."""
        self._programs.pop(digest).close()
        self._parts.pop(digest, None)

    def close(self) -> None:
        """Drops all programs. The state stays."""
        self._parts.clear()
        self._siblings.clear()
        while self._programs:
            _, executable = self._programs.popitem()
            executable.close()

    @remembering()
    def _compile(self, traced: TracedStep) -> Executable:
        module = self._export(traced)
        convention = convention_of(module)
        has_backward = bool(convention.gradients or convention.input_gradients)
        if self.open_mesh:
            self._consider_mesh(self.open_mesh, module, traced, has_backward)
        if has_backward:
            update_options(module, **self._options_of_mesh)
        trains = has_backward or (self.has_parts and traced.options.memory_limit is not None)
        is_draft = self._awaits_budget and not trains
        if self._awaits_budget and trains:
            self.close()
            self._state.provisional.update(self._state.entries)
        placed = self._placed_states(module)

        # A draft keeps the weights as thinly spread as they are, since the limit may need that.
        # So does a program that is not the call's only one.
        must_spread = mesh_of(module).axes_for(AxisRole.ZERO) if self.has_parts else ()
        stays_spread = self.zero is None and (must_spread or (is_draft and self._state.zero_axes))
        update_options(module, zero=3 if stays_spread else self.zero, zero_group=self._zero_group)
        may_choose_offload = has_backward and not placed and not self.has_parts
        if not may_choose_offload and (self._state.offloaded or options_of(module).memory_limit):
            update_record(module, offloaded=self._state.offloaded)
        pinned = {name: entry.layout for name, entry in placed.items()}
        module, planned = self._through_passes(module, pinned, traced)

        mesh = mesh_of(module)  # which may be newly chosen, or have an axis that the plan has split
        self._state.mesh = mesh.with_axes(mesh.process_axes)
        self._state.zero_axes = zero_axes(module)
        self._state.offloaded = offloaded(module)
        self._awaits_budget = is_draft
        if not is_draft:
            self._keep_choices_of(module)
        executable = self._join_state(module, traced, placed)
        offer_packing(executable, planned)
        return executable

    def _through_passes(
        self, module: ModuleOp, pinned: Mapping[str, Layout], traced: TracedStep
    ) -> tuple[ModuleOp, ModuleOp | None]:
        """Returns the compiled program, and what `compile_program` gives. A sibling's may serve."""
        if traced.job.part is None:
            return module, compile_program(module, self._world, pinned)
        part = traced.job.prefix
        own = {name: pinned[name] for name in states_of(module) if name in pinned}
        if not part or traced.options.passes:  # a pass of the user's may go by names
            return module, compile_program(module, self._world, own, FOR_PARTS)
        key = Siblings.key_of(module, part, type(traced.job.model), own)
        found = self._siblings.find(key, part, traced.options.memory_limit)
        if found is None:
            found = Compiled(part, module, compile_program(module, self._world, own, FOR_PARTS))
            self._siblings.add(key, found)
        return found.module, found.planned

    def _consider_mesh(
        self, open_mesh: OpenMesh, module: ModuleOp, traced: TracedStep, has_backward: bool
    ) -> None:
        """Moves `module` to the best mesh, unless it is a draft. Its state follows it later."""
        if traced.trace.reads_mesh:  # its manual regions hold only for the mesh so far
            scope = open_mesh.scope._replace(only_own_mesh=True)
            open_mesh = self.open_mesh = replace(open_mesh, scope=scope)
        if has_backward:
            choice = open_mesh.choose(module)
            choice.apply(module)
            self._options_of_mesh = choice.options
            self.open_mesh = None
        elif not self.compiles:
            spread = {"zero": 3} if self._state.zero_axes and self.zero is None else {}
            open_mesh.announce(self._state.mesh, spread, "until a call needs gradients, ")

    def _export(self, traced: TracedStep) -> ModuleOp:
        def export() -> ModuleOp:
            # The plan was written for the model as it was at first, and may name what has gone.
            is_first = not self.compiles and traced.job.part is None
            return program_of(traced, self._state.mesh, has_state=True, strict_plan=is_first).module

        module = on_every_rank(self._world, export)
        convention = replace(
            convention_of(module),
            more_moments=self.held.moments - ADAM_MOMENTS,
            keeps_gradients=self.held.gradients,
        )
        set_convention(module, convention)
        return module

    def _keep_choices_of(self, module: ModuleOp) -> None:
        self.zero = options_of(module).zero or 0
        self._zero_group = options_of(module).zero_group

    def _placed_states(self, module: ModuleOp) -> dict[str, Entry]:
        """Returns the state that earlier programs use, and whose layout is therefore fixed."""
        placed = {
            name: entry
            for name, entry in self._state.entries.items()
            if name not in self._state.provisional and entry.role != "captured"
        }
        states = states_of(module).items()
        if odd := [name for name, op in states if name in placed and not placed[name].fits(op)]:
            raise ShardirError(
                f"this step needs {listed(odd)} in another shape or dtype than the earlier ones did"
            )
        return placed

    def _join_state(
        self, module: ModuleOp, traced: TracedStep, placed: Container[str]
    ) -> Executable:
        """Builds the program's graphs, and moves the state that is not `placed` to its layouts."""
        rooms = {rank: self._room(rank, placed) for rank in self._world.ranks}
        envs = {rank: self._env(rank, traced, room) for rank, room in rooms.items()}
        executable = Executable(module, self._world, envs, self._backend)
        executable.start()
        new = [
            Entry.declared_by(op)
            for name, op in states_of(module).items()
            if name not in placed and op.role != "captured"
        ]
        self._live.adopt(new, rooms)
        return executable

    def _room(self, rank: int, placed: Container[str]) -> Room:
        """Returns a rank's state for a new program, before the existing values have moved in."""
        shards = {name: shard for name, shard in self._state.shards[rank].items() if name in placed}
        # A parameter that has a value gives it to its new master too.
        with_values = (
            name
            for variable in self._state.variables
            for name in (variable.name, f"{variable.name}.master")
        )
        return Room(shards, (name for name in with_values if name not in placed))

    def _env(self, rank: int, traced: TracedStep, room: Room) -> Env:
        first = self._first_envs[rank]
        # Evaluation has a random state of its own, so that it leaves the course of training alone.
        rng = RandomStreams(first.rng.seed + 1) if traced.job.eval_mode else first.rng
        changing = frozenset(self._live.bindings.changed_constants)
        return replace(first, state=room, given=_no_value, rng=rng, changing=changing)

    def _follow_constants(self, executable: Executable) -> None:
        """Builds the graphs again when a constant first changes, as they keep what came from it."""
        changed = self._live.bindings.changed_constants
        if any(len(env.changing) != len(changed) for env in executable.envs.values()):
            for env in executable.envs.values():
                env.changing = frozenset(changed)
            executable.build()

    def _evict(self, part: Part | None) -> None:
        own = [digest for digest in self._programs if self._parts.get(digest) == part]
        if len(own) > MAX_PROGRAMS:
            self.drop(own[0])
            clear_shape_caches()

    def _count_compile(self, part: Part | None, cause: str) -> None:
        """Warns once, when the first cause has led to `OFTEN` compiles."""
        self.compiles += 1
        counts = self._compiles_by_cause
        counts[part, cause] += 1
        frequent = [each for each, count in counts.items() if count >= OFTEN]
        if frequent == [(part, cause)] and counts[part, cause] == OFTEN:
            warnings.warn(
                f"the step has compiled {OFTEN} more programs because {cause} changed. The results "
                "are right, but each new value costs a compile; keep a number that changes in a "
                "tensor, and pad to fewer shapes",
                ShardirWarning,
                stacklevel=2,
            )


def _no_value(*_: object) -> torch.Tensor:
    """Stands for a given tensor in a later program's @startup, which only makes room for it."""
    return torch.zeros(())
