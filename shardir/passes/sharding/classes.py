"""Factor classes: which dims of a function are the same dim, and what each is a product of.

The rules tie the dims of each op's tensors together. Following those ties through the whole function shows,
say, that the rows of a query weight are (KV groups, repeats, head size), and that the last must stay whole.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.rules.rule import Rule, factors_in
from shardir.dialects.sizes import divides


@dataclass(eq=False, slots=True)
class FactorClass:
    """A node of a union-find forest. A root with no `parts` is a leaf: a factor that nothing takes apart."""

    size: int
    whole: bool = False
    """Some op cannot run with it split."""
    contracted: bool = False
    """A forward op contracts two activations over it, so a split would cost a reduction there."""
    batched: bool = False
    """It is a batch dim of such a contraction, as attention's heads are."""
    parts: tuple[FactorClass, ...] = ()

    def leaves(self) -> list[FactorClass]:
        if not self.parts:
            return [] if self.size in (0, 1) else [self]
        self.parts = tuple(leaf for part in self.parts for leaf in part.leaves())
        return list(self.parts)

    def root(self) -> FactorClass:
        """What it has become, unless that is a product."""
        node = self
        while len(node.parts) == 1:
            node = node.parts[0]
        if node is not self:
            self.parts = (node,)
        return node

    def become(self, *parts: FactorClass) -> None:
        self.parts = parts
        for part in parts:
            part.whole |= self.whole
            part.contracted |= self.contracted
            part.batched |= self.batched


class FactorClasses:
    """The classes of every tensor in some functions, which share their states."""

    def __init__(self, functions: Iterable[FuncOp]) -> None:
        self.states: dict[str, list[FactorClass]] = {}
        self.values: dict[SSAValue, list[FactorClass]] = {}
        self.factors: dict[RuledOp, list[FactorClass]] = {}
        """For each op, the class of each factor of its rule."""
        self.weights: set[SSAValue] = set()
        self.batch: list[FactorClass] = []
        self._constants: set[SSAValue] = set()
        for function in functions:
            self.weights |= weights_of(function)
            self._add_function(function)

    def leaves(self, value: SSAValue) -> list[list[FactorClass]]:
        """For each dim, its factors, major first."""
        return [dim.leaves() for dim in self._dims(value)]

    def _add_function(self, function: FuncOp) -> None:
        self.batch += [dim for arg in function.args if is_tensor(arg) for dim in self._dims(arg)[:1]]
        for op in function.body.block.ops:
            if isinstance(op, LoadOp):
                self.values[op.results[0]] = self.states.setdefault(op.symbol, self._dims(op.results[0]))
            elif isinstance(op, AtenOp) and phase_of(op) != Phase.UPDATE:
                self._add_op(op, op.rule)

    def _dims(self, value: SSAValue) -> list[FactorClass]:
        if (dims := self.values.get(value)) is None:
            dims = self.values[value] = [FactorClass(size) for size in tensor_of(value).shape]
        return dims

    def _add_op(self, op: AtenOp, rule: Rule) -> None:
        # An op with no operands may run replicated, since its users can slice the result at no cost.
        kept = rule.whole if op.operands and not op.definition.expansion else ()
        factors = self.factors[op] = [FactorClass(size, i in kept) for i, size in enumerate(rule.sizes)]
        tensors = op.tensors
        if len(tensors) > 1 and phase_of(op) == Phase.FORWARD and self.weights.isdisjoint(tensors):
            _mark_contraction(rule, factors)
        if self._constants.issuperset(tensors):
            self._constants.update(op.results)
        applies_weight = rule.reduction and not self.weights.isdisjoint(tensors)
        for value, dims in zip(tensors, rule.operands, strict=True):
            if applies_weight and value in self._constants:
                continue  # layers that are given equal constants, such as an identity matrix, share no dim
            for dim, ids in zip(self._dims(value), dims, strict=True):
                if len(ids) != 1 or not _merged(dim.root(), factors[ids[0]].root()):
                    _unify([dim], [factors[i] for i in ids])
        for value, dims in zip(op.results, rule.results, strict=True):
            self.values[value] = [_product([factors[i] for i in ids], size) for ids, size in _sized(dims, value)]


def weights_of(function: FuncOp) -> set[SSAValue]:
    """The values that are computed from state alone."""
    weights: set[SSAValue] = set()
    for op in function.body.block.ops:
        if isinstance(op, LoadOp) or (op.operands and weights.issuperset(op.operands)):
            weights.update(op.results)
    return weights


def _mark_contraction(rule: Rule, factors: list[FactorClass]) -> None:
    left, right, result = map(factors_in, (*rule.operands[:2], rule.results[0]))
    if (contracted := left & right - result) and left - right:
        for factor in contracted:
            factors[factor].contracted = True
        for factor in left & right & result:
            factors[factor].batched = True


def _sized(dims: tuple[tuple[int, ...], ...], value: SSAValue) -> Iterable[tuple[tuple[int, ...], int]]:
    return zip(dims, tensor_of(value).shape, strict=True)


def _product(parts: list[FactorClass], size: int) -> FactorClass:
    return parts[0] if len(parts) == 1 else FactorClass(size, parts=tuple(parts))


def _merged(dim: FactorClass, factor: FactorClass) -> bool:
    """`_unify`, quickly, for the usual case of two leaves of one size."""
    if dim.parts or factor.parts or dim.size != factor.size:
        return False
    if factor is not dim and dim.size not in (0, 1):
        factor.become(dim)
    return True


def _unify(left: list[FactorClass], right: list[FactorClass]) -> None:
    """Makes two products the same, major end first, cutting a leaf in two where the other side does."""
    while (left := _leaves(left)) and (right := _leaves(right)):
        small, large = (left[0], right[0]) if divides(left[0].size, right[0].size) else (right[0], left[0])
        if not divides(small.size, large.size):
            for leaf in left + right:
                leaf.whole = True
            return
        if large.size != small.size:
            large.become(FactorClass(small.size), FactorClass(large.size // small.size))
            continue
        if large is not small:
            large.become(small)
        left, right = left[1:], right[1:]


def _leaves(product: list[FactorClass]) -> list[FactorClass]:
    return [leaf for part in product for leaf in part.leaves()]
