"""The masks of an attention op, which say which keys a query sees.

There are three kinds, and a key must pass all of them:

- The attributes `is_causal`, `tril` and `triu` keep a band of diagonals, as torch's functions do.
  They stand for a causal mask or a sliding window.
- The operand `attn_mask` is a bias for the scores, or booleans that are true where a key is seen.
  It stands for padding or ALiBi.
- Each entry of the attribute `compare = ["eq"]` has two last operands, of integers by query and by
  key. They stand for packed documents.

Only `attn_mask` can have an element for each score. If it is absent and other masks follow, it is
the attribute `none`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.types import Tensor, tensor_of
from shardir.dialects.sizes import Size, always_at_most, ceildiv, maximum, minimum

T = TypeVar("T")

REQUIRED_OPERANDS = {"aten.attention": 3, "aten.attention_backward": 6}
"""How many operands come before the masks."""

RELATIONS = ("eq", "le", "lt", "ge", "gt")

_ATTRIBUTES = ("is_causal", "tril", "triu", "attn_mask", "compare")


def attentions_in(function: FuncOp) -> list[AtenOp]:
    """Returns a function's attention ops, forward and backward."""
    ops = function.body.block.ops
    return [op for op in ops if isinstance(op, AtenOp) and op.name in REQUIRED_OPERANDS]


def query_and_key(op: AtenOp) -> tuple[Tensor, Tensor]:
    """Returns the types of an attention op's query and key, forward or backward."""
    at = 0 if op.name == "aten.attention" else 1
    return tensor_of(op.operands[at]), tensor_of(op.operands[at + 1])


class Band(NamedTuple):
    """A band of diagonals of the scores, outside which no key is seen.

    Query `i` sees key `j` if `lowest <= j - i <= highest`. None stands for no bound.
    """

    lowest: Size | None = None
    highest: Size | None = None

    @classmethod
    def of(cls, args: Mapping[str, Any]) -> "Band":
        band = cls(lowest=args.get("triu"), highest=args.get("tril"))
        return band & cls(highest=0) if args.get("is_causal") else band

    @property
    def is_bounded(self) -> bool:
        return self != (None, None)

    def __and__(self, other: "Band") -> "Band":
        def tighter(pick: Any, one: Size | None, two: Size | None) -> Size | None:
            if one is None:
                return two
            return one if two is None else pick(one, two)

        return Band(
            tighter(maximum, self.lowest, other.lowest),
            tighter(minimum, self.highest, other.highest),
        )

    def between(self, first_query: Size, first_key: Size, step: int = 1) -> "Band":
        """Returns the band as a part of the scores sees it, counting its queries and keys from 0.

        The part begins at `first_query` and `first_key`, and has every `step`th position from
        there.
        """
        offset = first_query - first_key
        return Band(
            None if self.lowest is None else ceildiv(self.lowest + offset, step),
            None if self.highest is None else (self.highest + offset) // step,
        )

    def within(self, queries: Size, keys: Size) -> "Band":
        """Returns the band without the bounds that hide nothing in scores of this size."""
        lowest, highest = self
        if lowest is not None and always_at_most(lowest, 1 - queries):
            lowest = None
        if highest is not None and always_at_most(keys - 1, highest):
            highest = None
        return Band(lowest, highest)

    def keys_of(self, queries: range, keys: int) -> range:
        """Returns the keys that some of these queries see. The sizes must be fixed."""
        start = 0 if self.lowest is None else max(queries.start + self.lowest, 0)
        stop = keys if self.highest is None else min(queries.stop + self.highest, keys)
        return range(start, stop)


class Comparison(NamedTuple, Generic[T]):
    """A mask that shows a key if `by_key RELATION by_query`. Both broadcast to the scores."""

    relation: str
    by_query: T
    by_key: T


class Masks(NamedTuple):
    """All the masks of one attention op, taken from its attributes and its last operands."""

    band: Band = Band()
    attn_mask: SSAValue | None = None
    dropout_mask: SSAValue | None = None
    comparisons: Sequence[Comparison[SSAValue]] = ()

    @classmethod
    def of(cls, op: AtenOp, operands: Sequence[SSAValue] | None = None) -> Self:
        """Reads an op's masks. `operands`, if given, stand in for the op's own."""
        operands = op.operands if operands is None else operands
        rest = list(operands[REQUIRED_OPERANDS[op.name] :])
        comparisons = []
        for relation in reversed(op.arg("compare", ())):
            by_key = rest.pop()
            by_query = rest.pop()
            comparisons.insert(0, Comparison(relation, by_query, by_key))
        attn_mask = rest.pop(0) if rest and "attn_mask" not in op.attributes else None
        return cls(Band.of(op.args), attn_mask, rest[0] if rest else None, comparisons)

    @property
    def operands(self) -> list[SSAValue]:
        compared = [value for each in self.comparisons for value in (each.by_query, each.by_key)]
        return [mask for mask in (self.attn_mask, self.dropout_mask, *compared) if mask is not None]

    def in_args(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Returns an op's arguments, with those that describe masks replaced to describe these."""
        lowest, highest = self.band
        args = {name: value for name, value in args.items() if name not in _ATTRIBUTES}
        args["is_causal"] = highest == 0
        if highest not in (None, 0):
            args["tril"] = highest
        if lowest is not None:
            args["triu"] = lowest
        if self.attn_mask is None and self.operands:
            args["attn_mask"] = None
        if self.comparisons:
            args["compare"] = [comparison.relation for comparison in self.comparisons]
        return args
