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
    """Those of a line, or of a whole function."""

    attributes: frozenset[str]
    """With closed-over variables, which a function holds by name too."""
    members: frozenset[str]
    """Those of them that may be taken from a module."""
    strings: frozenset[str]
    """Constants that may be the name of an attribute."""
    variables: frozenset[str]
    """The global ones."""
    locals: frozenset[str]
    imports: tuple[tuple[str, int], ...]
    """Each module, with the number of dots before it."""
    assigned: frozenset[str]
    special: tuple[tuple[str, ...], ...]
    """Its reads of special attributes: `("self", "config", "__dict__")`, or only the last if the owner is computed."""

    @property
    def mentioned(self) -> frozenset[str]:
        return self.attributes | self.variables | self.locals


@lru_cache(maxsize=4096)
def all_names_in(code: CodeType) -> frozenset[str]:
    """Returns every name that a function may look up, without the cost of decoding its bytecode."""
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
    own = [steps[index] for index in indices]
    strings = [
        step.argval for step in own if type(step.argval) is str and step.opcode in dis.hasconst
    ]
    variables = {step.argval for step in own if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    attributes = {step.argval for step in own if _names_an_attribute(step)}
    fields = {
        name
        for text in strings
        for path in _FORMAT_FIELD.findall(text)
        for name in path[1:].split(".")
    }
    members = {
        steps[i].argval
        for i in indices
        if _names_an_attribute(steps[i]) and _may_be_on_module(steps, i)
    }
    attributes.update(
        name for i in indices if steps[i].opname == "MATCH_CLASS" for name in steps[i - 1].argval
    )
    return Names(
        attributes=frozenset(attributes | fields),
        members=frozenset(members | fields),
        strings=frozenset(filter(str.isidentifier, strings)),
        variables=frozenset(variables),
        locals=frozenset(
            step.argval for step in own if step.opcode in dis.haslocal and type(step.argval) is str
        ),
        imports=tuple(
            (steps[i].argval, steps[i - 2].argval)
            for i in indices
            if steps[i].opname == "IMPORT_NAME"
        ),
        assigned=frozenset(step.argval for step in own if step.opname in _ASSIGNMENTS),
        special=tuple(
            (*_owner(steps, i), steps[i].argval) for i in indices if _is_special(steps[i])
        ),
    )


def _names_an_attribute(step: dis.Instruction) -> bool:
    return (
        step.opname.endswith(("_ATTR", "_METHOD", "_DEREF", "IMPORT_FROM"))
        and type(step.argval) is str
    )


def _may_be_on_module(steps: Sequence[dis.Instruction], index: int) -> bool:
    owner = steps[index - 1]
    is_on_instance = owner.opcode in dis.hasconst or (
        owner.opname.startswith("LOAD_") and owner.argval == "self"
    )
    return not steps[index].opname.endswith("_DEREF") and (
        steps[index].is_jump_target or not is_on_instance
    )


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
    return first.argval if type(first.argval) is str else first.argval[-1], *attributes
