"""A model whose tensors are live, with the traces and the programs that have been made of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from shardir.backend.env import Env
from shardir.checkpoint.live import LiveHooks
from shardir.comm.agreement import together
from shardir.comm.groups import PeerError
from shardir.comm.world import World
from shardir.eager.live.unreduced import Unreduced
from shardir.eager.optimizers.updater import Updater
from shardir.eager.state.live_state import LiveState
from shardir.interop import trees
from shardir.runtime.executable import Executable
from shardir.runtime.sharded_state import ShardedState
from shardir.runtime.signature import Binding
from shardir.session.captured import captured_details
from shardir.session.program_cache import ProgramCache
from shardir.session.traces.cache import Selection, TraceCache
from shardir.session.traces.source import Mode
from shardir.support.errors import ShardirError

T = TypeVar("T")


class Prepared(NamedTuple):
    selection: Selection
    executable: Executable
    binding: Binding


class ShardedModel:
    """What `parallelize` and `distribute` have in common. The state has just been started from the model."""

    def __init__(
        self,
        model: torch.nn.Module,
        state: ShardedState,
        world: World,
        envs: Mapping[int, Env],
        backend: str,
    ) -> None:
        self.world, self.live = world, LiveState(state, world, model)
        self.programs = ProgramCache(self.live, envs, backend)
        self.owner: object = None
        """Whatever must live as long as this does."""
        self.updater, self.unreduced = Updater(self.live), Unreduced()

    def sync(self) -> None:
        """Brings the state up to date with whatever the loop has done to the model and the optimizers."""
        self.updater.finish()
        self.live.sync()

    def hooks(
        self, optimizers: Sequence[torch.optim.Optimizer], trained_only: bool = False
    ) -> LiveHooks:
        for optimizer in optimizers:
            self.live.attach(optimizer)
        self.sync()
        return LiveHooks(self.live, optimizers, trained_only)

    def prepare(
        self, traces: TraceCache, selection: Selection, batch: object, mode: Mode
    ) -> Prepared:
        """The program for a trace, compiled if it is new. Collective."""
        traces.confirm()
        selection, executable = with_or_without_symbols(
            self.programs.get, traces, self.world, selection, batch, mode
        )
        try:
            return _prepared(selection, executable)
        except ShardirError:  # importing the trace has added a guard
            selection = _select_fixed(traces, self.world, batch, mode)
            return _prepared(selection, self.programs.get(selection))


def _prepared(selection: Selection, executable: Executable) -> Prepared:
    """Traces of batches with their keys in different orders may share a program, which has the first one's order."""
    signature = executable.signature
    assert signature.input_tree
    leaves = trees.reordered(selection.leaves, selection.guard.inputs.tree, signature.input_tree)
    return Prepared(
        selection._replace(leaves=leaves), executable, signature.bind(leaves, selection.symbols)
    )


def with_or_without_symbols(
    compile_: Callable[[Selection], T],
    traces: TraceCache,
    world: World,
    selection: Selection,
    batch: object,
    mode: Mode,
) -> tuple[Selection, T]:
    """Compiles for fixed shapes and numbers if that fails with symbols. Compiles fail on all ranks or on none."""
    variables = selection.guard.inputs.variables
    try:
        compiled = compile_(selection)
    except Exception as error:
        if (
            not selection.traced
            or not selection.traced.symbols
            or isinstance(error, PeerError | Warning)
        ):
            raise
        traces.forget(selection.guard)
        compiled = compile_(selection := _select_fixed(traces, world, batch, mode))
        traces.dynamism.give_up(variables, error)
    else:
        traces.dynamism.note_compiled(variables)
    return selection, compiled


def trace_details(selection: Selection) -> dict[str, object]:
    """What the ranks must agree on before they run a trace's program."""
    walk = selection.snapshot.walk
    paths = (walk.path_of(position) for position in selection.guard.captured)
    digest = {
        "trace of the model (its attributes, modes, hooks, flags and the order of its sets)": selection.guard.digest
    }
    numbers = {
        name: selection.symbols[symbol] for name, symbol in selection.guard.inputs.taken.items()
    }
    return (
        digest
        | numbers
        | captured_details(dict(zip(map(str, paths), selection.captured, strict=True)))
    )


def _select_fixed(traces: TraceCache, world: World, batch: object, mode: Mode) -> Selection:
    return together(world.all_gather_object, lambda: traces.select_fixed(batch, mode))[0]
