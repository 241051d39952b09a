"""Attention, as one device-neutral op and one for its backward. The back end picks the kernel.

    %out, %lse = aten.attention(%q, %k, %v, %attn_mask) {is_causal = false, scale = 0.125}
    %dq, %dk, %dv = aten.attention_backward(%grad, %q, %k, %v, %out, %lse, %attn_mask) {...}

Tensors are `[batch, heads, sequence, features]`. The query's heads are `(group, repeat)`, with one
key and value head for each group. `attention_masks.py` has the masks. A fourth result of the
backward is the gradient of `attn_mask`. A query that sees no key gets zeros.

With `dropout_p`, the weights to drop come from one of two places:

- A `site`, which the forward and the backward share. Each draws the same mask inside its kernel,
  so both must be split alike.
- An operand after `attn_mask`, the boolean `dropout_mask`, which is true where a weight is kept.

`backends` stands for an `sdpa_kernel` inside the model. It names the CUDA kernels that may run the
op: "flash | math" in the card's order, or "flash > cudnn" in that order.

With `isolate`, a key that is not finite gives NaN only to the queries that see it. Examples that
have been packed into one row need that, since they were apart before.

Three attributes serve context parallelism:

- `context_parallel`: keys and values are split by position just as the queries are. The op then
  has to communicate, and `expand-attention` replaces it.
- `hop` and `length`: one hop of a ring. Each rank has its own queries, and the keys of the rank
  `hop` before it. Positions from `length` on are padding.
- `part`: one rank's form of a hop. The keys are only some of those that the softmax runs over. So
  the forward's `lse` is minus infinity where it sees none of them, and the backward takes `out`
  and `lse` over all keys.
"""

import re
from typing import NamedTuple

from shardir.dialects.aten.attention_masks import RELATIONS, Band
from shardir.dialects.aten.labels import broadcast_to
from shardir.dialects.aten.op import define
from shardir.dialects.dist.types import is_float
from shardir.dialects.rules.rule import Label, Labels, Rule, Signature
from shardir.support.errors import ShardirError

_NEVER_SPLIT = ("key", "feature", "value")
_BACKEND = "(cudnn|flash|efficient|math)"
_SHARED_PARAMETERS = (
    "attn_mask: Optional[Tensor], other_masks: List[Tensor], is_causal: bool = ..., "
    "scale: Optional[float], dropout_p: float = ..., tril: int = ..., triu: int = ..., "
    "compare: List[str] = ..., backends: str = ..., context_parallel: str = ..., "
    "hop: int = ..., length: int = ..., part: int = ..., isolate: bool = ..."
)
_FORWARD = f"(query: Tensor, key: Tensor, value: Tensor, {_SHARED_PARAMETERS}) -> 2"
_BACKWARD = (
    "(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, "
    f"{_SHARED_PARAMETERS}) -> 4"
)
_MERGE = (
    "(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor, is_last: bool = ...) -> 2"
)


class _Labels(NamedTuple):
    """The labels of the dims of attention's tensors."""

    q: Labels
    k: Labels
    v: Labels
    out: Labels
    lse: Labels
    masks: list[Labels]


@define("attention", may_be_random=True, own=_FORWARD)
def attention(op: Signature) -> Rule:
    q, k, v, out, lse, masks = _labels(op, query=0, required=3)
    spec = [q, k, v, *masks], [out, lse]
    return op.rule(spec, whole=_NEVER_SPLIT, broadcast=True, located=_located(op))


@define("attention_backward", may_be_random=True, own=_BACKWARD)
def attention_backward(op: Signature) -> Rule:
    q, k, v, out, lse, masks = _labels(op, query=1, required=6)
    gradients = [q, k, v] if len(op.outputs) < 4 else [q, k, v, _mask_gradient(op, masks[0])]
    spec = [out, q, k, v, out, lse, *masks], gradients
    # Ranks that hold the terms of a partial gradient would each draw another dropout mask, or each
    # run a ring.
    linear = [] if op.args.get("dropout_p") or _splits_keys(op) else [[0]]
    return op.rule(
        spec, reduce="sum", whole=_NEVER_SPLIT, linear=linear, broadcast=True, located=_located(op)
    )


@define("merge_attention", own=_MERGE)
def merge_attention(op: Signature) -> Rule:
    """Merges the `out` and `lse` of two sets of keys into those over both.

    With `is_last`, the results are as `attention`'s own.
    """
    return op.rule("...v,...,...v,...->...v,...", whole="v")


def _splits_keys(op: Signature) -> bool:
    return "context_parallel" in op.args or "hop" in op.args


def _located(op: Signature) -> list[Label]:
    """Returns the factors whose positions a rank must know, to place a band or a hop."""
    return ["query"] if Band.of(op.args).is_bounded or "hop" in op.args else []


def _labels(op: Signature, query: int, required: int) -> _Labels:
    """Returns the labels of the op's tensors.

    `query` is the position of the query among the operands, and `required` that of the first mask.
    """
    _check_arguments(op)
    head, key_head = _head_labels(heads=op.inputs[query][1], groups=op.inputs[query + 1][1])
    rows = ["batch", head, "query"]
    columns = ["batch", key_head, "query" if _splits_keys(op) else "key"]
    mask_shapes = op.inputs[required : required + _most_masks(op)]
    masks: list[Labels] = [broadcast_to(shape, [*rows, "key"]) for shape in mask_shapes]
    _check_comparisons(op, len(masks))
    return _Labels(
        q=[*rows, "feature"],
        k=[*columns, "feature"],
        v=[*columns, "value"],
        out=[*rows, "value"],
        lse=rows,
        masks=masks,
    )


def _head_labels(heads: int, groups: int) -> tuple[Label, Label]:
    """Returns the labels of the query's heads, and of those of the keys and values."""
    if heads == groups:
        return "group", "group"
    if groups == 1:
        return "repeat", None
    return ("group", "repeat"), "group"


def _most_masks(op: Signature) -> int:
    """Returns how many mask operands the op's attributes allow."""
    count = 2 * len(op.args.get("compare", ()))
    if "attn_mask" not in op.args:  # the attribute says that the operand is absent
        count += 1
    if op.args.get("dropout_p"):
        count += 1
    return count


def _check_arguments(op: Signature) -> None:
    if not 0 <= op.args.get("dropout_p", 0) < 1:
        raise ShardirError("'dropout_p' must be at least 0 and less than 1")
    if not re.fullmatch(rf"{_BACKEND}( [|>] {_BACKEND})*", op.args.get("backends", "math")):
        raise ShardirError(
            "'backends' lists cudnn, flash, efficient or math, "
            'as in "flash | math" or "flash > math"'
        )
    if op.args.get("context_parallel", "ring") not in ("ring", "ulysses"):
        raise ShardirError('\'context_parallel\' is "ring" or "ulysses"')
    if ("hop" in op.args) != ("length" in op.args):
        raise ShardirError("'hop' and 'length' go together")


def _check_comparisons(op: Signature, masks: int) -> None:
    """Checks `compare` and its operands, which are the last of the op's `masks`."""
    relations = op.args.get("compare", ())
    if any(relation not in RELATIONS for relation in relations):
        raise ShardirError(f"'compare' is a list of {', '.join(RELATIONS)}")
    first = len(op.inputs) - 2 * len(relations)
    shapes = [(1, 1, *shape) for shape in op.inputs[first:]]  # each then has two dims at least
    is_by_query = all(shape[-1] == 1 for shape in shapes[::2])
    is_by_key = all(shape[-2] == 1 for shape in shapes[1::2])
    has_floats = any(map(is_float, op.input_dtypes[first:]))
    if masks < len(shapes) or not is_by_query or not is_by_key or has_floats:
        raise ShardirError(
            "each entry of 'compare' needs integers of shape [..., queries, 1], then of [..., 1, "
            "keys]"
        )


def _mask_gradient(op: Signature, mask: Labels) -> Labels:
    """Returns the labels of `attn_mask`'s gradient, a sum over the dims that the mask
    broadcasts."""
    has_others = Band.of(op.args).is_bounded or "compare" in op.args
    if "attn_mask" in op.args or has_others or op.outputs[3] != op.inputs[6]:
        raise ShardirError(
            "a fourth result needs an 'attn_mask' of its shape, is_causal = false and no other mask"
        )
    return [() if size == 1 else label for label, size in zip(mask, op.outputs[3], strict=True)]
