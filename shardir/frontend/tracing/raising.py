"""Reads from the bytecode whether Python tests a value only to raise, as `assert x.all()` does."""

import dis
import inspect
import linecache
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import dropwhile, pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

from shardir.frontend.tracing.managers import managers_named_in

_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_GOING_ON = ("RETURN_", "YIELD_", "RERAISE")
_RAISING = ("RAISE_VARARGS", "RERAISE")
_CONVERTING = ("TO_BOOL", "EXTENDED_ARG")
_ENTERING = ("BEFORE_WITH", "LOAD_SPECIAL")
_WRITING = frozenset(
    f"{verb}_{place}"
    for verb in ("STORE", "DELETE")
    for place in ("ATTR", "SUBSCR", "SLICE", "GLOBAL")
)
_REPORTING = ("print", "logging", "logger", "warn", "debug", "info", "warning", "error", "critical")
"""A statement with one of these names in it only tells the user something."""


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
    is_comparing = sys.version_info >= (3, 13) and instructions[index].opname == "COMPARE_OP"
    if (in_call and is_calling) or is_comparing:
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
    """Returns whether `frame` is inside a `try` or a `with` that may go on after an exception."""
    place = frame.f_code, frame.f_lasti
    if not _is_caught(*place, by_with=True):
        return False
    return _is_caught(*place) or any(map(_may_swallow, managers_named_in(frame)))


@lru_cache(256)
def _may_swallow(manager: CodeType) -> bool:
    """Returns whether a context manager's generator, or its `__exit__`, may end an exception."""
    instructions = _instructions(manager)
    if manager.co_flags & inspect.CO_GENERATOR:
        yields = (each for each in instructions if each.opname == "YIELD_VALUE")
        return any(_is_caught(manager, each.offset) for each in yields)
    returns = (index for index, each in enumerate(instructions) if each.opname.startswith("RETURN"))
    return any(_may_return_truth(instructions[: index + 1]) for index in returns)


def _may_return_truth(instructions: Sequence[dis.Instruction]) -> bool:
    """Returns whether the last of an `__exit__`'s instructions may return something true.

    A call, such as that of another `__exit__`, is taken not to, unless it tests a type.
    """
    *_, before, last = instructions
    if last.opname == "RETURN_CONST":
        return bool(last.argval)
    if last.is_jump_target:
        return True
    if before.opname.startswith("CALL"):
        return any(each.argval in ("isinstance", "issubclass") for each in instructions)
    return before.opname != "LOAD_CONST" or bool(before.argval)


@lru_cache(4096)
def _is_caught(code: CodeType, offset: int, by_with: bool = False) -> bool:
    """Returns whether an `except` around `offset` goes on. With `by_with`, any `with` counts too."""
    seen = set()
    pending = [offset]
    while pending:
        handler = _handler_at(code, pending.pop())
        if not handler or handler[0].offset in seen:
            continue
        seen.add(handler[0].offset)
        may_end_it = by_with or handler[1].opname != "WITH_EXCEPT_START"
        if handler[0].opname == "PUSH_EXC_INFO" and may_end_it:
            reached = _reachable(code, handler[0].offset)
            if any(each.opname == "POP_EXCEPT" for each in reached):
                return True
            pending += [each.offset for each in reached if each.opname in _RAISING]
        else:
            pending += [each.offset for each in handler if each.opname == "RERAISE"][:1]
    return False


def _only_raising(code: CodeType, start: int) -> dis.Instruction | None:
    """Returns the first `raise` from `start` on, if every path leads to one that ends the call."""
    branch = _reachable(code, start)
    if any(each.opname.startswith(_GOING_ON) or _is_caught(code, each.offset) for each in branch):
        return None
    if _has_effects(code, branch):
        return None
    return next((each for each in branch if each.opname == "RAISE_VARARGS"), None)


def _has_effects(code: CodeType, branch: Sequence[dis.Instruction]) -> bool:
    """Returns whether a branch may change what outlives the call, which an assertion would not.

    It does if it assigns to more than a local, has a `with`, or calls a function only for what that
    does. Printing and logging do not count.
    """
    reports = False
    for each, following in pairwise(branch):
        is_nonlocal = each.opname == "STORE_DEREF" and each.argval in code.co_freevars
        if each.opname in _WRITING or each.opname in _ENTERING or is_nonlocal:
            return True
        if each.opname.startswith("LOAD_") and each.opname != "LOAD_CONST":
            reports |= each.argval in _REPORTING
        if each.opname.startswith("CALL") and following.opname == "POP_TOP":
            if not reports:
                return True
            reports = False
    return False


def _reachable(code: CodeType, start: int) -> list[dis.Instruction]:
    """Returns the instructions that may run from `start` on while nothing fails, in order."""
    reached: dict[int, dis.Instruction] = {}
    pending = [start]
    while pending:
        for each in _from(code, pending.pop()):
            if each.offset in reached:
                break
            reached[each.offset] = each
            if each.opcode in _JUMPS:
                pending.append(each.argval)
            if each.opname.startswith(("RETURN_", *_RAISING)) or _always_jumps(each):
                break
    return [reached[offset] for offset in sorted(reached)]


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
