"""Pins: the layouts that existing states have, written as `name=[dp, _]` or `name=[dp, _] on [pp = 1]`."""

import re
from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.notation import parse_layout_on_slice
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.dist.types import set_type, with_layout
from shardir.dialects.module import body_ops, mesh_of, states_of
from shardir.errors import ShardirError

_PIN = re.compile(r"(.+?)\s*=\s*(\[.*)", re.DOTALL)


def layouts_of(module: ModuleOp) -> dict[str, Layout]:
    """The layout of each state. For a compiled program, these are the pins for the programs that share its state."""
    return {name: state.tensor.layout for name, state in states_of(module).items() if state.tensor.layout}


def format_pins(layouts: Mapping[str, Layout]) -> tuple[str, ...]:
    return tuple(f"{name}={layout}" for name, layout in layouts.items())


def read_pins(module: ModuleOp, pins: Sequence[str]) -> dict[StateOp, Layout]:
    """The pins for states that `module` has. It need not have them all: evaluation has no optimizer state."""
    mesh, states = mesh_of(module), states_of(module)
    layouts = {}
    for pin in pins:
        match = _PIN.fullmatch(pin)
        if match is None:
            raise ShardirError(f"bad pin {pin!r}; expected a state's name and its layout, as in 'w=[dp, _]'")
        name, text = match.groups()
        if name in states:
            layouts[states[name]] = parse_layout_on_slice(text, mesh, states[name].tensor.shape)
    for state, layout in layouts.items():
        if layout.partial:
            raise error_at(state, f"state cannot be partial, but @{state.symbol} is pinned to {layout}")
    return layouts


def set_layouts(module: ModuleOp, layouts: Mapping[StateOp, Layout]) -> None:
    """Retypes states and their loads. `insert-reshards` later fits each use and each store to them."""
    for state, layout in layouts.items():
        state.type = with_layout(state.type, layout)
        state.hint = None
    types = {state.symbol: state.type for state in layouts}
    for op in body_ops(module):
        if isinstance(op, LoadOp) and op.symbol in types:
            set_type(op.results[0], types[op.symbol])
