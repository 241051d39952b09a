"""`aten.map`, which applies another op to each index of some leading dims, as `torch.vmap` does.

It is how a program says that each rank computes something of its own. The ranks' values are stacked
along a leading dim that an axis splits, so the program still has a meaning on one device.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import Attribute, Block, SSAValue
from xdsl.irdl import traits_def

from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.aten.local import Shard
from shardir.dialects.aten.op import OPS, AtenOp, Definition, Values
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.layout import Layout, Shape
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import is_tensor, tensor_of, tensor_type
from shardir.dialects.rules.rule import Factors, Rule, Signature
from shardir.dialects.traits import RandomIfMarked
from shardir.support.errors import ShardirError, did_you_mean

MAPPED_OP = "map.op"
MAPPED_DIMS = "map.dims"
"""The attribute that says over how many leading dims an `aten.map` repeats its op."""


def _rule(op: Signature) -> Rule:
    """Returns the inner op's rule, with one more factor for each leading dim."""
    count = op.args[MAPPED_DIMS]
    inner = OPS[op.args[MAPPED_OP]].definition.rule(
        replace(
            op,
            inputs=tuple(shape[count:] for shape in op.inputs),
            outputs=tuple(shape[count:] for shape in op.outputs),
            args={name: arg for name, arg in op.args.items() if not name.startswith("map.")},
        )
    )
    leading = op.outputs[0][:count]
    first = len(inner.sizes)
    shared = first + count  # the factor of each leading dim that an operand broadcasts

    def extended(shape: Shape, factors: Factors) -> Factors:
        sizes = enumerate(shape[:count])
        return (
            *((first + dim if size == leading[dim] else shared,) for dim, size in sizes),
            *factors,
        )

    broadcasts = any(shape[:count] != leading for shape in op.inputs)
    return replace(
        inner,
        operands=tuple(map(extended, op.inputs, inner.operands)),
        results=tuple(map(extended, op.outputs, inner.results)),
        sizes=(*inner.sizes, *leading, *[1] * broadcasts),
        whole=inner.whole | {shared} if broadcasts else inner.whole,
    )


def _each_index(shard: Shard) -> Values:
    """Runs the inner op for each index that this rank holds, which as a rule is one."""
    b = shard.builder
    count = shard.op.arg(MAPPED_DIMS)
    shapes = [tensor_of(type_).shape for type_ in shard.types]
    indices = list(itertools.product(*map(range, shapes[0][:count])))
    if len(indices) > 1 and shard.op.is_random:
        raise error_at(shard.op, "a random op in a manual region must run on its own rank")
    inner = _inner_shard(shard)
    runs = [
        _run(replace(inner, operands=[_item(b, value, index) for value in shard.operands]))
        for index in indices
    ]
    return [
        _joined(b, parts, shape)
        for parts, shape in zip(zip(*runs, strict=True), shapes, strict=True)
    ]


class MapOp(AtenOp):
    """Applies the op `map.op` to each index of the first `map.dims` dims.

        aten.map(%x, %w) {map.op = "mm", map.dims = 1} : tensor<3x8x4xf32>

    The other attributes are the inner op's. An operand that has size 1 in a leading dim is shared by
    all its indices.
    """

    name = "aten.map"
    traits = traits_def(RandomIfMarked())
    definition = Definition(_rule, overloads=(), local=_each_index)

    @classmethod
    def of(cls, inner: AtenOp, operands: Sequence[SSAValue], leading: Shape) -> MapOp:
        """Returns the op that maps `inner` over `operands`, which have the `leading` dims too."""
        results = map(tensor_of, inner.results)
        types = [tensor_type((*leading, *shape), dtype) for shape, dtype, _ in results]
        own = {MAPPED_OP: inner.name.removeprefix("aten."), MAPPED_DIMS: len(leading)}
        mapped = cls.build(operands, types, **own)
        mapped.attributes |= inner.attributes
        return mapped

    @property
    def inner_kind(self) -> type[AtenOp]:
        return OPS[self.arg(MAPPED_OP)]

    def inner(self, layouts: Sequence[Layout] | None = None) -> AtenOp:
        """Returns the op for one index, in no block. `layouts` are its operands' and results'."""
        count = self.arg(MAPPED_DIMS)
        tensors = [tensor_of(value) for value in (*self.operands, *self.results)]
        types = [
            tensor_type(tensor.shape[count:], tensor.dtype, layouts[index] if layouts else None)
            for index, tensor in enumerate(tensors)
        ]
        attributes = {
            name: attr for name, attr in self.attributes.items() if not name.startswith("map.")
        }
        operands = Block(arg_types=types[: len(self.operands)]).args
        results = types[len(self.operands) :]
        return self.inner_kind.create(
            operands=operands, result_types=results, attributes=attributes
        )

    def check(self) -> None:
        name = self.arg(MAPPED_OP)
        if not isinstance(name, str) or name not in OPS:
            advice = did_you_mean(str(name), OPS)
            raise ShardirError(f"{MAPPED_OP!r} must name an aten op, such as 'mm'{advice}")
        if not self.results or not all(map(is_tensor, (*self.operands, *self.results))):
            raise ShardirError("expected a result, and that all operands and results are tensors")
        self._check_leading_dims()
        self.inner().check()

    def _check_leading_dims(self) -> None:
        count = self.arg(MAPPED_DIMS)
        operands = [tensor_of(value).shape for value in self.operands]
        results = [tensor_of(value).shape for value in self.results]
        if type(count) is not int or not 0 < count <= min(map(len, (*operands, *results))):
            raise ShardirError(f"{MAPPED_DIMS!r} must count leading dims that every tensor has")
        for dim, size in enumerate(results[0][:count]):
            given = {shape[dim] for shape in operands}
            agree = {shape[dim] for shape in results} == {size} and given <= {1, size}
            if type(size) is not int or size < 1 or not agree:
                raise ShardirError(
                    f"dim {dim} must have one fixed size in the results, and that size or 1 in "
                    "each operand"
                )


def _inner_shard(shard: Shard) -> Shard:
    """Returns the rank's view of the inner op, whose operands are still to be set."""
    assert isinstance(shard.op, MapOp)
    count = shard.op.arg(MAPPED_DIMS)
    rule = shard.op.inner().rule
    splits = shard.assignment.splits[: len(rule.sizes)]
    assignment = replace(shard.assignment, rule=rule, splits=splits)
    op = shard.op.inner((*assignment.operands, *assignment.results))
    types = [_without_leading(type_, count) for type_ in shard.types]
    return replace(shard, op=op, assignment=assignment, types=types)


def _without_leading(type_: Attribute, count: int) -> Attribute:
    shape, dtype, _ = tensor_of(type_)
    return tensor_type(shape[count:], dtype)


def _run(shard: Shard) -> Sequence[SSAValue]:
    """Emits an op on its shards, through its own local lowering if it needs that."""
    lower = shard.op.definition.local
    is_split = any(map(algebra.axes_of, shard.assignment.splits))
    results = lower(shard) if lower and is_split else None
    if results is None:
        return shard.run()
    return [results] if isinstance(results, SSAValue) else results


def _item(b: AtenBuilder, value: SSAValue, index: Sequence[int]) -> SSAValue:
    """Emits `value[index]`, where a leading dim of size 1 serves every index."""
    for dim, position in enumerate(index):
        shape = tensor_of(value).shape
        if shape[dim] != 1:
            one = (*shape[:dim], 1, *shape[dim + 1 :])
            value = b.aten("slice", value, shape=one, dim=dim, start=position, end=position + 1)
    return _viewed(b, value, tensor_of(value).shape[len(index) :])


def _joined(b: AtenBuilder, parts: Sequence[SSAValue], shape: Shape) -> SSAValue:
    """Emits the results for all indices as one tensor of `shape`."""
    if len(parts) == 1:
        return _viewed(b, parts[0], shape)
    stacked = b.aten("stack", *parts, shape=(len(parts), *tensor_of(parts[0]).shape), dim=0)
    return _viewed(b, stacked, shape)


def _viewed(b: AtenBuilder, value: SSAValue, shape: Shape) -> SSAValue:
    """Emits a view. It looks through an earlier one, so that two mapped ops meet directly."""
    if isinstance(value.owner, AtenOp) and value.owner.name == "aten.view":
        value = value.owner.operands[0]
    return value if tensor_of(value).shape == shape else b.aten("view", value, shape=shape)
