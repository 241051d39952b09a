"""Reshards become collectives."""

from collections.abc import Collection
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.annotations import REPLICATED
from shardir.dialects.builder import Builder, erase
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
from shardir.passes.resharding import plan


@dataclass(frozen=True)
class LowerReshard(ModulePass):
    """Replaces each `dist.reshard` by the cheapest sequence of slices, collectives and messages.

    Needs a layout on the operand of every reshard. Leaves no reshard. A fill or a `dist.given`, or a cast of one, is
    made in the new layout instead, so that the whole tensor never exists.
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
    value, target, builder = op.operands[0], layout_of(op.results[0]), Builder(op)
    if tensor_of(value).layout is None:
        raise error_at(op, "the operand of dist.reshard has no layout yet; run propagate first")
    recipe = _recipe(value, pinned) if layout_of(value) != target else []
    if recipe:
        value = _remake(recipe, target.with_partial(()), builder)
    for collective in plan(layout_of(value), target):
        if any(axis.name == MICROBATCH_AXIS for axis in collective.axes):
            change = f"{collective.source} cannot become {collective.target}"
            raise error_at(op, f"{change} within one microbatch; run pipeline first")
        value = builder.insert(collective.kind.of(value, collective.target)).results[0]
        if collective.kind is SendOp:
            value = builder.insert(RecvOp.of(value, collective.target)).results[0]
    value.name_hint = value.name_hint or op.results[0].name_hint
    erase(op, [value])
    erase_superseded(recipe)


def _recipe(value: SSAValue, pinned: Collection[str]) -> list[Operation]:
    """The fill or `dist.given` that makes `value`, and any casts after it, if each rank can run them for its shard."""
    recipe: list[Operation] = []
    while isinstance(op := value.owner, Operation) and not layout_of(value).partial:
        recipe.insert(0, op)
        if isinstance(op, GivenOp) and op.symbol in pinned:
            break  # it exists as shards only
        if isinstance(op, GivenOp) or op.name == "aten.full":
            return recipe
        if op.name != "aten.to" or tensor_of(value := op.operands[0]).layout is None:
            break
    return []


def _remake(recipe: list[Operation], layout: Layout, builder: Builder) -> SSAValue:
    operands: list[SSAValue] = []
    for op in recipe:
        attributes = {name: attr for name, attr in op.attributes.items() if name != REPLICATED.name}
        copy = op.create(operands=operands, result_types=[with_layout(op.results[0], layout)], attributes=attributes)
        operands = [builder.insert(copy).results[0]]
    return operands[0]
