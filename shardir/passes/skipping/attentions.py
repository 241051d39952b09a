"""What the analyses know of each fused attention op."""

from dataclasses import dataclass

from shardir.dialects.aten.attention_masks import REQUIRED_OPERANDS, Masks
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.types import tensor_of
from shardir.passes.skipping.lines import Stretch
from shardir.passes.skipping.marks import Marks, Positions
from shardir.passes.skipping.row_sets import Pattern, RowSet
from shardir.passes.skipping.visibility import Hiding, Visibility, pattern_of
from shardir.passes.tiling.rows import tensors_of

POSITIONS = 2
"""The dim in which attention's tensors have their positions."""
_BY_KEY = {"aten.attention": (1, 2), "aten.attention_backward": (2, 3)}
"""Where the key and the value are among the operands."""
_MASK_GRADIENT = 3
"""Its place among the backward's results, after those of the query, the key and the value."""


@dataclass(frozen=True)
class Attention:
    """An attention op whose queries and keys are each a whole sequence."""

    op: AtenOp
    queries: Positions
    keys: Positions
    hiding: Hiding
    pattern: Pattern
    can_pack: bool
    """Whether it can run on packed rows. If not, it runs on whole examples, with its own masks."""

    def is_mask(self, index: int) -> bool:
        """Returns whether the op's tensor at `index` is a mask, or a mask's gradient."""
        first_result = len(self.op.operands)
        is_its_gradient = index == first_result + _MASK_GRADIENT
        return REQUIRED_OPERANDS[self.op.name] <= index < first_result or is_its_gradient

    def is_by_key(self, index: int) -> bool:
        """Returns whether the op's tensor at `index` has a row for each key."""
        count = len(self.op.operands)
        is_gradient = self.op.name == "aten.attention_backward" and index > count
        return is_gradient or index in _BY_KEY[self.op.name]

    def rows_for(self, wanted: RowSet) -> tuple[RowSet, RowSet]:
        """Returns the queries and the keys that the op runs on, to serve the `wanted` queries.

        Self-attention runs all its keys as queries too, which keeps its scores a triangle.
        """
        keys = wanted.reach(self.pattern)
        return keys if self.pattern.is_self else wanted, keys


def attention_of(op: AtenOp, marks: Marks, masks: Visibility) -> Attention | None:
    """Returns what is known of an attention op, or None if it must have its examples whole."""
    first_key = _BY_KEY[op.name][0]
    queries = _sequence_of(op, first_key - 1, marks)
    keys = _sequence_of(op, first_key, marks)
    if queries is None or keys is None:
        return None
    hiding = masks.of_attention(op, queries, keys)
    pattern = pattern_of(hiding, queries, keys)
    if pattern is None:
        return None
    own = Masks.of(op)
    has_plain_mask = own.attn_mask is None or tensor_of(own.attn_mask).dtype == "i1"
    is_known = has_plain_mask and own.dropout_mask is None and not hiding.has_unknown
    has_plain_band = pattern.is_self or not hiding.band.is_bounded
    attention = Attention(op, queries, keys, hiding, pattern, is_known and has_plain_band)
    for index in range(len(tensors_of(op))):
        expected = keys if attention.is_by_key(index) else queries
        if not attention.is_mask(index) and _sequence_of(op, index, marks) != expected:
            return None
    return attention


def _sequence_of(op: AtenOp, index: int, marks: Marks) -> Positions | None:
    """Returns the mark of a tensor whose dim 0 is the examples, and dim 2 all their positions."""
    value = tensors_of(op)[index]
    shape = tensor_of(value).shape
    positions = marks.positions.get(value, {})
    mark = positions.get(Stretch.whole(shape, POSITIONS))
    is_plain = len(positions) == 1 and shape[0] == marks.host.examples
    if marks.host.examples != 1 and marks.examples.get(value) != [Stretch.whole(shape, 0)]:
        return None
    return mark if mark and is_plain and mark.length == shape[POSITIONS] else None
