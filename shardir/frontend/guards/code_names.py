"""The names in a function's bytecode, which are its only way to reach Python state."""

import dis
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ASSIGNMENTS = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")
_FORMAT_FIELD = re.compile(r"{\w*((?:\.\w+)+)")
"""As in `"{0.scale}".format(config)`."""


class Names(NamedTuple):
    """The names that one line of code uses, by how it uses them."""

    attributes: frozenset[str]
    """Attributes, and closed-over variables, which a function holds by name too."""
    members: frozenset[str]
    """The `attributes` that may be taken from a module."""
    strings: frozenset[str]
    """Constants that may be the name of an attribute."""
    variables: frozenset[str]
    """Global variables."""
    locals: frozenset[str]
    imports: tuple[tuple[str, int], ...]
    """Each module, with the number of dots before it."""
    assigned: frozenset[str]
    special: tuple[tuple[str, ...], ...]
    """Reads of `__dict__`, `grad` and `initial_seed`, whose meaning depends on their owner.

    Each is a route such as `("self", "config", "__dict__")`, or only the last name if the owner is
    computed.
    """

    @property
    def mentioned(self) -> frozenset[str]:
        return self.attributes | self.variables | self.locals


@lru_cache(maxsize=4096)
def all_names_in(code: CodeType) -> frozenset[str]:
    """Returns every name that a function may look up, without decoding its bytecode."""
    strings = (item for item in code.co_consts if type(item) is str and item.isidentifier())
    return frozenset((*code.co_names, *code.co_freevars, *strings))


@lru_cache(maxsize=4096)
def names_by_line(code: CodeType) -> dict[int | None, Names]:
    """Returns the names on each line of a function."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    lines: defaultdict[int | None, list[int]] = defaultdict(list)
    for index, step in enumerate(steps):
        lines[step.positions and step.positions.lineno].append(index)
    return {line: _names_at(steps, indices) for line, indices in lines.items()}


def _names_at(steps: Sequence[dis.Instruction], indices: Sequence[int]) -> Names:
    """Returns the names in the instructions at `indices`."""
    attributes: set[str] = set()
    members: set[str] = set()
    imports: list[tuple[str, int]] = []
    special: list[tuple[str, ...]] = []
    for index in indices:
        step = steps[index]
        if _names_an_attribute(step):
            attributes.add(step.argval)
            if _may_be_on_module(steps, index):
                members.add(step.argval)
        if step.opname == "MATCH_CLASS":  # the constant before it lists the pattern's keywords
            attributes.update(steps[index - 1].argval)
        if step.opname == "IMPORT_NAME":
            dots = steps[index - 2].argval
            imports.append((step.argval, dots))
        if _is_special(step):
            special.append((*_owner(steps, index), step.argval))

    named = [steps[index] for index in indices if type(steps[index].argval) is str]
    strings = [step.argval for step in named if step.opcode in dis.hasconst]
    fields = {name for text in strings for name in _format_fields(text)}
    variables = (step.argval for step in named if step.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    return Names(
        attributes=frozenset(attributes | fields),
        members=frozenset(members | fields),
        strings=frozenset(filter(str.isidentifier, strings)),
        variables=frozenset(variables),
        locals=frozenset(step.argval for step in named if step.opcode in dis.haslocal),
        imports=tuple(imports),
        assigned=frozenset(step.argval for step in named if step.opname in _ASSIGNMENTS),
        special=tuple(special),
    )


def _format_fields(text: str) -> list[str]:
    """Returns the attributes that `text.format` would read."""
    paths = _FORMAT_FIELD.findall(text)
    return [name for path in paths for name in path.removeprefix(".").split(".")]


def _names_an_attribute(step: dis.Instruction) -> bool:
    return (
        step.opname.endswith(("_ATTR", "_METHOD", "_DEREF", "IMPORT_FROM"))
        and type(step.argval) is str
    )


def _may_be_on_module(steps: Sequence[dis.Instruction], index: int) -> bool:
    """Returns whether an attribute's owner may be a module. `self` and constants are not."""
    if steps[index].opname.endswith("_DEREF"):
        return False
    if steps[index].is_jump_target:  # the owner may come from another branch
        return True
    owner = steps[index - 1]
    is_self = owner.opname.startswith("LOAD_") and owner.argval == "self"
    return not is_self and owner.opcode not in dis.hasconst


def _is_special(step: dis.Instruction) -> bool:
    return step.opname in _ATTRIBUTE_LOADS and step.argval in ("__dict__", "grad", "initial_seed")


def _owner(steps: Sequence[dis.Instruction], index: int) -> tuple[str, ...]:
    """Returns the variable and the attributes that give the object whose attribute a step loads."""
    attributes: list[str] = []
    while steps[index - 1].opname in _ATTRIBUTE_LOADS:
        index -= 1
        attributes.insert(0, steps[index].argval)
    first = steps[index - 1]
    is_variable = first.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"))
    if not is_variable or steps[index].is_jump_target:
        return ()
    # One instruction may load two variables, and the second is then the owner.
    variable = first.argval if type(first.argval) is str else first.argval[-1]
    return variable, *attributes
