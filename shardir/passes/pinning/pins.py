"""Pins: the layouts that existing states have, as the text that the two passes take.

A pin reads `name=[dp, _]`, or `name=[dp, _] on [pp = 1]` for state on one stage.
"""

import re
from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.blocks.calls import block_functions
from shardir.dialects.blocks.repetition import twins_of
from shardir.dialects.blocks.stacks import stacks_of
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.notation import parse_layout_on_slice
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.dist.types import set_type, with_layout
from shardir.dialects.module import body_ops, mesh_of, states_of
from shardir.support.errors import ShardirError

_PIN = re.compile(r"(.+?)\s*=\s*(\[.*)", re.DOTALL)


def layouts_of(module: ModuleOp) -> dict[str, Layout]:
    """Returns the layout of each state. A compiled program's are the pins for later ones."""
    states = states_of(module)
    return {name: state.tensor.layout for name, state in states.items() if state.tensor.layout}


def format_pins(layouts: Mapping[str, Layout]) -> tuple[str, ...]:
    return tuple(f"{name}={layout}" for name, layout in layouts.items())


def read_pins(module: ModuleOp, pins: Sequence[str]) -> dict[StateOp, Layout]:
    """Returns the pinned layout of each state that `module` has.

    It need not have them all: evaluation has no optimizer state.
    """
    mesh = mesh_of(module)
    states = states_of(module)
    layouts = {}
    for name, text in map(_split, pins):
        if name in states:
            layouts[states[name]] = parse_layout_on_slice(text, mesh, states[name].tensor.shape)
    for state, layout in layouts.items():
        if layout.partial:
            message = f"state cannot be partial, but @{state.symbol} is pinned to {layout}"
            raise error_at(state, message)
    return layouts


def are_alike_in_stacks(module: ModuleOp, pins: Sequence[str]) -> bool:
    """Returns whether each state of a stack has the same pin, or none, in every repeat."""
    stacks = stacks_of(module)
    texts = dict(map(_split, pins)) if stacks else {}
    twins = (twins_of(stacks, name) for name in states_of(module))
    return all(len(set(map(texts.get, names))) == 1 for names in twins)


def _split(pin: str) -> tuple[str, str]:
    """Returns a pin's state and the text of its layout."""
    match = _PIN.fullmatch(pin)
    if match is None:
        expected = "a state's name and its layout, as in 'w=[dp, _]'"
        raise ShardirError(f"bad pin {pin!r}; expected {expected}")
    return match[1], match[2]


def set_layouts(module: ModuleOp, layouts: Mapping[StateOp, Layout]) -> None:
    """Retypes states and their loads. `insert-reshards` later fits each use and store to them."""
    for state, layout in layouts.items():
        state.type = with_layout(state.type, layout)
        state.hint = None
    types = {state.symbol: state.type for state in layouts}
    in_blocks = block_functions(module).values()  # whose loads serve several states
    for op in body_ops(module):
        if isinstance(op, LoadOp) and op.symbol in types and op.parent_op() not in in_blocks:
            set_type(op.results[0], types[op.symbol])
