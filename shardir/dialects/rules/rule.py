"""Sharding rules, which say what an op does to the dims of its tensors.

A rule is data that never sees a mesh. An op's rule function gets a `Signature`, and calls
`Signature.rule` with a spelling such as `"ik,kj->ij"`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from shardir.dialects.dist.layout import Reduction, Shape, format_shapes
from shardir.dialects.dist.types import ITEM_SIZES, is_float
from shardir.dialects.rules.einsum import BatchDim, Label, Labels, check_notation, parse_rule
from shardir.dialects.sizes import estimate
from shardir.support.errors import ShardirError

Factors = tuple[tuple[int, ...], ...]
"""For each dim of a tensor, the factors that it is the product of, major first."""

Linear = Literal["each", "all"] | Sequence[Sequence[int]]
"""The operands in which an op is linear: each alone, all together, or these sets of positions."""


@dataclass(frozen=True, eq=False)
class Rule:
    """An op as an einsum, whose tensors' dims are products of numbered factors.

    Split any factor that is not `whole`, in every tensor that has it, and the op still gives the
    right shards. A result that lacks a split factor of the operands is partial.
    """

    operands: tuple[Factors, ...]
    results: tuple[Factors, ...]
    sizes: tuple[int, ...]
    """The size of each factor."""
    whole: frozenset[int]
    """The factors that must not be split."""
    reduction: Reduction | None
    """How the op reduces the factors that a result lacks."""
    linear: tuple[frozenset[int], ...]
    """Sets of operands in which the op is jointly linear.

    If all of a set are partial sums, so are the results.
    """
    names: Mapping[Label, int]
    """The number of the factor that each label stands for."""
    located: frozenset[int] = frozenset()
    """Factors whose local lowering depends on which indices a rank holds, not just how many."""
    linear_but_for_casts: tuple[frozenset[int], ...] = ()
    """The sets of `linear`, and those that only a cast has taken out of it.

    Where all operands of such a set are zero, so are the results.
    """

    def reduced(self, result: int) -> set[int]:
        """Returns the factors that a result is a reduction over."""
        if not self.reduction:
            return set()
        return factors_in(*self.operands) - factors_in(self.results[result])


class MismatchError(ShardirError):
    """An op's shapes do not fit its rule.

    `unequal` has two sizes that should be equal, if that is the cause.
    """

    def __init__(self, message: str, unequal: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.unequal = unequal


def factors_in(*tensors: Factors) -> set[int]:
    """Returns the factors that any of some tensors have."""
    return {factor for dims in tensors for dim in dims for factor in dim}


@dataclass(frozen=True)
class Signature:
    """All that a rule may depend on: an op's global shapes, its dtypes and its other arguments."""

    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    input_dtypes: tuple[str, ...]
    output_dtypes: tuple[str, ...]
    args: Mapping[str, Any] = field(hash=False)

    def dim(self, name: str = "dim", default: int = 0, rank: int | None = None) -> int:
        """Returns an argument that names a dim, as an index that is not negative.

        It is a dim of the first input, unless `rank` gives another number of dims.
        """
        return wrap_dim(self.args.get(name, default), len(self.inputs[0]) if rank is None else rank)

    def dims(self, name: str = "dim") -> set[int]:
        """Returns the dims of the first input that an argument lists. None or `[]` means all."""
        listed = self.args.get(name)
        rank = len(self.inputs[0])
        dims = [listed] if isinstance(listed, int) else listed or range(rank)
        return {wrap_dim(dim, rank) for dim in dims}

    def present(self, /, **labels: Labels) -> list[Labels]:
        """Returns the labels of the operands, given those of all tensors in the schema.

        The schema's other tensors are attributes, or were left out.
        """
        operands = [dims for name, dims in labels.items() if name not in self.args]
        return operands[: len(self.inputs)]

    def wanted(self, *labels: Labels) -> list[Labels]:
        """Returns the labels of the results that `output_mask` asks for.

        The op does not have the others.
        """
        mask = self.args["output_mask"]
        return [dims for dims, wanted in zip(labels, mask, strict=True) if wanted]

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

        spec:      `"ik,kj->ij"`, in which `(ab)` is a product, `_` a dim that stays whole and
                   `...` any number of broadcast dims. Or the labels of each input and each output.
        reduce:    how the op reduces the factors that a result lacks. Without it they stay whole.
        whole:     more factors that must not be split.
        linear:    `"each"` operand alone (mul), `"all"` together (add), or the sets of operands.
                   A set is dropped if its dtypes make the claim inexact.
        sizes:     of factors that occur only in products, where the shapes do not determine them.
        broadcast: an input dim of size 1 may stand for a larger factor.
        fresh:     factors that only results have may be split (expand, fills). Without it they
                   stay whole.
        located:   factors whose indices the op's local lowering asks for.
        """
        check_notation(spec, reduce, linear)
        if reduce == "sum" and "i1" in self.output_dtypes:
            reduce = None
        shapes = (*self.inputs, *self.outputs)
        inputs, outputs = (
            parse_rule(spec, self.inputs, self.outputs) if isinstance(spec, str) else spec
        )
        if [len(labels) for labels in (*inputs, *outputs)] != [len(shape) for shape in shapes]:
            raise self.mismatch()
        table = _FactorTable(self, sizes or {}, broadcast)
        tensors = table.number([*inputs, *outputs])
        operands = tensors[: len(inputs)]
        results = tensors[len(inputs) :]

        kept = table.unsplittable | table.ids(whole)
        if reduce is None:
            kept.update(*(factors_in(*operands) - factors_in(result) for result in results))
        if not fresh:
            kept |= factors_in(*results) - factors_in(*operands)
        linear_sets = self._linear_sets(linear)
        return Rule(
            operands=operands,
            results=results,
            sizes=tuple(table.sizes),
            whole=frozenset(kept),
            reduction=reduce,
            linear=tuple(filter(self._is_exact, linear_sets)),
            names=table.names,
            located=table.ids(located),
            linear_but_for_casts=linear_sets,
        )

    def _linear_sets(self, linear: Linear) -> tuple[frozenset[int], ...]:
        """Returns the sets of operands that `linear` names."""
        every = range(len(self.inputs))
        match linear:
            case "each":
                groups = [[position] for position in every]
            case "all":
                groups = [every]
            case _:
                groups = linear
        if any(position not in every for group in groups for position in group):
            raise ShardirError(f"linear={linear!r} names an operand that the op does not have")
        return tuple(frozenset(group) for group in groups if group)

    def _is_exact(self, operands: Iterable[int]) -> bool:
        """Returns whether no cast from these operands to a result spoils a sum."""
        sources = (self.input_dtypes[position] for position in operands)
        return all(
            _keeps_sums(source, target) for source in sources for target in self.output_dtypes
        )

    def replicated(self) -> Rule:
        """Returns the rule that is right for every op: nothing is split."""
        inputs = [[None] * len(shape) for shape in self.inputs]
        outputs = [[None] * len(shape) for shape in self.outputs]
        return self.rule((inputs, outputs))

    def mismatch(self, *unequal: int) -> MismatchError:
        """Returns the error that says that these shapes do not fit the op."""
        inputs = format_shapes(self.inputs)
        outputs = format_shapes(self.outputs)
        return MismatchError(f"the shapes ({inputs}) -> ({outputs}) do not fit this op", unequal)


def _keeps_sums(source: str, target: str) -> bool:
    """Returns whether casting the terms of a sum gives the cast of the sum.

    That is not so for a cast that rounds or wraps, nor for truth values.
    """
    widens = is_float(source) and is_float(target) and ITEM_SIZES[source] < ITEM_SIZES[target]
    return widens or (source == target and source != "i1")


def wrap_dim(dim: int, rank: int) -> int:
    """Returns a dim that may count from the end as one that counts from the front."""
    count = max(rank, 1)  # as in torch, a scalar accepts the dims 0 and -1
    if not -count <= dim < count:
        raise ShardirError(f"dim {dim} is out of range for a tensor of rank {rank}")
    return dim % count


class _FactorTable:
    """Numbers the labels of one rule, and works out their sizes."""

    def __init__(self, op: Signature, sizes: Mapping[Label, int], broadcast: bool) -> None:
        self.op = op
        self.broadcast = broadcast
        self.known = dict(sizes)
        """The size of each label, as far as it has been worked out."""
        self.names: dict[Label, int] = {}
        """The factor of each label."""
        self.sizes: list[int] = []
        """The size of each factor."""
        self.unsplittable: set[int] = set()

    def number(self, tensors: Sequence[Labels]) -> tuple[Factors, ...]:
        """Returns the factors of each input and then of each output, given their labels."""
        shapes = (*self.op.inputs, *self.op.outputs)
        labelled = [
            list(zip(labels, shape, strict=True))
            for labels, shape in zip(tensors, shapes, strict=True)
        ]
        self._infer_sizes([dim for dims in labelled for dim in dims])
        inputs = len(self.op.inputs)
        return tuple(
            tuple(self._dim(label, size, is_input=index < inputs) for label, size in dims)
            for index, dims in enumerate(labelled)
        )

    def ids(self, labels: Iterable[Label]) -> frozenset[int]:
        """Returns the factors of those of `labels` that the rule has."""
        return frozenset(self.names[label] for label in labels if label in self.names)

    def _infer_sizes(self, dims: list[tuple[Label, int]]) -> None:
        # A product can settle only one unknown label, so plain labels come first. Among those,
        # dims of size 1 come last, since they may broadcast.
        for label, size in sorted(dims, key=lambda dim: (isinstance(dim[0], tuple), dim[1] == 1)):
            names = label if isinstance(label, tuple) else (label,)
            unknown = [name for name in names if name not in self.known]
            if len(unknown) == 1:
                others = _nonzero_product(self.known.get(name, 1) for name in names)
                self.known[unknown[0]] = size // others

    def _dim(self, label: Label, size: int, is_input: bool) -> tuple[int, ...]:
        """Returns the factors of one dim.

        A dim that has no label, or not its label's size, gets an unsplittable factor of its own.
        """
        names = label if isinstance(label, tuple) else (label,)
        if label is not None and names and self._size_of(names) == size:
            return tuple(map(self._factor, names))
        may_broadcast = is_input and (self.broadcast or isinstance(label, BatchDim))
        stretches = size == 1 and (not names or may_broadcast)
        if label is not None and not stretches:
            self._keep_whole(names, size)
        factor = len(self.sizes)
        self.unsplittable.add(factor)
        self.sizes.append(size)
        return (factor,)

    def _keep_whole(self, names: Sequence[Label], size: int) -> None:
        """Keeps whole the labels of a dim that has their size only at the symbols' examples.

        Two sizes may be equal only because a guard says so. No layout could show that their shards
        are equal too.
        """
        expected = self._size_of(names)
        if not names or estimate(expected) != estimate(size):
            raise self.op.mismatch(expected, size)
        self.unsplittable.update(map(self._factor, names))

    def _size_of(self, names: Sequence[Label]) -> int:
        return math.prod(self.known.get(name, -1) for name in names)

    def _factor(self, name: Label) -> int:
        """Returns the factor of a label, and numbers it at its first use."""
        if name not in self.names:
            self.names[name] = len(self.sizes)
            self.sizes.append(self.known[name])
        return self.names[name]


def _nonzero_product(sizes: Iterable[int]) -> int:
    product = math.prod(sizes)
    return 1 if product == 0 else product
