"""Factor classes: which dims of a function are the same dim, and what each is a product of.

The rules tie the dims of each op's tensors together. Following those ties through the whole
function shows, say, that the rows of a query weight are (KV groups, repeats, head size), and that
the last must stay whole. Hints and the planner use that to pick the factor that an axis splits.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.blocks.stacks import Relay
from shardir.dialects.constrain import ConstrainOp
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.rules.rule import Factors, Rule, factors_in
from shardir.dialects.sizes import divides


@dataclass(eq=False, slots=True)
class FactorClass:
    """A set of dims and factors that are known to be the same, as a node of a union-find forest.

    With one part, it has been merged into that part. With several, it is their product. With none
    it is a leaf: a factor that nothing takes apart.
    """

    size: int
    whole: bool = False
    """Some op cannot run with it split."""
    contracted: bool = False
    """A forward op contracts two activations over it, so a split would cost a reduction there."""
    batched: bool = False
    """It is a batch dim of such a contraction, as attention's heads are."""
    parts: tuple[FactorClass, ...] = ()

    def leaves(self) -> list[FactorClass]:
        """Returns the leaves that it is the product of, major first. Sizes 0 and 1 are left out."""
        if not self.parts:
            return [] if self.size in (0, 1) else [self]
        self.parts = tuple(leaf for part in self.parts for leaf in part.leaves())  # a shortcut
        return list(self.parts)

    def root(self) -> FactorClass:
        """Returns the leaf or the product that it has been merged into."""
        node = self
        while len(node.parts) == 1:
            node = node.parts[0]
        if node is not self:
            self.parts = (node,)
        return node

    def become(self, *parts: FactorClass) -> None:
        """Makes this leaf the product of `parts`, which inherit what is known about it."""
        self.parts = parts
        for part in parts:
            part.whole |= self.whole
            part.contracted |= self.contracted
            part.batched |= self.batched


class FactorClasses:
    """The classes of every tensor in some functions, which share their states."""

    def __init__(self, functions: Iterable[FuncOp]) -> None:
        self.states: dict[str, list[FactorClass]] = {}
        """For each state that is loaded, the class of each dim."""
        self.values: dict[SSAValue, list[FactorClass]] = {}
        self.factors: dict[RuledOp, list[FactorClass]] = {}
        """For each op, the class of each factor of its rule."""
        self.weights: set[SSAValue] = set()
        self.batch: list[FactorClass] = []
        """The first dim of each tensor argument."""
        self._constants: set[SSAValue] = set()
        """The values that depend on no argument and no state."""
        for function in functions:
            self.weights |= weight_values(function)
            self._add_function(function)

    def leaves(self, value: SSAValue) -> list[list[FactorClass]]:
        """Returns the leaves of each dim of `value`, major first."""
        return [dim.leaves() for dim in self._dims(value)]

    def _add_function(self, function: FuncOp) -> None:
        for argument in filter(is_tensor, function.args):
            self.batch += self._dims(argument)[:1]
        for op in function.body.block.ops:
            if isinstance(op, LoadOp):
                loaded = op.results[0]
                self.values[loaded] = self.states.setdefault(op.symbol, self._dims(loaded))
            elif isinstance(op, AtenOp | ConstrainOp | Relay) and phase_of(op) != Phase.UPDATE:
                self._add_op(op, op.rule)

    def _dims(self, value: SSAValue) -> list[FactorClass]:
        dims = self.values.get(value)
        if dims is None:
            dims = self.values[value] = [FactorClass(size) for size in tensor_of(value).shape]
        return dims

    def _add_op(self, op: RuledOp, rule: Rule) -> None:
        """Makes a class for each factor of the rule, and ties the op's tensors to those."""
        # An op with no operands may run replicated, since its users can slice it at no cost.
        # One with an expansion is replaced by that where a split requires it.
        definition = op.definition if isinstance(op, AtenOp) else None
        gives_way = definition and (definition.expansion or not definition.constrains_plan)
        whole = rule.whole if op.operands and not gives_way else ()
        factors = [FactorClass(size, index in whole) for index, size in enumerate(rule.sizes)]
        self.factors[op] = factors
        tensors = op.tensors
        reads_weight = not self.weights.isdisjoint(tensors)
        if len(tensors) > 1 and not reads_weight and phase_of(op) == Phase.FORWARD:
            _mark_contraction(rule, factors)
        if self._constants.issuperset(tensors):
            self._constants.update(op.results)
        applies_weight = rule.reduction and reads_weight
        for value, dims in zip(tensors, rule.operands, strict=True):
            # Layers that are given equal constants, such as an identity matrix, share no dim.
            if not (applies_weight and value in self._constants):
                self._tie_operand(value, dims, factors)
        for value, dims in zip(op.results, rule.results, strict=True):
            self.values[value] = [
                _product([factors[index] for index in indices], size)
                for indices, size in zip(dims, tensor_of(value).shape, strict=True)
            ]

    def _tie_operand(self, value: SSAValue, dims: Factors, factors: Sequence[FactorClass]) -> None:
        for dim, indices in zip(self._dims(value), dims, strict=True):
            if len(indices) == 1 and _try_merging_leaves(dim.root(), factors[indices[0]].root()):
                continue
            _unify([dim], [factors[index] for index in indices])


def weight_values(function: FuncOp) -> set[SSAValue]:
    """Returns the values that are computed from state alone, such as a weight's transpose."""
    weights: set[SSAValue] = set()
    for op in function.body.block.ops:
        operands = op._operands  # which saves making a view of them, twice for every op
        if weights.issuperset(operands) if operands else isinstance(op, LoadOp):
            weights.update(op.results)
    return weights


def _mark_contraction(rule: Rule, factors: list[FactorClass]) -> None:
    """Marks the contracted and the batch factors, if the rule is that of a product of matrices."""
    left, right, result = map(factors_in, (*rule.operands[:2], rule.results[0]))
    shared = left & right
    contracted = shared - result
    if contracted and left - right:
        for factor in contracted:
            factors[factor].contracted = True
        for factor in shared & result:
            factors[factor].batched = True


def _product(parts: list[FactorClass], size: int) -> FactorClass:
    return parts[0] if len(parts) == 1 else FactorClass(size, parts=tuple(parts))


def _try_merging_leaves(dim: FactorClass, factor: FactorClass) -> bool:
    """Does `_unify`'s work quickly for two leaves of one size. Returns False in any other case."""
    if dim.parts or factor.parts or dim.size != factor.size:
        return False
    if factor is not dim and dim.size not in (0, 1):
        factor.become(dim)
    return True


def _unify(left: list[FactorClass], right: list[FactorClass]) -> None:
    """Makes two products the same, major end first, cutting a leaf where the other side does.

    (12, 5) with (3, 20) gives (3, 4, 5). (2, 3) and (3, 2) have no common cut, and stay whole.
    """
    while (left := _leaves(left)) and (right := _leaves(right)):
        is_left_smaller = divides(left[0].size, right[0].size)
        small = left[0] if is_left_smaller else right[0]
        large = right[0] if is_left_smaller else left[0]
        if not divides(small.size, large.size):
            for leaf in left + right:
                leaf.whole = True
            return
        if large.size != small.size:
            large.become(FactorClass(small.size), FactorClass(large.size // small.size))
            continue
        if large is not small:
            large.become(small)
        left = left[1:]
        right = right[1:]


def _leaves(product: list[FactorClass]) -> list[FactorClass]:
    return [leaf for part in product for leaf in part.leaves()]
