"""Ring attention: queries stay, and each hop brings a rank the keys and values of one more rank.

    %k1, %v1 = dist.shift(%k, %v) {by = 1, async = true}
    %out0, %lse0 = aten.attention(%q, %k, %v) {hop = 0}              // runs while the keys travel
    %k1', %v1' = dist.wait %k1, %v1
    %out1, %lse1 = aten.attention(%q, %k1', %v1') {hop = 1}
    %out, %lse = aten.merge_attention(%out0, %lse0, %out1, %lse1)

Keys come straight from their owner, and their gradients go straight back. So no hop waits for
another, and one that a window hides can be left out.
"""

from collections.abc import Iterator, Sequence

from xdsl.ir import Attribute, SSAValue

from shardir.dialects.aten.attention_masks import Band, Masks
from shardir.dialects.aten.attention_shards import striped
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.axes import Axis
from shardir.dialects.dist.collectives import WaitOp
from shardir.dialects.dist.dims import Dim, Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.ring import ShiftOp, padded_length
from shardir.dialects.dist.types import layout_of, tensor_of, tensor_type
from shardir.dialects.rules.rule import Factors
from shardir.passes.attention.copies import Copies
from shardir.passes.attention.methods import needed_hops, wants_stripes

_SEQUENCE = 2
"""The dim of the positions, in keys and values."""


def ring(b: Builder, op: AtenOp, copies: Copies, axis: Axis, is_striped: bool) -> list[SSAValue]:
    """Emits an attention op or its backward as a ring along `axis`, and returns its results.

    Blocks of a causal sequence are first dealt into stripes, or the last rank would do the most.
    """
    length = tensor_of(op.results[0]).shape[_SEQUENCE]
    is_striped = is_striped or wants_stripes(Masks.of(op), length)
    padded = padded_length(length, axis.size)
    sequence: Dim = striped(padded, axis) if is_striped else (Factor(padded, (axis,)),)
    positions = (op.rule.names["query"],)

    def in_ring(value: SSAValue, factors: Factors) -> Layout:
        pairs = zip(layout_of(value).dims, factors, strict=True)
        return layout_of(value).with_dims(
            sequence if ids == positions else dim for dim, ids in pairs
        )

    def operand_in_ring(value: SSAValue, factors: Factors) -> SSAValue:
        return copies.get(b, value, in_ring(value, factors))

    def type_in_ring(value: SSAValue, factors: Factors) -> Attribute:
        layout = in_ring(value, factors)
        return tensor_type(layout.shape, tensor_of(value).dtype, layout)

    operands = list(map(operand_in_ring, op.operands, op.rule.operands))
    types = list(map(type_in_ring, op.results, op.rule.results))
    hops = _Hops(
        b, op, operands, types, needed_hops(Band.of(op.args), length, axis.size, is_striped)
    )
    results = _forward(hops) if op.name == "aten.attention" else _backward(hops)
    return [
        copies.get(b, new, layout_of(old)) for new, old in zip(results, op.results, strict=True)
    ]


class _Hops:
    """Emits the op for each hop, after the start of the next hop's messages."""

    def __init__(
        self,
        b: Builder,
        op: AtenOp,
        operands: Sequence[SSAValue],
        types: Sequence[Attribute],
        hops: Sequence[int],
    ) -> None:
        self.b = b
        self.op = op
        self.operands = operands
        self.types = types
        self.hops = hops

    def __iter__(self) -> Iterator[tuple[int, Sequence[SSAValue]]]:
        """Yields each hop's number and the results of its op, which it emits on the way."""
        op = self.op
        operands = list(self.operands)
        args = {name: value for name, value in op.args.items() if name != "context_parallel"}
        args["length"] = tensor_of(op.results[0]).shape[_SEQUENCE]
        keys_and_values = slice(1, 3) if op.name == "aten.attention" else slice(2, 4)
        arriving = None
        for hop, following in zip(self.hops, [*self.hops[1:], None], strict=True):
            if arriving is not None:
                operands[keys_and_values] = self.wait(arriving)
            if following is not None:
                arriving = self.shift(self.operands[keys_and_values], following)
            yield (
                hop,
                self.b.op(op.name.removeprefix("aten."), operands, self.types, **args, hop=hop),
            )

    def shift(self, values: Sequence[SSAValue], by: int) -> ShiftOp:
        types = [value.type for value in values]
        start = self.b.insert(ShiftOp.build(values, types, dim=_SEQUENCE, by=by))
        start.make_async()
        return start

    def wait(self, start: ShiftOp) -> Sequence[SSAValue]:
        return self.b.insert(WaitOp.on(start)).results


def _forward(hops: _Hops) -> Sequence[SSAValue]:
    """Merges the hops' outputs by their log-sum-exps, in a wider dtype until the last."""
    out, lse = hops.types
    total: Sequence[SSAValue] = ()
    for hop, part in hops:
        if hop == 0:
            total = part
        elif hop == hops.hops[-1]:
            total = hops.b.op("merge_attention", [*total, *part], [out, lse], is_last=True)
        else:
            total = hops.b.op("merge_attention", [*total, *part], [_widened(out), lse])
    return total


def _backward(hops: _Hops) -> Sequence[SSAValue]:
    """Sums the hops' gradients. Those of keys and values travel back while the next hop runs."""
    b = hops.b
    totals = list[SSAValue]()
    returning: ShiftOp | None = None

    def add(index: int, part: SSAValue, is_last: bool) -> None:
        # A sum of only two terms is rounded once anyway.
        sum_type = part.type if hops.hops[-1] == 1 else _widened(part.type)
        total = totals[index]
        if total.type != sum_type:
            (total,) = b.op("to", [total], [sum_type])
        (total,) = b.op("add", [total, part], [sum_type])
        if is_last and sum_type != part.type:
            (total,) = b.op("to", [total], [part.type])
        totals[index] = total

    def receive(start: ShiftOp, is_last: bool) -> None:
        for index, part in enumerate(hops.wait(start), 1):
            add(index, part, is_last)

    for hop, parts in hops:
        if hop == 0:
            totals += parts
            continue
        earlier = returning
        returning = hops.shift(parts[1:3], -hop)
        for index in (0, *range(3, len(parts))):  # the gradients of the queries and of a bias
            add(index, parts[index], hop == hops.hops[-1])
        if earlier is not None:
            receive(earlier, is_last=False)
    assert returning is not None
    receive(returning, is_last=True)
    return totals


def _widened(type_: Attribute) -> Attribute:
    """Returns the type of a running sum, which is at least fp32.

    A partial value keeps its own, since it could not be narrowed again unreduced.
    """
    shape, dtype, layout = tensor_of(type_)
    if dtype in ("f16", "bf16") and not layout_of(type_).partial:
        return tensor_type(shape, "f32", layout)
    return type_
