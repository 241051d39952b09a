"""Sharding rules: what an op does to the dims of its tensors, as data that never sees a mesh."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from shardir.dialects.dist.layout import Reduction, Shape
from shardir.dialects.dist.types import ITEM_SIZES, is_float
from shardir.dialects.sizes import estimate
from shardir.errors import ShardirError

Factors = tuple[tuple[int, ...], ...]
"""For each dim of a tensor, the factors that it is the product of, major first."""

Label = Hashable
Labels = Sequence[Label]
"""For each dim of a tensor: a name, a tuple of names (a product), or None (a dim that stays whole)."""

Linear = Literal["each", "all"] | Sequence[Sequence[int]]


@dataclass(frozen=True, eq=False)
class Rule:
    """An op as an einsum. Split any factor that is not `whole`, in every tensor that has it, and the op
    still gives the right shards. A result that lacks a split factor of the operands is partial.
    """

    operands: tuple[Factors, ...]
    results: tuple[Factors, ...]
    sizes: tuple[int, ...]
    whole: frozenset[int]
    reduction: Reduction | None
    linear: tuple[frozenset[int], ...]
    """Sets of operands in which the op is jointly linear: if all of a set are partial sums, so are the results."""
    names: Mapping[Label, int]
    located: frozenset[int] = frozenset()
    """Factors whose local lowering depends on which indices a rank holds, and not only on how many."""

    def reduced(self, result: int) -> set[int]:
        """The factors that a result is a reduction over."""
        return factors_in(*self.operands) - factors_in(self.results[result]) if self.reduction else set()


class MismatchError(ShardirError):
    """An op's shapes do not fit its rule. `unequal` has two sizes that should be equal, if that is the cause."""

    def __init__(self, message: str, unequal: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.unequal = unequal


def factors_in(*tensors: Factors) -> set[int]:
    return {factor for dims in tensors for dim in dims for factor in dim}


@dataclass(frozen=True)
class Signature:
    """All that a rule may depend on: the global shapes and dtypes of an op's tensors, and its other arguments."""

    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    input_dtypes: tuple[str, ...]
    output_dtypes: tuple[str, ...]
    args: Mapping[str, Any] = field(hash=False)

    def dim(self, name: str = "dim", default: int = 0, rank: int | None = None) -> int:
        """A dim argument, counted from the front of the first input."""
        return wrap_dim(self.args.get(name, default), len(self.inputs[0]) if rank is None else rank)

    def dims(self, name: str = "dim") -> set[int]:
        """An argument that lists dims of the first input. None, or an empty list, means all."""
        listed, rank = self.args.get(name), len(self.inputs[0])
        return {wrap_dim(dim, rank) for dim in ([listed] if isinstance(listed, int) else listed or range(rank))}

    def present(self, /, **labels: Labels) -> list[Labels]:
        """The labels of those of the schema's tensors that are operands: the rest are attributes, or left out."""
        return [dims for name, dims in labels.items() if name not in self.args][: len(self.inputs)]

    def wanted(self, *labels: Labels) -> list[Labels]:
        """The labels of the results that `output_mask` asks for. The op does not have the others."""
        return [dims for dims, wanted in zip(labels, self.args["output_mask"], strict=True) if wanted]

    def rule(
        self,
        spec: str | tuple[Sequence[Labels], Sequence[Labels]],
        *,
        reduce: Reduction | None = None,
        whole: Iterable[Label] = (),
        linear: Linear = (),
        sizes: Mapping[Any, int] | None = None,
        broadcast: bool = False,
        fresh: bool = False,
        located: Iterable[Label] = (),
    ) -> Rule:
        """Builds the rule, and checks it against the shapes.

        spec:      `"ik,kj->ij"`, in which `(ab)` is a product, `_` a dim that stays whole and `...` any
                   number of broadcast dims. Or the labels of each input and of each output.
        reduce:    how the op reduces the factors that a result lacks. Without it they stay whole.
        whole:     more factors that must not be split.
        linear:    `"each"` operand alone (mul), `"all"` together (add), or the sets of operands. A set is dropped
                   if its dtypes make the claim inexact.
        sizes:     of factors that occur only in products, where the shapes do not determine them.
        broadcast: an input dim of size 1 may stand for a larger factor.
        fresh:     factors that only results have may be split (expand, fills). Without it they stay whole.
        located:   factors whose indices the op's local lowering asks for.
        """
        check_notation(spec, reduce, linear)
        if reduce == "sum" and "i1" in self.output_dtypes:
            reduce = None
        shapes = (*self.inputs, *self.outputs)
        inputs, outputs = _parse(spec, self) if isinstance(spec, str) else spec
        if [len(labels) for labels in (*inputs, *outputs)] != [len(shape) for shape in shapes]:
            raise self.mismatch()
        table = _FactorTable(self, sizes or {}, broadcast)
        tensors = table.number([*inputs, *outputs])
        operands, results = tensors[: len(inputs)], tensors[len(inputs) :]

        kept = table.private | table.ids(whole)
        if reduce is None:
            kept.update(*(factors_in(*operands) - factors_in(result) for result in results))
        if not fresh:
            kept |= factors_in(*results) - factors_in(*operands)
        sets = self._linear_sets(linear)
        return Rule(
            operands, results, tuple(table.sizes), frozenset(kept), reduce, sets, table.names, table.ids(located)
        )

    def _linear_sets(self, linear: Linear) -> tuple[frozenset[int], ...]:
        every = range(len(self.inputs))
        groups = [[i] for i in every] if linear == "each" else [every] if linear == "all" else linear
        if any(int(i) not in every for group in groups for i in group):
            raise ShardirError(f"linear={linear!r} names an operand that the op does not have")
        exact = [all(_keeps_sums(source, target) for target in self.output_dtypes) for source in self.input_dtypes]
        return tuple(frozenset(map(int, group)) for group in groups if group and all(exact[int(i)] for i in group))

    def replicated(self) -> Rule:
        """The rule that is right for every op: nothing is split."""
        return self.rule(([[None] * len(s) for s in self.inputs], [[None] * len(s) for s in self.outputs]))

    def mismatch(self, *unequal: int) -> MismatchError:
        inputs, outputs = (", ".join(str(list(shape)) for shape in side) for side in (self.inputs, self.outputs))
        return MismatchError(f"the shapes ({inputs}) -> ({outputs}) do not fit this op", unequal)


def check_notation(spec: object, reduce: object, linear: Any) -> None:
    """Rejects what is wrong with a rule whatever the shapes."""
    if not isinstance(spec, tuple):
        if not isinstance(spec, str) or spec.count("->") != 1:
            raise ShardirError(f"a rule is spelled as 'ik,kj->ij' is, not as {spec!r}")
        for term in re.split(",|->", spec.replace(" ", "")):
            _parse_term(term, ())
    if reduce not in (None, "sum", "max", "min"):
        raise ShardirError(f"reduce is 'sum', 'max' or 'min', not {reduce!r}")
    nested = isinstance(linear, list | tuple) and all(isinstance(group, list | tuple | range) for group in linear)
    if linear not in ("each", "all") and not (nested and all(type(i) is int and i >= 0 for g in linear for i in g)):
        raise ShardirError(f"linear is 'each', 'all' or lists of positions such as [[0, 2]], not {linear!r}")


def _keeps_sums(source: str, target: str) -> bool:
    """Whether casting the terms of a sum gives the cast of the sum. Rounding, wrapping and truth values do not."""
    widens = is_float(source) and is_float(target) and ITEM_SIZES[source] < ITEM_SIZES[target]
    return widens or source == target != "i1"


def wrap_dim(dim: int, rank: int) -> int:
    if not -max(rank, 1) <= dim < max(rank, 1):
        raise ShardirError(f"dim {dim} is out of range for a tensor of rank {rank}")
    return dim % max(rank, 1)


@dataclass(frozen=True)
class _Batch:
    """A dim under `...`, counted from the right."""

    index: int


def _parse(spec: str, op: Signature) -> tuple[list[Labels], list[Labels]]:
    left, arrow, right = spec.replace(" ", "").partition("->")
    inputs, outputs = left.split(",") if op.inputs else [], right.split(",")
    if not arrow or (len(inputs), len(outputs)) != (len(op.inputs), len(op.outputs)):
        raise ShardirError(f"the rule {spec!r} does not fit {len(op.inputs)} operands and {len(op.outputs)} results")
    return list(map(_parse_term, inputs, op.inputs)), list(map(_parse_term, outputs, op.outputs))


def _parse_term(term: str, shape: Shape) -> Labels:
    tokens = re.findall(r"\.\.\.|\([A-Za-z]+\)|[A-Za-z_]", term)
    if "".join(tokens) != term or tokens.count("...") > 1:
        raise ShardirError(f"bad rule term {term!r}; use letters, (ab) for a product, _ and ...")
    labels: list[Label] = []
    for token in tokens:
        if token == "...":
            labels += map(_Batch, reversed(range(len(shape) - len(tokens) + 1)))
        else:
            labels.append(None if token == "_" else tuple(token[1:-1]) if token[0] == "(" else token)
    return labels


class _FactorTable:
    """Numbers the labels of one rule, and works out their sizes."""

    def __init__(self, op: Signature, sizes: Mapping[Label, int], broadcast: bool) -> None:
        self.op, self.broadcast = op, broadcast
        self.known = dict(sizes)
        self.names: dict[Label, int] = {}
        self.sizes: list[int] = []
        self.private: set[int] = set()

    def number(self, tensors: Sequence[Labels]) -> tuple[Factors, ...]:
        shapes = (*self.op.inputs, *self.op.outputs)
        dims = [pair for labels, shape in zip(tensors, shapes, strict=True) for pair in zip(labels, shape, strict=True)]
        for label, size in sorted(dims, key=lambda pair: (isinstance(pair[0], tuple), pair[1] == 1)):
            names = label if isinstance(label, tuple) else (label,)
            if len(unknown := [name for name in names if name not in self.known]) == 1:
                self.known[unknown[0]] = size // _nonzero_product(self.known.get(name, 1) for name in names)
        return tuple(
            tuple(self._dim(label, size, i < len(self.op.inputs)) for label, size in zip(labels, shape, strict=True))
            for i, (labels, shape) in enumerate(zip(tensors, shapes, strict=True))
        )

    def ids(self, labels: Iterable[Label]) -> frozenset[int]:
        return frozenset(self.names[label] for label in labels if label in self.names)

    def _dim(self, label: Label, size: int, is_input: bool) -> tuple[int, ...]:
        names = label if isinstance(label, tuple) else (label,)
        if label is not None and names and math.prod(self.known.get(name, -1) for name in names) == size:
            return tuple(map(self._named, names))
        stretches = size == 1 and (not names or (is_input and (self.broadcast or isinstance(label, _Batch))))
        if label is not None and not stretches:
            self._keep_whole(names, size)
        self.private.add(len(self.sizes))
        self.sizes.append(size)
        return (len(self.sizes) - 1,)

    def _keep_whole(self, names: Sequence[Label], size: int) -> None:
        """Two sizes may be equal only because a guard says so. No layout could show that their shards are."""
        expected = math.prod(self.known.get(name, -1) for name in names)
        if not names or estimate(expected) != estimate(size):
            raise self.op.mismatch(expected, size)
        self.private.update(map(self._named, names))

    def _named(self, name: Label) -> int:
        if name not in self.names:
            self.names[name] = len(self.sizes)
            self.sizes.append(self.known[name])
        return self.names[name]


def _nonzero_product(sizes: Iterable[int]) -> int:
    product = math.prod(sizes)
    return 1 if product == 0 else product
