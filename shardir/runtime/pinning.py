"""Making a later program, for a new batch shape or for evaluation, work on the state of the first."""

from collections.abc import Collection, Mapping

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import GivenOp, LoadOp, PersistOp
from shardir.dialects.dist.types import set_type, tensor_of, with_layout
from shardir.dialects.module import STARTUP, body_ops, functions_of, mesh_of, states_of
from shardir.passes.dead_code import erase_dead_ops, erase_superseded


def layouts_of(module: ModuleOp) -> dict[str, Layout]:
    return {name: layout for name, state in states_of(module).items() if (layout := state.tensor.layout)}


def pin(module: ModuleOp, layouts: Mapping[str, Layout]) -> None:
    """Fixes the layouts of states and of their loads. `insert-reshards` then fits each use to them."""
    mesh, states = mesh_of(module), states_of(module)
    for name in layouts.keys() & states.keys():
        states[name].type = with_layout(states[name].type, layouts[name].seen_on(mesh))
        states[name].attributes.pop("hint", None)
    for op in body_ops(module):
        if isinstance(op, LoadOp) and op.symbol in layouts:
            set_type(op.results[0], states[op.symbol].type)


def take_as_given(module: ModuleOp, names: Collection[str]) -> None:
    """Replaces the initializers of states that already exist, which keeps the program valid for the later passes."""
    startup, states = functions_of(module).get(STARTUP), states_of(module)
    for op in list(startup.body.block.ops) if startup else ():
        if isinstance(op, PersistOp) and op.symbol in names:
            op.operands = Builder(op).insert(GivenOp.of(op.symbol, states[op.symbol].type)).results
    if startup:
        erase_superseded(startup.body.block.ops)


def skip_startup(module: ModuleOp, names: Collection[str]) -> None:
    """Leaves in @startup only what makes the program's own constants."""
    startup = functions_of(module).get(STARTUP)
    if startup is None:
        return
    for op in startup.body.block.ops:
        if isinstance(op, PersistOp) and op.symbol in names:
            erase(op)
    erase_dead_ops(startup.body.block, only=lambda op: isinstance(op, GivenOp))


def misfits(module: ModuleOp, first: ModuleOp, names: Collection[str]) -> list[str]:
    """The states among `names` that the first program lacks, or has with another shape or dtype."""
    states, known = states_of(module), states_of(first)
    return [n for n in names if n not in known or tensor_of(known[n].type)[:2] != tensor_of(states[n].type)[:2]]
