"""Megatron's plan, found from the rules alone, with no knowledge of any model's names.

A block is a factor that some weights produce and others contract: an MLP's width, or attention's
heads. Splitting it in all of them is "by column, then by row", and costs one reduction each way.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from shardir.dialects.aten.op import RuledOp
from shardir.dialects.dist.axes import AxisRole, axis_name
from shardir.dialects.dist.declarations import Hint
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.state import StateOp
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.dialects.module import mesh_of, states_of, steps_of
from shardir.dialects.rules.rule import factors_in
from shardir.passes.planning.adapters import Adapters
from shardir.passes.sharding.classes import FactorClass, FactorClasses

_TP = axis_name(AxisRole.TENSOR)


class _Role(Enum):
    """What a reducing op of the forward phase does with a factor."""

    PRODUCED = auto()
    """A weight brings it into the result, as a linear layer does its output features."""
    CONTRACTED = auto()
    """A product with a weight sums over it."""
    LOOKED_UP = auto()
    """Integers index a weight along it, as token ids do an embedding."""
    REDUCED = auto()
    """An op with no weight reduces over it, as a norm or a softmax does."""


@dataclass
class _Usage:
    """How the model uses one factor class."""

    holders: list[tuple[StateOp, int]] = field(default_factory=list)
    """The parameters that have it, each with the dim."""
    roles: set[_Role] = field(default_factory=set)

    @property
    def matrices(self) -> int:
        return len([state for state, _ in self.holders if len(state.tensor.shape) > 1])


_Usages = dict[FactorClass, _Usage]


def plan_megatron(module: ModuleOp) -> None:
    """Hints the parameters of each block and of the vocabulary, unless the user has placed one."""
    if mesh_of(module).size_of(_TP) == 1:
        return
    classes = FactorClasses(steps_of(module))
    # An adapter's rank looks like a block, but splitting it would keep its base weight replicated.
    ranks = Adapters(module, classes).ranks
    usages = {leaf: usage for leaf, usage in _survey(module, classes).items() if leaf not in ranks}
    # The residual stream's width looks like a block too. But every weight has it, so in this order
    # it comes last, and loses.
    usages = dict(sorted(usages.items(), key=lambda item: item[1].matrices))
    for usage, why in (*_blocks(usages), *_vocabularies(usages)):
        states = [state for state, _ in usage.holders]
        is_once_in_each = len(set(states)) == len(states)
        is_placed = any(state.tensor.layout or state.hint for state in states)
        if is_once_in_each and not is_placed:
            for state, dim in usage.holders:
                state.hint = Hint(dim, _TP)
                state.why = f"megatron: {why}"


def _blocks(usages: _Usages) -> Iterator[tuple[_Usage, str]]:
    """Yields each block, with the reason for the report."""
    blocks = {leaf: usage for leaf, usage in usages.items() if _is_block(leaf, usage)}
    # The factors of one dim go together. The one that the most weights have stands for them all,
    # as the KV group does for attention's.
    widest = {holder: leaf for leaf, usage in blocks.items() for holder in usage.holders}
    for leaf, usage in blocks.items():
        if all(widest[holder] is leaf for holder in usage.holders):
            yield usage, "split by head" if leaf.batched else "split by column, then by row"


def _is_block(leaf: FactorClass, usage: _Usage) -> bool:
    stays_split_between = leaf.batched or not (leaf.whole or _Role.REDUCED in usage.roles)
    return stays_split_between and usage.roles >= {_Role.PRODUCED, _Role.CONTRACTED}


def _vocabularies(usages: _Usages) -> Iterator[tuple[_Usage, str]]:
    """Yields the rows of the largest embedding, and those of a head of the same size."""
    looked_up = (leaf.size for leaf, usage in usages.items() if _Role.LOOKED_UP in usage.roles)
    size = max(looked_up, default=0)
    for leaf, usage in usages.items():
        is_embedding_or_head = usage.roles & {_Role.LOOKED_UP, _Role.PRODUCED}
        if leaf.size == size and not leaf.whole and is_embedding_or_head:
            yield usage, "split by vocabulary"


def _survey(module: ModuleOp, classes: FactorClasses) -> _Usages:
    """Returns the usage of each factor class that some parameter has."""
    usages = defaultdict[FactorClass, _Usage](_Usage)
    for op in _reductions_of_activations(module, classes):
        for role, factors in _roles(op, classes):
            for factor in sorted(factors):
                for leaf in classes.factors[op][factor].leaves():
                    usages[leaf].roles.add(role)
    parameters = (state for state in states_of(module).values() if state.role == "parameter")
    for state in parameters:
        for dim, dim_class in enumerate(classes.states.get(state.symbol, ())):
            for leaf in dict.fromkeys(dim_class.leaves()):
                usages[leaf].holders.append((state, dim))
    return {leaf: usage for leaf, usage in usages.items() if usage.holders}


def _reductions_of_activations(module: ModuleOp, classes: FactorClasses) -> Iterator[RuledOp]:
    """Yields the reducing ops of the forward phase that depend on the inputs."""
    activations: set[SSAValue] = {value for step in steps_of(module) for value in step.args}
    for op in classes.factors:
        if not activations.isdisjoint(op.operands):
            activations.update(op.results)
            if phase_of(op) == Phase.FORWARD and op.rule.reduction:
                yield op


def _roles(op: RuledOp, classes: FactorClasses) -> list[tuple[_Role, set[int]]]:
    """Returns the factors of a reducing op's rule that have each role."""
    rule = op.rule
    operands = list(zip(rule.operands, op.tensors, strict=True))
    weights = [dims for dims, value in operands if value in classes.weights]
    others = [(dims, value) for dims, value in operands if value not in classes.weights]
    if not weights:
        return [(_Role.REDUCED, rule.reduced(0))]
    if not any(is_float(tensor_of(value).dtype) for _, value in others):
        return [(_Role.LOOKED_UP, rule.reduced(0))]
    of_weights = factors_in(*weights)
    of_weights_alone = of_weights - factors_in(*(dims for dims, _ in others))
    return [
        (_Role.PRODUCED, of_weights_alone & factors_in(rule.results[0])),
        (_Role.CONTRACTED, of_weights & rule.reduced(0)),
    ]
