"""The `fold-masks` pass, which turns a mask's structure into attributes and small operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.aten.attention_masks import (
    REQUIRED_OPERANDS,
    Band,
    Comparison,
    Masks,
    attentions_in,
    query_and_key,
)
from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.attributes import to_attrs
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.origin import ORIGIN
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import steps_of
from shardir.dialects.sizes import always_at_most
from shardir.passes.attention.bias_terms import mask_terms_of
from shardir.passes.attention.mask_terms import Term, varies_along
from shardir.passes.attention.positions import KEY, QUERY
from shardir.passes.dead_code import erase_dead_producers


@dataclass(frozen=True)
class FoldMasks(ModulePass):
    """Replaces an attention mask with an element for each score by its structure, where the ops
    that make it show one.

    Runs before `propagate`, and leaves alone what has a layout. The mask must be a conjunction. A
    term that compares positions becomes a band of diagonals. One that compares a number for each
    query with a number for each key, as packed documents do, becomes an entry of `compare`. The
    rest stay, as a boolean `attn_mask`, which for padding has one row. A mask that hides with a
    finite number is folded only if every query is sure to see some key.
    """

    name = "fold-masks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in steps_of(op):
            _fold_masks(attentions_in(function))


def _fold_masks(attentions: Sequence[AtenOp]) -> None:
    """Folds the masks of one function's attention ops."""
    # A backward op with a fourth result gives the mask's gradient, so that mask must stay whole.
    differentiated = {Masks.of(op).attn_mask for op in attentions if len(op.results) == 4}
    # All layers usually share one mask, which is then read once.
    structures: dict[tuple[SSAValue, Shape], Masks | None] = {}
    leftovers: list[Operation] = []
    for op in attentions:
        mask = Masks.of(op).attn_mask
        has_layout = any(tensor_of(result).layout for result in op.results)
        if mask is None or mask in differentiated or has_layout:
            continue
        lengths = tuple(tensor.shape[2] for tensor in query_and_key(op))
        if (mask, lengths) not in structures and isinstance(mask.owner, AtenOp):
            builder = AtenBuilder(mask.owner)
            structures[mask, lengths] = _structure(builder, mask, lengths)
            leftovers += [*builder.emitted, mask.owner]
        if structure := structures.get((mask, lengths)):
            _replace_mask(op, structure)
    erase_dead_producers(leftovers)


def _structure(b: AtenBuilder, mask: SSAValue, lengths: Shape) -> Masks | None:
    """Returns the masks that stand for `mask`, or None if they would be wrong or no smaller.

    `lengths` are those of the queries and of the keys.
    """
    found = mask_terms_of(b, mask)
    if found is None:
        return None
    band = reduce(and_, (term for term in found.terms if isinstance(term, Band)), Band())
    others = [term for term in found.terms if not isinstance(term, Band)]
    every_query_sees_a_key = not others and _has_diagonal(band, lengths)
    if found.is_finite and not every_query_sees_a_key:
        return None
    comparisons = [term for term in others if isinstance(term, Comparison)]
    tensors = [term for term in others if isinstance(term, SSAValue)]
    comparisons += [_by_query(b, tensor) for tensor in tensors if _is_by_query(tensor)]
    tensors = [tensor for tensor in tensors if not _is_by_query(tensor)]
    has_structure = band.is_bounded or comparisons
    if not has_structure and any(varies_along(tensor, QUERY) for tensor in tensors):
        return None
    rest = reduce(partial(b.aten, "logical_and"), tensors) if tensors else None
    return Masks(band.within(*lengths), rest, None, comparisons)


def _has_diagonal(band: Band, lengths: Shape) -> bool:
    """Returns whether each query has a key at its own position, and the band lets it see that."""
    in_band = always_at_most(band.lowest or 0, 0) and always_at_most(0, band.highest or 0)
    return always_at_most(*lengths) and in_band


def _is_by_query(term: Term) -> bool:
    return isinstance(term, SSAValue) and varies_along(term, QUERY) and not varies_along(term, KEY)


def _by_query(b: AtenBuilder, term: SSAValue) -> Comparison[SSAValue]:
    """Returns a term that hides whole queries as a comparison with `true`.

    As a tensor, it would be joined with the terms by key, which gives an element for each score.
    """
    return Comparison("eq", term, b.aten("full", shape=(1, 1), dtype="i1", fill_value=1))


def _replace_mask(op: AtenOp, structure: Masks) -> None:
    old = Masks.of(op)
    comparisons = [*old.comparisons, *structure.comparisons]
    new = Masks(old.band & structure.band, structure.attn_mask, old.dropout_mask, comparisons)
    op.operands = [*op.operands[: REQUIRED_OPERANDS[op.name]], *new.operands]
    origin = {name: attr for name, attr in op.attributes.items() if name == ORIGIN}
    op.attributes = to_attrs(new.in_args(op.args)) | origin
