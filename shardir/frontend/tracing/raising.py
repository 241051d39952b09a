"""Reads from the bytecode whether Python tests a value only to raise, as `assert x.all()` does."""

import dis
import linecache
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import dropwhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

_LEAVING = frozenset((*dis.hasjrel, *dis.hasjabs))
_ENDING = ("RETURN_", "YIELD_", "RERAISE")
_CONVERTING = ("TO_BOOL", "EXTENDED_ARG")


class Raise(NamedTuple):
    """A branch of an `if` or an `assert` that does nothing but raise."""

    when: bool
    """The truth of the tested value for which it runs."""
    error: str
    """The name that follows `raise`."""
    source: str


def raise_after(frame: FrameType, in_call: bool = False) -> Raise | None:
    """Returns the branch that raises, if `frame` is about to choose between one and going on.

    The frame is asking for a value's truth, or with `in_call`, calling a function whose result it
    will test at once.
    """
    code = frame.f_code
    instructions = _instructions(code)
    # The frame may point into the cache that follows its instruction.
    index = max(i for i, each in enumerate(instructions) if each.offset <= frame.f_lasti)
    is_calling = instructions[index].opname.startswith("CALL")
    # From Python 3.13 on, a comparison may take its result's truth itself.
    if (in_call and is_calling) or instructions[index].opname == "COMPARE_OP":
        index += 1
    jump, *rest = dropwhile(lambda each: each.opname in _CONVERTING, instructions[index:])
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("_TRUE", "_FALSE")):
        return None
    jumps_when = jump.opname.endswith("_TRUE")
    at_target = _only_raising(code, _from(code, jump.argval), jumps_when)
    return _only_raising(code, rest, not jumps_when) or at_target


def may_catch(frame: FrameType) -> bool:
    """Returns whether `frame` is inside a `try` with an `except` that goes on afterwards."""
    offset: int | None = frame.f_lasti
    seen = set()
    while offset is not None and offset not in seen:
        seen.add(offset)
        handler = _handler_at(frame.f_code, offset)
        is_cleanup = not handler or handler[0].opname != "PUSH_EXC_INFO"
        ends = ("RERAISE",) if is_cleanup else ("RERAISE", "RAISE_VARARGS", "POP_EXCEPT")
        end = next((each for each in handler if each.opname in ends), None)
        if end and end.opname == "POP_EXCEPT":
            return True
        offset = end.offset if end else None
    return False


def _only_raising(code: CodeType, branch: Sequence[dis.Instruction], when: bool) -> Raise | None:
    """Returns the `raise` that these instructions lead straight to, if they do."""
    before: list[dis.Instruction] = []
    for each in branch:
        if each.opname == "RAISE_VARARGS":
            return _described(code, each, before, when)
        if each.opcode in _LEAVING or each.opname.startswith(_ENDING):
            break
        before.append(each)
    return None


def _described(
    code: CodeType, raising: dis.Instruction, before: Sequence[dis.Instruction], when: bool
) -> Raise:
    where = raising.positions or dis.Positions()
    lines = range(where.lineno or 0, (where.end_lineno or 0) + 1)
    own = (each for each in before if each.positions and each.positions.lineno in lines)
    error = next(_error_names(own), "RuntimeError")
    source = " ".join(linecache.getline(code.co_filename, line).strip() for line in lines)
    return Raise(when, error, source)


def _error_names(instructions: Iterator[dis.Instruction]) -> Iterator[str]:
    for each in instructions:
        if each.opname in ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT"):
            yield "AssertionError"
        elif each.opname == "LOAD_GLOBAL":
            yield each.argval


def _handler_at(code: CodeType, offset: int) -> Sequence[dis.Instruction]:
    """Returns the instructions that an exception at `offset` leads to. None do outside a block."""
    bytecode: Any = dis.Bytecode(code)
    covering = (each for each in bytecode.exception_entries if each.start <= offset < each.end)
    return next((_from(code, each.target) for each in covering), ())


def _from(code: CodeType, offset: int) -> Sequence[dis.Instruction]:
    return [each for each in _instructions(code) if each.offset >= offset]


@lru_cache(256)
def _instructions(code: CodeType) -> Sequence[dis.Instruction]:
    return list(dis.get_instructions(code))
