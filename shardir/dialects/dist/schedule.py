"""`dist.schedule`, the loop over microbatches.

The op names a function with one microbatch's dataflow, and lists the order in which the stages of a
pipeline work on all the microbatches.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple, Self

from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import attr_def, var_operand_def, var_result_def

from shardir.dialects.attributes import to_attrs
from shardir.dialects.base import CallSyntax, DeclaredOp, declared_op
from shardir.dialects.constraints import instance_of, text
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.collectives import RecvOp
from shardir.dialects.dist.declarations import mesh_of
from shardir.dialects.dist.microbatches import (
    across_microbatches,
    is_accumulated,
    joinable,
    varies_by_microbatch,
)
from shardir.dialects.dist.microbatches import without_microbatch_axis as without_microbatch_axis
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import TENSOR, is_tensor, layout_of, tensor_of
from shardir.support.errors import ShardirError

BODY = "microbatch"
"""The name of the function that holds one microbatch's dataflow."""
FIRST_PASS = "first."
"""The prefix of the functions' names in a first pass: an extra loop for ops that need the whole
batch.
"""
_CALL = re.compile(r"([0-9]{1,9})([FBW])([0-9]{1,9})")


class TaskPhase(StrEnum):
    """The part of a microbatch's work that a task does. `calls` writes it by its first letter."""

    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHTS = "weights"
    """The weight gradients, where a schedule splits them from the backward phase."""


class Task(NamedTuple):
    """What one stage does for a microbatch in one phase."""

    stage: int
    phase: TaskPhase

    @property
    def function(self) -> str:
        return f"stage{self.stage}.{self.phase}"


class StageCall(NamedTuple):
    """A task on one microbatch. It is written `1B0` for stage 1, backward, microbatch 0."""

    task: Task
    microbatch: int

    def __str__(self) -> str:
        return f"{self.task.stage}{self.task.phase[0].upper()}{self.microbatch}"

    @classmethod
    def parse(cls, word: str) -> Self:
        match = _CALL.fullmatch(word)
        if match is None:
            raise ShardirError("'calls' lists stage, F, B or W, and microbatch, as in \"0F0 0B0\"")
        stage, letter, microbatch = match.groups()
        phase = next(phase for phase in TaskPhase if phase.name.startswith(letter))
        return cls(Task(int(stage), phase), int(microbatch))


@declared_op
class ScheduleOp(CallSyntax, DeclaredOp):
    """Runs `body` once for each microbatch, which is a coordinate of the axis `mb`.

        %grads = dist.schedule(%inputs) {body = @microbatch, calls = "0F0 0F1 1F0 1B0 ..."}

    Where an argument of `body` is split over `mb`, it is that microbatch's part of the operand. A
    result that is partial over `mb` is accumulated, and one that is split is joined.

    `body` holds calls of the stage functions and the reshards between them. `calls` orders those
    calls for all ranks at once: `1B0` is @stage1.backward on microbatch 0, and `1W0` is
    @stage1.weights. If the body is @first.microbatch, the functions' names begin with `first.` too.
    """

    name = "dist.schedule"

    inputs = var_operand_def()
    outputs = var_result_def(TENSOR)
    body_name = attr_def(
        instance_of(SymbolRefAttr, "the name of a function for 'body'"), attr_name="body"
    )
    calls_attr = attr_def(text("calls"), attr_name="calls")

    @classmethod
    def of(
        cls,
        operands: Sequence[SSAValue],
        types: Sequence[Attribute],
        calls: Sequence[StageCall],
        prefix: str,
    ) -> Self:
        body = SymbolRefAttr(prefix + BODY)
        attributes = to_attrs({"body": body, "calls": " ".join(map(str, calls))})
        return cls.create(operands=operands, result_types=types, attributes=attributes)

    @property
    def module(self) -> ModuleOp:
        module = self.get_toplevel_object()
        assert isinstance(module, ModuleOp)
        return module

    @property
    def body(self) -> FuncOp:
        body = _function(self.module, self.body_name.root_reference.data)
        if (
            body is None
            or not body.body.blocks
            or any(isinstance(op, ScheduleOp) for op in body.body.block.ops)
        ):
            raise ShardirError("'body' must name a function that has no schedule of its own")
        return body

    @property
    def returned(self) -> Sequence[SSAValue]:
        """What the body returns for one microbatch."""
        end = self.body.get_return_op()
        return end.operands if end else ()

    @property
    def microbatches(self) -> int:
        return mesh_of(self.module).size_for(AxisRole.MICROBATCH)

    @property
    def calls(self) -> list[StageCall]:
        return [StageCall.parse(word) for word in self.calls_attr.data.split()]

    def function_of(self, call: StageCall) -> str:
        """Returns the name of the stage function that a call runs."""
        is_first_pass = self.body_name.root_reference.data.startswith(FIRST_PASS)
        return FIRST_PASS + call.task.function if is_first_pass else call.task.function

    def unrolled(self) -> Iterator[tuple[Operation, int]]:
        """Yields each op of the body with its microbatch, in the order in which all ranks run them.

        A message starts right after the call that makes its data. Any other op runs only when a
        call needs it.
        """
        *ops, end = self.body.body.block.ops
        named = {op.callee.root_reference.data: op for op in ops if isinstance(op, CallOp)}
        transfers = [op for op in ops if isinstance(op, RecvOp | ReshardOp)]
        done = set[tuple[Operation, int]]()

        def run(op: Operation, call: StageCall) -> Iterator[tuple[Operation, int]]:
            for needed in _missing(op, call.microbatch, done):
                if needed is not op and isinstance(needed, CallOp):
                    raise ShardirError(
                        f"{call} comes before {needed.callee} of its microbatch, "
                        "whose result it needs"
                    )
                done.add((needed, call.microbatch))
                yield needed, call.microbatch

        for call in self.calls:
            yield from run(named[self.function_of(call)], call)
            for op in transfers:
                waiting_for = _missing(op, call.microbatch, done)
                if not any(isinstance(needed, CallOp) for needed in waiting_for):
                    yield from run(op, call)
        for microbatch in range(self.microbatches):
            yield from ((op, microbatch) for op in (*ops, end) if (op, microbatch) not in done)

    def check(self) -> None:
        self._check_types()
        self._check_calls()

    def _check_types(self) -> None:
        arguments = self.body.args
        returned = self.returned
        if (len(self.operands), len(self.results)) != (len(arguments), len(returned)):
            raise ShardirError(f"expected {len(arguments)} operands and {len(returned)} results")
        for operand, argument in zip(self.operands, arguments, strict=True):
            _check_part(argument, operand, is_result=False)
        for result, value in zip(self.results, returned, strict=True):
            _check_part(value, result, is_result=True)
        if any(
            is_accumulated(layout_of(value)) and not isinstance(value.owner, CallOp)
            for value in returned
        ):
            raise ShardirError("a result that is partial over mb must come straight from a call")

    def _check_calls(self) -> None:
        calls = [op for op in self.body.body.block.ops if isinstance(op, CallOp)]
        names = [op.callee.root_reference.data for op in calls]
        listed = sorted((self.function_of(call), call.microbatch) for call in self.calls)
        expected = itertools.product(sorted(set(names)), range(self.microbatches))
        if len(listed) != len(names) * self.microbatches or listed != list(expected):
            raise ShardirError("'calls' must list each call of the body once for each microbatch")


def is_pipelined(module: ModuleOp) -> bool:
    """Returns whether the pass `pipeline` has made the loop over microbatches.

    The passes before that one then have nothing to do.
    """
    return _function(module, BODY) is not None


def is_body(function: FuncOp) -> bool:
    """Returns whether a function is the body of a `dist.schedule`."""
    return function.sym_name.data.removeprefix(FIRST_PASS) == BODY


def is_in_loop(function: FuncOp) -> bool:
    """Returns whether a function is a loop's body or a stage function.

    Only the program itself calls those, so they are private.
    """
    return function.sym_visibility is not None and function.sym_visibility.data == "private"


def _function(module: ModuleOp, name: str) -> FuncOp | None:
    return next(
        (op for op in module.ops if isinstance(op, FuncOp) and op.sym_name.data == name), None
    )


def _check_part(part: SSAValue, total: SSAValue, is_result: bool) -> None:
    if not _is_part(part, total, is_result):
        raise ShardirError(f"{part.type} in the body is not one microbatch of {total.type}")


def _is_part(part: SSAValue, total: SSAValue, is_result: bool) -> bool:
    """Returns whether the body's value `part` is one microbatch of an operand or result."""
    if not is_tensor(part) or not is_tensor(total):
        return part.type == total.type and not is_result
    layout = layout_of(part)
    return (
        (varies_by_microbatch(layout) if is_result else not is_accumulated(layout))
        and all(joinable(dim) == dim for dim in layout.dims)
        and tensor_of(total) == tensor_of(part)._replace(layout=across_microbatches(layout))
    )


def _missing(op: Operation, microbatch: int, done: set[tuple[Operation, int]]) -> list[Operation]:
    """Returns `op` and the ops that it needs, as far as they have not run, in dependency order.

    The search stops at other calls.
    """
    found: dict[Operation, None] = {}

    def visit(current: Operation) -> None:
        if (current, microbatch) in done or current in found:
            return
        if current is op or not isinstance(current, CallOp):
            for operand in current.operands:
                if isinstance(operand.owner, Operation):
                    visit(operand.owner)
        found[current] = None

    visit(op)
    return list(found)
