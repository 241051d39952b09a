"""Attention, as one device-neutral op and one for its backward. The back end picks the kernel.

    %out, %lse = aten.attention(%q, %k, %v, %attn_mask) {is_causal = false, scale = 0.125}
    %dq, %dk, %dv = aten.attention_backward(%grad, %q, %k, %v, %out, %lse, %attn_mask) {is_causal = false, ...}

Tensors are `[batch, heads, sequence, features]`. The query's heads are `(group, repeat)`, with one key and value head
for each group. `attn_mask` is optional, and is added to the scores. A fourth result of the backward is its gradient.

With `dropout_p`, the weights to drop come from one of two places:

- A `site`, which the forward and the backward share. Each draws the same mask inside its kernel, so both must be split
  alike.
- A last operand, the boolean `dropout_mask`, which is true where a weight is kept. If it is the only mask, the op has
  the attribute `attn_mask = none`.
"""

import math
from typing import NamedTuple

from xdsl.ir import SSAValue

from shardir.dialects.aten.labels import broadcast_to
from shardir.dialects.aten.local import Shard, local
from shardir.dialects.aten.op import AtenOp, Values, define
from shardir.dialects.dist.dims import Span
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.rules.rule import Label, Labels, Rule, Signature
from shardir.errors import ShardirError

REQUIRED_OPERANDS = {"aten.attention": 3, "aten.attention_backward": 6}
"""How many operands come before the masks."""

_NEVER_SPLIT = ("key", "feature", "value")


class _Labels(NamedTuple):
    q: Labels
    k: Labels
    v: Labels
    out: Labels
    lse: Labels
    masks: list[Labels]


@define("attention", may_be_random=True, native=False)
def attention(op: Signature) -> Rule:
    q, k, v, out, lse, masks = _labels(op, query=0, required=3)
    return op.rule(([q, k, v, *masks], [out, lse]), whole=_NEVER_SPLIT, broadcast=True, located=_located(op))


@define("attention_backward", may_be_random=True, native=False)
def attention_backward(op: Signature) -> Rule:
    q, k, v, out, lse, masks = _labels(op, query=1, required=6)
    gradients = [q, k, v] if len(op.outputs) < 4 else [q, k, v, _mask_gradient(op, masks[0])]
    spec = [out, q, k, v, out, lse, *masks], gradients
    # Ranks that hold the terms of a partial gradient would each draw another dropout mask.
    linear = [] if op.args.get("dropout_p") else [[0]]
    return op.rule(spec, reduce="sum", whole=_NEVER_SPLIT, linear=linear, broadcast=True, located=_located(op))


def masks_of(op: AtenOp) -> tuple[SSAValue | None, SSAValue | None]:
    """The op's `attn_mask` and `dropout_mask`."""
    masks: list[SSAValue | None] = list(op.operands[REQUIRED_OPERANDS[op.name] :])
    if "attn_mask" in op.attributes:
        masks.insert(0, None)
    masks += [None, None]
    return masks[0], masks[1]


@local("attention", "attention_backward")
def causal_rows(shard: Shard) -> Values | None:
    """A kernel takes its first query for position 0, so a rank with other rows gets an explicit causal mask."""
    if not shard.op.arg("is_causal") or shard.single_run("query") == Span(0, shard.size("query")):
        return None
    count = REQUIRED_OPERANDS[shard.op.name]
    required, masks = shard.operands[:count], list(shard.operands[count:])
    attn_mask = None if masks_of(shard.op)[0] is None else masks.pop(0)
    operands = [*required, _without_future(shard, attn_mask), *masks]
    args = {name: value for name, value in shard.op.args.items() if name != "attn_mask"} | {"is_causal": False}
    return shard.builder.op(shard.op.name.removeprefix("aten."), operands, shard.types, **args)


def _without_future(shard: Shard, mask: SSAValue | None) -> SSAValue:
    """An additive mask that also hides the keys after each of this rank's queries."""
    b, queries, keys = shard.builder, shard.size("query"), shard.size("key")
    rows = b.aten("view", shard.positions("query"), shape=(queries, 1))
    columns = b.aten("arange", shape=(keys,), dtype="i64", start=0, end=keys)
    future = b.aten("lt", rows, columns, dtype="i1")
    if mask is None:
        mask = b.aten("full", shape=(queries, keys), dtype=tensor_of(shard.operands[0]).dtype, fill_value=0)
    return b.aten("masked_fill", mask, future, dtype=tensor_of(mask).dtype, value=-math.inf)


def _located(op: Signature) -> list[Label]:
    return ["query"] if op.args.get("is_causal") else []


def _labels(op: Signature, query: int, required: int) -> _Labels:
    """`query` is the position of the query among the operands."""
    if not 0 <= op.args.get("dropout_p", 0) < 1:
        raise ShardirError("'dropout_p' must be at least 0 and less than 1")
    heads, groups = op.inputs[query][1], op.inputs[query + 1][1]
    group = None if groups == 1 != heads else "group"
    head = "group" if heads == groups else "repeat" if groups == 1 else ("group", "repeat")
    rows, columns = ["batch", head, "query"], ["batch", group, "key"]
    allowed = ("attn_mask" not in op.args) + bool(op.args.get("dropout_p"))
    masks: list[Labels] = [broadcast_to(shape, [*rows, "key"]) for shape in op.inputs[required : required + allowed]]
    return _Labels([*rows, "feature"], [*columns, "feature"], [*columns, "value"], [*rows, "value"], rows, masks)


def _mask_gradient(op: Signature, mask: Labels) -> Labels:
    """The gradient is summed over the dims along which the mask is broadcast."""
    if "attn_mask" in op.args or op.args.get("is_causal") or op.outputs[3] != op.inputs[6]:
        raise ShardirError("a fourth result needs an 'attn_mask' of its shape, and is_causal = false")
    return [() if size == 1 else label for label, size in zip(mask, op.inputs[6], strict=True)]
