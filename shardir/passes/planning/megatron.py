"""Megatron's plan, found from the rules alone.

A block is a factor that some weights produce and others contract: an MLP's width, or attention's heads. Splitting
it in all of them is "by column, then by row", and costs one reduction each way.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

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

AXIS = axis_name(AxisRole.TENSOR)


@dataclass
class _Factor:
    """What the forward phase does with one factor class."""

    holders: list[tuple[StateOp, int]] = field(default_factory=list)
    """The parameters that have it, each with the dim."""
    produced: bool = False
    contracted: bool = False
    looked_up: bool = False
    reduced: bool = False
    """By an op with no weight, such as a norm or a softmax."""


def plan_megatron(module: ModuleOp) -> None:
    """Hints each parameter of a block or of the vocabulary, unless the user has placed one of them."""
    if mesh_of(module).size_of(AXIS) == 1:
        return
    classes = FactorClasses(steps_of(module))
    ranks = Adapters(module, classes).ranks
    # An adapter's rank looks like a block, but splitting it would keep the weight beside it replicated.
    factors = {leaf: factor for leaf, factor in _survey(module, classes).items() if leaf not in ranks}
    for factor, why in _splittable(factors):
        states = [state for state, _ in factor.holders]
        if len(set(states)) == len(states) and not any(s.tensor.layout or s.hint for s in states):
            for state, dim in factor.holders:
                state.hint, state.why = Hint(dim, AXIS), f"megatron: {why}"


def _splittable(factors: dict[FactorClass, _Factor]) -> Iterator[tuple[_Factor, str]]:
    """The residual stream's width looks like a block too, but every weight has it, so it comes last and loses."""
    by_reach = sorted(factors.items(), key=lambda item: sum(len(s.tensor.shape) > 1 for s, _ in item[1].holders))
    blocks = {
        leaf: factor
        for leaf, factor in by_reach
        if factor.produced and factor.contracted and (leaf.batched or not (leaf.whole or factor.reduced))
    }
    # The factors of one dim go together: the KV group, which the most weights have, stands for attention's.
    widest = {holder: leaf for leaf, factor in blocks.items() for holder in factor.holders}
    for leaf, factor in blocks.items():
        if all(widest[holder] is leaf for holder in factor.holders):
            yield factor, "split by head" if leaf.batched else "split by column, then by row"
    vocabulary = max((leaf.size for leaf, factor in by_reach if factor.looked_up), default=0)
    for leaf, factor in by_reach:
        if leaf.size == vocabulary and not leaf.whole and (factor.looked_up or factor.produced):
            yield factor, "split by vocabulary"


def _survey(module: ModuleOp, classes: FactorClasses) -> dict[FactorClass, _Factor]:
    factors: defaultdict[FactorClass, _Factor] = defaultdict(_Factor)
    from_inputs: set[SSAValue] = {arg for function in steps_of(module) for arg in function.args}
    for op, own in classes.factors.items():
        if not from_inputs.isdisjoint(op.operands):
            from_inputs.update(op.results)
            if phase_of(op) == Phase.FORWARD and op.rule.reduction:
                for role, ids in _roles(op, classes):
                    for leaf in (leaf for factor in sorted(ids) for leaf in own[factor].leaves()):
                        setattr(factors[leaf], role, True)
    for name, state in states_of(module).items():
        for dim, own in enumerate(classes.states.get(name, ()) if state.role == "parameter" else ()):
            for leaf in dict.fromkeys(own.leaves()):
                factors[leaf].holders.append((state, dim))
    return {leaf: factor for leaf, factor in factors.items() if factor.holders}


def _roles(op: RuledOp, classes: FactorClasses) -> list[tuple[str, set[int]]]:
    """What a reducing op does with its factors."""
    rule, tensors = op.rule, op.tensors
    weights = [dims for dims, value in zip(rule.operands, tensors, strict=True) if value in classes.weights]
    others = [(dims, value) for dims, value in zip(rule.operands, tensors, strict=True) if value not in classes.weights]
    if not weights:
        return [("reduced", rule.reduced(0))]
    if not any(is_float(tensor_of(value).dtype) for _, value in others):
        return [("looked_up", rule.reduced(0))]
    own = factors_in(*weights) - factors_in(*(dims for dims, _ in others))
    return [("produced", own & factors_in(rule.results[0])), ("contracted", factors_in(*weights) & rule.reduced(0))]
