"""The pass that turns each reshard into the collectives that `plan` gives for it."""

from collections.abc import Collection
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.annotations import REPLICATED
from shardir.dialects.builder import Builder, copy_of, erase
from shardir.dialects.compile_stage import update_record
from shardir.dialects.dist.collectives import RecvOp, SendOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.state import GivenOp
from shardir.dialects.dist.types import layout_of, tensor_of, with_layout
from shardir.dialects.module import body_ops, has_all_layouts, states_of
from shardir.passes.dead_code import erase_superseded
from shardir.passes.resharding import Collective, plan


@dataclass(frozen=True)
class LowerReshard(ModulePass):
    """Replaces each `dist.reshard` by the cheapest sequence of slices, collectives and messages.

    Needs a layout on the operand of every reshard. Leaves no reshard. A fill or a `dist.given`, or
    a cast of one, is made in the new layout instead, so that the whole tensor never exists.
    """

    name = "lower-reshard"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        pinned = {name for name, state in states_of(op).items() if state.is_pinned}
        for reshard in body_ops(op):
            if isinstance(reshard, ReshardOp):
                _lower(reshard, pinned)
        if not states_of(op) and has_all_layouts(op):  # with state, startup-reshard sets the mark
            update_record(op, placed=True)


def _lower(op: ReshardOp, pinned: Collection[str]) -> None:
    value = op.operands[0]
    target = layout_of(op.results[0])
    builder = Builder(op)
    if tensor_of(value).layout is None:
        raise error_at(op, "the operand of dist.reshard has no layout yet; run propagate first")
    recipe = _recipe(value, pinned) if layout_of(value) != target else []
    if recipe:
        value = _remake(recipe, target.with_partial(()), builder)
    for collective in plan(layout_of(value), target):
        _refuse_across_microbatches(op, collective)
        value = builder.insert(collective.kind.of(value, collective.target)).results[0]
        if collective.kind is SendOp:
            value = builder.insert(RecvOp.of(value, collective.target)).results[0]
    value.name_hint = value.name_hint or op.results[0].name_hint
    erase(op, [value])
    erase_superseded(recipe)


def _refuse_across_microbatches(op: ReshardOp, collective: Collective) -> None:
    if any(axis.name == MICROBATCH_AXIS for axis in collective.axes):
        change = f"{collective.source} cannot become {collective.target}"
        raise error_at(op, f"{change} within one microbatch; run pipeline first")


def _recipe(value: SSAValue, pinned: Collection[str]) -> list[Operation]:
    """Returns the ops that make `value`, if each rank could run them for just its shard.

    Those are a fill or a `dist.given`, and any casts after it.
    """
    op = value.owner
    layout = tensor_of(value).layout
    if not isinstance(op, Operation) or layout is None or layout.partial:
        return []
    if isinstance(op, GivenOp):
        return [] if op.symbol in pinned else [op]  # pinned state exists only as its shards
    if op.name == "aten.full":
        return [op]
    if op.name == "aten.to" and (before_cast := _recipe(op.operands[0], pinned)):
        return [*before_cast, op]
    return []


def _remake(recipe: list[Operation], layout: Layout, builder: Builder) -> SSAValue:
    """Inserts copies of the recipe's ops that run in `layout`, and returns the last result."""
    operands: list[SSAValue] = []
    for op in recipe:
        copy = copy_of(op, operands, [with_layout(op.results[0], layout)])
        copy.attributes.pop(REPLICATED.name, None)
        operands = [builder.insert(copy).results[0]]
    return operands[0]
