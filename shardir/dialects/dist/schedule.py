"""The loop over microbatches: one microbatch's dataflow, and the order in which all of them run."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from shardir.dialects.base import Op
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.collectives import RecvOp
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import is_tensor, layout_of, tensor_of
from shardir.dialects.module import functions_of, mesh_of, return_of
from shardir.errors import ShardirError

BODY = "microbatch"
_CALL = re.compile(r"([0-9]{1,9})([FB])([0-9]{1,9})")


class Task(NamedTuple):
    stage: int
    phase: str

    @property
    def function(self) -> str:
        return f"stage{self.stage}.{self.phase}"


class StageCall(NamedTuple):
    task: Task
    microbatch: int

    def __str__(self) -> str:
        return f"{self.task.stage}{self.task.phase[0].upper()}{self.microbatch}"


class ScheduleOp(Op):
    """`%grads = dist.schedule(%inputs) {body = @microbatch, calls = "0F0 0F1 1F0 1B0 ..."}`

    Runs `body` once for each coordinate of the axis `mb`. Where an argument of `body` is split over `mb`, it is
    that microbatch's part of the operand. A result that is partial over `mb` is accumulated, and one that is
    split is joined. `body` holds calls of the stage functions and the reshards between them. `calls` orders
    those calls for all ranks at once: `1B0` is @stage1.backward on microbatch 0.
    """

    name = "dist.schedule"

    @classmethod
    def of(cls, operands: Sequence[SSAValue], types: Sequence[Attribute], calls: Sequence[StageCall]) -> Self:
        return cls.build(operands, types, body=SymbolRefAttr(BODY), calls=" ".join(map(str, calls)))

    @property
    def module(self) -> ModuleOp:
        module = self.get_toplevel_object()
        assert isinstance(module, ModuleOp)
        return module

    @property
    def body(self) -> FuncOp:
        name = self.attributes.get("body")
        body = functions_of(self.module).get(name.root_reference.data) if isinstance(name, SymbolRefAttr) else None
        if body is None or not body.body.blocks or any(isinstance(op, ScheduleOp) for op in body.body.block.ops):
            raise ShardirError("'body' must name a function that has no schedule of its own")
        return body

    @property
    def microbatches(self) -> int:
        return mesh_of(self.module).size_of(MICROBATCH_AXIS)

    @property
    def calls(self) -> list[StageCall]:
        words = [_CALL.fullmatch(word) for word in str(self.arg("calls")).split()]
        if not all(words):
            raise ShardirError("'calls' lists stage, F or B, and microbatch, as in \"0F0 0B0\"")
        return [StageCall(Task(int(w[1]), "forward" if w[2] == "F" else "backward"), int(w[3])) for w in words if w]

    def unrolled(self) -> Iterator[tuple[Operation, int]]:
        """Each op of the body with its microbatch, in the order in which all ranks run them.

        What leads to a message follows the call that makes its data at once. The rest waits until it is needed.
        """
        *ops, end = self.body.body.block.ops
        named = {op.callee.root_reference.data: op for op in ops if isinstance(op, CallOp)}
        prompt, done = [op for op in ops if isinstance(op, RecvOp | ReshardOp)], set[tuple[Operation, int]]()

        def run(op: Operation, call: StageCall) -> Iterator[tuple[Operation, int]]:
            for needed in _missing(op, call.microbatch, done):
                if needed is not op and isinstance(needed, CallOp):
                    raise ShardirError(f"{call} comes before {needed.callee} of its microbatch, whose result it needs")
                done.add((needed, call.microbatch))
                yield needed, call.microbatch

        for call in self.calls:
            yield from run(named[call.task.function], call)
            for op in prompt:
                if not any(isinstance(needed, CallOp) for needed in _missing(op, call.microbatch, done)):
                    yield from run(op, call)
        for microbatch in range(self.microbatches):
            yield from ((op, microbatch) for op in (*ops, end) if (op, microbatch) not in done)

    def check(self) -> None:
        body = self.body
        inner, outer = [*body.args, *return_of(body).operands], [*self.operands, *self.results]
        self.expect(operands=len(body.args), results=len(return_of(body).operands))
        for i, (part, whole) in enumerate(zip(inner, outer, strict=True)):
            if not _is_part(part, whole, is_result=i >= len(self.operands)):
                raise ShardirError(f"{part.type} in the body is not one microbatch of {whole.type}")
        if any(is_partial_in_time(layout_of(v)) and not isinstance(v.owner, CallOp) for v in return_of(body).operands):
            raise ShardirError("a result that is partial over mb must come straight from a call")
        names = [op.callee.root_reference.data for op in body.body.block.ops if isinstance(op, CallOp)]
        listed = sorted((call.task.function, call.microbatch) for call in self.calls)
        if len(listed) != len(names) * self.microbatches or listed != sorted(
            (name, m) for name in set(names) for m in range(self.microbatches)
        ):
            raise ShardirError("'calls' must list each call of the body once for each microbatch")


def is_pipelined(module: ModuleOp) -> bool:
    """Whether `pipeline` has outlined the loop, after which the passes before it have nothing to do."""
    return BODY in functions_of(module)


def is_in_loop(function: FuncOp) -> bool:
    """Whether a function is a schedule's body or a stage function, which only the program itself calls."""
    return function.sym_visibility is not None and function.sym_visibility.data == "private"


def is_split_in_time(layout: Layout) -> bool:
    return any(axis.name == MICROBATCH_AXIS for axis in layout.split_axes)


def is_partial_in_time(layout: Layout) -> bool:
    return any(axis.name == MICROBATCH_AXIS for axis in layout.partial)


def joinable(dim: Dim) -> Dim:
    """`dim` without the axes that cut a microbatch's uneven part further, so that the parts lie back to back."""
    for size, axes in dim:
        names = [axis.name for axis in axes]
        if MICROBATCH_AXIS in names[:-1] and size % math.prod(axis.size for axis in axes):
            return algebra.without(dim, frozenset(axes[names.index(MICROBATCH_AXIS) + 1 :]))
    return dim


def without_microbatch_axis(dim: Dim) -> Dim:
    time = frozenset(axis for axis in algebra.axes_of(dim) if axis.name == MICROBATCH_AXIS)
    return algebra.without(joinable(dim), time) if time else dim


def timeless(layout: Layout) -> Layout:
    """The layout of all microbatches together."""
    return layout.with_dims(map(without_microbatch_axis, layout.dims)).with_partial(
        a for a in layout.partial if a.name != MICROBATCH_AXIS
    )


def _is_part(part: SSAValue, whole: SSAValue, is_result: bool) -> bool:
    if not is_tensor(part) or not is_tensor(whole):
        return part.type == whole.type and not is_result
    layout = layout_of(part)
    varies = is_split_in_time(layout) or is_partial_in_time(layout)
    return (
        (varies if is_result else not is_partial_in_time(layout))
        and all(joinable(dim) == dim for dim in layout.dims)
        and tensor_of(whole) == tensor_of(part)._replace(layout=timeless(layout))
    )


def _missing(op: Operation, microbatch: int, done: set[tuple[Operation, int]]) -> list[Operation]:
    """`op` and what it needs, as far as they have not run, each after its operands. It looks behind no other call."""
    found: dict[Operation, None] = {}

    def visit(current: Operation) -> None:
        if (current, microbatch) not in done and current not in found:
            for operand in current.operands if current is op or not isinstance(current, CallOp) else ():
                if isinstance(operand.owner, Operation):
                    visit(operand.owner)
            found[current] = None

    visit(op)
    return list(found)
