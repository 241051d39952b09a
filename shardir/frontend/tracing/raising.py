"""Reads from the bytecode whether Python tests a value only to raise, as `assert x.all()` does."""

import dis
import linecache
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import dropwhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_GOING_ON = ("RETURN_", "YIELD_", "RERAISE")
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
    for start, when in ((rest[0].offset, not jumps_when), (jump.argval, jumps_when)):
        if raising := _only_raising(code, start):
            return _described(code, raising, when)
    return None


def may_catch(frame: FrameType) -> bool:
    """Returns whether `frame` is inside a `try` with an `except` that goes on afterwards."""
    return _is_caught(frame.f_code, frame.f_lasti)


def _is_caught(code: CodeType, offset: int | None) -> bool:
    seen = set()
    while offset is not None and offset not in seen:
        seen.add(offset)
        handler = _handler_at(code, offset)
        is_cleanup = not handler or handler[0].opname != "PUSH_EXC_INFO"
        ends = ("RERAISE",) if is_cleanup else ("RERAISE", "RAISE_VARARGS", "POP_EXCEPT")
        end = next((each for each in handler if each.opname in ends), None)
        if end and end.opname == "POP_EXCEPT":
            return True
        offset = end.offset if end else None
    return False


def _only_raising(code: CodeType, start: int) -> dis.Instruction | None:
    """Returns the first `raise` from `start` on, if every path leads to one that ends the call."""
    raises = []
    seen = set()
    pending = [start]
    while pending:
        for each in _from(code, pending.pop()):
            if each.offset in seen:
                break
            seen.add(each.offset)
            if each.opname.startswith(_GOING_ON) or _is_caught(code, each.offset):
                return None
            if each.opcode in _JUMPS:
                pending.append(each.argval)
            if each.opname == "RAISE_VARARGS":
                raises.append(each)
            if each.opname == "RAISE_VARARGS" or _always_jumps(each):
                break
    return min(raises, key=lambda each: each.offset, default=None)


def _always_jumps(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD"))


def _described(code: CodeType, raising: dis.Instruction, when: bool) -> Raise:
    where = raising.positions or dis.Positions()
    lines = range(where.lineno or 0, (where.end_lineno or 0) + 1)
    before = (each for each in _instructions(code) if each.offset < raising.offset)
    own = [each for each in before if each.positions and each.positions.lineno in lines]
    source = " ".join(linecache.getline(code.co_filename, line).strip() for line in lines)
    return Raise(when, next(_error_names(own), "RuntimeError"), source)


def _error_names(instructions: Sequence[dis.Instruction]) -> Iterator[str]:
    for each in instructions:
        if each.opname in ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT"):
            yield "AssertionError"
        elif each.opname == "LOAD_GLOBAL" and each.argval.endswith(("Error", "Exception")):
            yield each.argval


def _handler_at(code: CodeType, offset: int) -> Sequence[dis.Instruction]:
    """Returns the instructions that an exception at `offset` leads to. None do outside a block."""
    covering = (each for each in _handlers(code) if each.start <= offset < each.end)
    return next((_from(code, each.target) for each in covering), ())


def _from(code: CodeType, offset: int) -> Sequence[dis.Instruction]:
    return [each for each in _instructions(code) if each.offset >= offset]


@lru_cache(256)
def _instructions(code: CodeType) -> Sequence[dis.Instruction]:
    return list(dis.get_instructions(code))


@lru_cache(256)
def _handlers(code: CodeType) -> Sequence[Any]:
    bytecode: Any = dis.Bytecode(code)
    return bytecode.exception_entries
