"""The type checker for layouts."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from shardir.dialects.annotations import RAGGED
from shardir.dialects.aten.experts import is_expert_op
from shardir.dialects.aten.op import RuledOp
from shardir.dialects.blocks.stacks import CarryOutOp
from shardir.dialects.calls import yield_of
from shardir.dialects.compile_stage import is_localized
from shardir.dialects.control_flow import has_exact_types
from shardir.dialects.convention import convention_of
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.collectives import RecvOp, SendOp, WaitOp
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.routing import is_ragged
from shardir.dialects.dist.schedule import ScheduleOp, is_in_loop
from shardir.dialects.dist.state import StateWrite
from shardir.dialects.dist.tiles import TilesOp
from shardir.dialects.dist.types import is_tensor, layout_of, tensor_of
from shardir.dialects.module import functions_of, return_of
from shardir.dialects.rules.assignment import (
    Assignment,
    assignment_of,
    complete,
    describe,
    splits_in,
)
from shardir.dialects.rules.rule import Rule
from shardir.dialects.verifier import verify_state
from shardir.passes.pipelining.deadlock import check_progress
from shardir.passes.sharding.shared_masks import verify_shared_masks

Layouts = tuple[Layout, ...]


@dataclass(frozen=True)
class VerifySharding(ModulePass):
    """Checks the layouts, and changes nothing.

    Needs a layout on every tensor. Guarantees that every op's layouts satisfy its rule, that no
    partial value is returned or stored, and that sends and receives match in an order that cannot
    deadlock, even when a send blocks.
    """

    name = "verify-sharding"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if is_localized(op):
            return
        functions = functions_of(op)
        for function in functions.values():
            _check_function(function)
        verify_state(op, placed=True)
        verify_shared_masks(op)
        for function in functions.values():
            if not is_in_loop(function):
                _check_exits(function, may_return_partial=bool(convention_of(op).unreduced))
                check_progress(function, functions)


def _check_exits(function: FuncOp, *, may_return_partial: bool) -> None:
    exits = [yield_of(function), None if may_return_partial else return_of(function)]
    for exit_ in filter(None, exits):
        _check_not_partial(exit_, f"escapes from @{function.sym_name.data}")


def _check_function(function: FuncOp) -> None:
    for op in (function, *function.body.block.ops):
        check_layouts(op)


def check_layouts(op: Operation) -> None:
    """Raises unless an op, or a function's arguments, have layouts that it can run with."""
    values = op.args if isinstance(op, FuncOp) else op.results
    if any(is_tensor(value) and tensor_of(value).layout is None for value in values):
        advice = "run propagate first, or in a pass, emit the op with Builder.compute"
        raise error_at(op, f"{op.name}: a tensor has no layout yet; {advice}")
    if op.name == "scf.if" or (isinstance(op, CallOp) and not has_exact_types(op)):
        raise error_at(op, f"the layouts across {op.name} cannot be checked; run inline first")
    if any(map(is_ragged, op.operands)):
        _check_ragged_user(op)
    if isinstance(op, RuledOp):
        _check_rule(op)
    elif isinstance(op, ExchangeOp):
        _check_exchange(op)
    elif isinstance(op, StateWrite):
        _check_not_partial(op, f"is written to @{op.symbol}")
    elif isinstance(op, CarryOutOp) and op.value.type != op.carry_in.result.type:
        wanted = layout_of(op.carry_in.result)
        raise error_at(op, f"the next repeat takes {wanted}; reshard {layout_of(op.value)} to that")
    elif isinstance(op, SendOp | RecvOp | ScheduleOp | TilesOp):
        op.verify_()


def check_lowered(op: Operation) -> None:
    """Does `check_layouts` for a program whose reshards have become collectives."""
    if isinstance(op, ReshardOp):
        raise error_at(
            op, "it is too late for a dist.reshard; emit collectives, or add the pass at 'sharded'"
        )
    check_layouts(op)


def _check_not_partial(op: Operation, fate: str) -> None:
    for layout in map(layout_of, filter(is_tensor, op.operands)):
        if layout.partial:
            raise error_at(
                op,
                f"a partial value, {layout}, {fate}; reshard it to {layout.with_partial(())} first",
            )


def _check_rule(op: RuledOp) -> None:
    operands = tuple(map(layout_of, op.tensors))
    results = tuple(map(layout_of, op.results))
    if assignment_of(op.rule, operands, results) is not None:
        return
    reason = (
        _misplaced(operands, results)
        or _nonlinear(op.rule, operands)
        or _mismatch(op.rule, operands, results)
    )
    if op.name == "aten.to" and operands[0].partial and not op.rule.linear:
        reason += ", or if each term is meant to be rounded, give the cast {lossy = true}"
    message = f"{op.name} cannot take {describe(operands)} to {describe(results)}: {reason}"
    raise error_at(op, message)


def _check_ragged_user(op: Operation) -> None:
    """Raises unless `op` knows what to do with rows that are sorted by expert."""
    function = op.parent_op()
    is_saved = isinstance(op, ReturnOp) and isinstance(function, FuncOp) and is_in_loop(function)
    takes_ragged = RAGGED.is_on(op) or is_expert_op(op) or isinstance(op, ExchangeOp | WaitOp)
    if not (is_saved or takes_ragged):
        raise error_at(
            op,
            f"{op.name} cannot take rows that are sorted by expert; pass them through dist.combine",
        )


def _check_exchange(op: ExchangeOp) -> None:
    op.verify_()
    operands = tuple(map(layout_of, op.operands))
    needed = op.operand_layouts()
    if operands != needed:
        raise error_at(
            op,
            f"{op.name} needs the operands {describe(needed)}, not {describe(operands)}; "
            "reshard them",
        )


def _misplaced(operands: Layouts, results: Layouts) -> str | None:
    """Returns the reason for an error if the tensors are not all on the same ranks."""
    if len({(layout.mesh, layout.at) for layout in (*operands, *results)}) > 1:
        return (
            "they lie on different slices of the mesh; reshard the operands to the result's slice"
        )
    return None


def _nonlinear(rule: Rule, operands: Layouts) -> str | None:
    """Returns the reason for an error if a partial operand cannot pass through the op."""
    for i, layout in enumerate(operands):
        way_out = f"reshard operand {i} to {layout.with_partial(())} first"
        if layout.reduction != "sum":
            return f"only a pending sum can pass through an op; {way_out}"
        for axis in layout.partial:
            pending = frozenset(j for j, other in enumerate(operands) if axis in other.partial)
            if pending in rule.linear:
                continue
            if larger := next((group for group in rule.linear if pending < group), None):
                whole = min(larger - pending)
                fault = f"operand {whole} would count once for each rank along {axis.name}"
            else:
                fault = f"it is not linear in operand {' and '.join(map(str, sorted(pending)))}"
            return f"{fault}; {way_out}"
    return None


def _mismatch(rule: Rule, operands: Layouts, results: Layouts) -> str:
    """Returns how the layouts differ from the nearest way to run the op that its rule admits."""
    pending = {axis for layout in operands for axis in layout.partial}
    splits: dict[int, Dim] = {}
    taken = set(pending)
    for factors, layout in zip(rule.operands, operands, strict=True):
        for factor, dim in splits_in(rule, factors, layout).items():
            if factor not in splits and taken.isdisjoint(algebra.axes_of(dim)):
                splits[factor] = dim
                taken.update(algebra.axes_of(dim))
    carried = tuple(
        (axis, frozenset(i for i, layout in enumerate(operands) if axis in layout.partial))
        for axis in sorted(pending)
    )
    closest = Assignment(rule, results[0].mesh, complete(rule, splits), carried, results[0].at)
    if closest.operands != operands:
        example = describe(closest.operands)
        return f"its rule does not admit these operands; reshard them, for example to {example}"
    return f"these operands give {describe(closest.results)}; a reshard must do the rest"
