"""Attention, as one device-neutral op and one for its backward. The back end picks the kernel.

    %out, %lse = aten.attention(%q, %k, %v, %attn_mask) {is_causal = false, scale = 0.125}
    %dq, %dk, %dv = aten.attention_backward(%grad, %q, %k, %v, %out, %lse, %attn_mask) {is_causal = false, ...}

Tensors are `[batch, heads, sequence, features]`. The mask is optional, and is added to the scores. The query's
heads are `(group, repeat)`, with one key and value head for each group.
"""

import math

from shardir.dialects.aten.labels import broadcast_to
from shardir.dialects.aten.local import Shard
from shardir.dialects.aten.op import Values, define, local
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.rules.rule import Label, Rule, Signature

_WHOLE = ("key", "feature", "value")


@define("attention", native=False)
def attention(op: Signature) -> Rule:
    q, k, v, out, lse, mask = _labels(op, query=0, operands=3)
    return op.rule(([q, k, v, *mask], [out, lse]), whole=_WHOLE, broadcast=True, located=_located(op))


@define("attention_backward", native=False)
def attention_backward(op: Signature) -> Rule:
    q, k, v, out, lse, mask = _labels(op, query=1, operands=6)
    spec = [out, q, k, v, out, lse, *mask], [q, k, v]
    return op.rule(spec, reduce="sum", whole=_WHOLE, linear=[[0]], broadcast=True, located=_located(op))


@local("attention", "attention_backward")
def causal_rows(shard: Shard) -> Values | None:
    """A kernel takes its first query for position 0, so a rank with other rows spells its part of the mask out."""
    if not shard.op.arg("is_causal") or shard.runs("query") == [range(shard.size("query"))]:
        return None
    b, count = shard.builder, 3 if shard.op.name == "aten.attention" else 6
    queries, keys, dtype = shard.size("query"), shard.size("key"), tensor_of(shard.operands[0]).dtype
    rows = b.aten("view", shard.positions("query"), shape=(queries, 1))
    future = b.aten("lt", rows, b.aten("arange", shape=(keys,), dtype="i64", start=0, end=keys), dtype="i1")
    (mask,) = shard.operands[count:] or [b.aten("full", shape=(queries, keys), dtype=dtype, fill_value=0)]
    mask = b.aten("masked_fill", mask, future, dtype=tensor_of(mask).dtype, value=-math.inf)
    args = {name: value for name, value in shard.op.args.items() if name != "attn_mask"} | {"is_causal": False}
    return b.op(shard.op.name.removeprefix("aten."), [*shard.operands[:count], mask], shard.types, **args)


def _located(op: Signature) -> list[Label]:
    return ["query"] if op.args.get("is_causal") else []


def _labels(op: Signature, query: int, operands: int) -> tuple[list, ...]:
    """Of the query, key, value, output, log-sum-exp, and of the mask if there is one."""
    heads, groups = op.inputs[query][1], op.inputs[query + 1][1]
    group = None if groups == 1 < heads else "group"
    head = "group" if heads == groups else "repeat" if groups == 1 else ("group", "repeat")
    rows, columns = ["batch", head, "query"], ["batch", group, "key"]
    masks = [broadcast_to(shape, [*rows, "key"]) for shape in op.inputs[operands : operands + 1]]
    return [*rows, "feature"], [*columns, "feature"], [*columns, "value"], [*rows, "value"], rows, masks
