"""Gives a stage function its local forms: as few as its microbatches can share."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.dims import Factor
from shardir.dialects.dist.mesh import MICROBATCH_AXIS, Coords, grid
from shardir.dialects.dist.microbatches import has_microbatch_axis, is_accumulated
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import values_of
from shardir.dialects.rules.op import assignment_for
from shardir.dialects.sizes import GuardedSizes, is_static
from shardir.passes.localizing.dense import Localizer
from shardir.passes.localizing.tiles import emit_with_tiles
from shardir.passes.outlining import private_function

_ACCUMULATE = {"sum": "add", "max": "maximum", "min": "minimum"}


class LocalStage(NamedTuple):
    """One local form of a stage function, and the values of the schedule's body that it connects.

    The function takes `operands`, and then the `totals` so far if there are any yet. It returns
    `results`, and then the new totals.
    """

    function: FuncOp | None
    """None if this rank has nothing to do."""
    operands: Sequence[SSAValue]
    results: Sequence[SSAValue]
    totals: Sequence[SSAValue]
    """The results that accumulate over the microbatches, such as gradients."""
    callees: Sequence[FuncOp] = ()
    """The functions of its tiles."""


class MicrobatchKind(NamedTuple):
    """All that a function's local form depends on. Microbatches of one kind can share that form."""

    key: Hashable
    is_symbolic: bool = False
    """Whether the form's sizes are expressions of the microbatch's index."""


def microbatch_kinds(
    function: FuncOp, microbatches: Sequence[Coords], assume: GuardedSizes
) -> list[MicrobatchKind]:
    """Returns the kind of each microbatch, for one stage function."""
    if any(map(_reads_position, function.body.block.ops)):
        return [MicrobatchKind(coords[MICROBATCH_AXIS]) for coords in microbatches]
    factors = _factors_split_by_microbatch(function)
    if is_static(factor.size for factor in factors):
        return [MicrobatchKind(_shard_sizes(factors, coords)) for coords in microbatches]

    def empty_factors(coords: Coords) -> tuple[bool, ...]:
        return tuple(assume.is_empty(factor.local_size(coords)) for factor in factors)

    return [MicrobatchKind(empty_factors(coords), is_symbolic=True) for coords in microbatches]


def _reads_position(op: Operation) -> bool:
    """Returns whether an op depends on where in the batch its microbatch begins."""
    if not isinstance(op, AtenOp) or not op.rule.located:
        return False
    splits = assignment_for(op).splits
    return any(has_microbatch_axis(splits[factor]) for factor in op.rule.located)


def _factors_split_by_microbatch(function: FuncOp) -> list[Factor]:
    layouts = set(map(layout_of, values_of(function)))
    factors = {factor for layout in layouts for dim in layout.dims for factor in dim}
    return sorted((factor for factor in factors if has_microbatch_axis((factor,))), key=repr)


def _shard_sizes(factors: Sequence[Factor], coords: Coords) -> Hashable:
    """Returns the factors' sizes in one microbatch on all ranks, since a collective needs those."""
    sizes = []
    for factor in factors:
        peers = grid([axis for axis in factor.axes if axis.name != MICROBATCH_AXIS])
        sizes += [factor.local_size({**coords, **peer}) for peer in peers]
    return tuple(sizes)


def localize_stage(
    call: CallOp, callee: FuncOp, inner: Localizer, adds: bool, name: str
) -> LocalStage:
    """Builds a local form of `callee` in the empty block of `inner`.

    With `adds` it takes the totals so far and adds to them. Without, it is for the first
    microbatch, whose results begin the totals.
    """
    inner.take_arguments_of(callee)
    *ops, end = callee.body.block.ops
    callees = [function for op in ops for function in emit_with_tiles(op, inner, name)]
    pairs = zip(call.results, end.operands, strict=True)
    made = {result: inner.local(value) for result, value in pairs if inner.holds(value)}
    totals = [result for result in made if any(_uses_as_total(result))]
    results = [result for result in made if not all(_uses_as_total(result))]
    returned = [made[result] for result in results]
    returned += [
        _accumulate(inner, total, made[total]) if adds else made[total] for total in totals
    ]
    inner.block.add_op(ReturnOp(*returned))
    inner.drop_unused()
    operands = _erase_unused_arguments(inner.block, call.operands)
    if len(inner.block.ops) == 1 and not returned:
        return LocalStage(None, [], [], [])
    return LocalStage(private_function(name, inner.block), operands, results, totals, callees)


def _uses_as_total(result: SSAValue) -> list[bool]:
    """Returns for each use of a call's result whether it wants the total of all microbatches."""
    return [
        isinstance(use.operation, ReturnOp) and is_accumulated(layout_of(result))
        for use in result.uses
    ]


def _accumulate(inner: Localizer, total: SSAValue, part: SSAValue) -> SSAValue:
    """Adds `part` to a new argument once it is made, so no second set of gradients builds up."""
    combine = _ACCUMULATE[layout_of(total).reduction]
    return inner.builder_after(part).aten(combine, inner.argument(total), part)


def _erase_unused_arguments(block: Block, operands: Sequence[SSAValue]) -> list[SSAValue]:
    """Erases the arguments that nothing reads, and returns the `operands` for the others."""
    needed = [value for value, arg in zip(operands, block.args, strict=False) if arg.first_use]
    for arg in reversed(block.args):
        if arg.first_use is None:
            block.erase_arg(arg)
    return needed
