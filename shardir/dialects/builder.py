"""Helpers with which passes emit, copy, replace and erase ops."""

from collections.abc import Sequence

from xdsl.ir import Attribute, Block, Operation, SSAValue

from shardir.dialects.annotations import LOSSY
from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.aten.op import OPS, AtenOp
from shardir.dialects.dist.layout import Layout, Shape
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import ITEM_SIZES, layout_of, set_type, tensor_of, with_layout
from shardir.dialects.rules.inferring import result_layouts
from shardir.support.errors import ShardirError, did_you_mean


class Builder(AtenBuilder):
    """The builder that passes use, which also emits reshards."""

    @staticmethod
    def after(value: SSAValue) -> "Builder":
        """Returns a builder that emits right after a value's definition, with that op's origin."""
        owner = value.owner
        is_argument = isinstance(owner, Block)
        following = owner.first_op if is_argument else owner.next_op
        assert following is not None
        return Builder(following, None if is_argument else owner)

    def reshard(self, value: SSAValue, layout: Layout) -> SSAValue:
        """Returns `value` in `layout`, and emits a `dist.reshard` if it has another one."""
        if tensor_of(value).layout == layout:
            return value
        return self.insert(ReshardOp.of(value, layout)).results[0]

    def compute(
        self,
        name: str,
        /,
        *operands: SSAValue,
        shape: Shape | None = None,
        dtype: str | None = None,
        **args: object,
    ) -> SSAValue:
        """Emits an op as `aten` does, with the layout that its rule gives for its operands'.

        Raises if it cannot run on them as they lie. If one has no layout, neither has the result.
        """
        if name not in OPS:
            raise ShardirError(f"the aten dialect has no op {name!r}{did_you_mean(name, OPS)}")
        if dtype is not None and dtype not in ITEM_SIZES:
            choices = ", ".join(ITEM_SIZES)
            raise ShardirError(f"unsupported element type {dtype}; the choices are {choices}")
        result = self.aten(name, *operands, shape=shape, dtype=dtype, **args)
        op = result.owner
        assert isinstance(op, AtenOp)
        if operands and all(tensor_of(operand).layout for operand in operands):
            (layout,) = result_layouts(op, tuple(map(layout_of, operands)))
            set_type(result, with_layout(result, layout))
        return result

    def to(self, value: SSAValue, dtype: str, *, lossy: bool = False) -> SSAValue:
        """Returns `value` in `dtype` and in its own layout, and emits a cast if it has another.

        With `lossy`, the terms of a partial sum are rounded one by one, and no pass undoes that.
        """
        if tensor_of(value).dtype == dtype:
            return value
        marks = {LOSSY.name: True} if lossy else {}
        return self.compute("to", value, shape=None, dtype=dtype, **marks)


def copy_of(
    op: Operation,
    operands: Sequence[SSAValue] | None = None,
    result_types: Sequence[Attribute] | None = None,
) -> Operation:
    """Returns a copy of `op` that is in no block yet, with other operands or types if given."""
    return op.create(
        operands=op.operands if operands is None else operands,
        result_types=op.result_types if result_types is None else result_types,
        attributes=dict(op.attributes),
    )


def expand(op: AtenOp) -> list[Operation]:
    """Replaces an op by its expansion into plainer ops, and returns those.

    The op stays if it has no `Definition.expansion`, or if that declines it.
    """
    builder = Builder(op)
    results = op.definition.expansion(builder, op) if op.definition.expansion else None
    if results:
        erase(op, results)
    return builder.emitted


def erase(op: Operation, replacements: Sequence[SSAValue] = ()) -> None:
    """Removes an op, and hands its uses to `replacements`."""
    for result, replacement in zip(op.results, replacements, strict=bool(replacements)):
        result.replace_all_uses_with(replacement)
    op.detach()
    op.drop_all_references()
