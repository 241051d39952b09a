"""What a style such as "colwise" means for a weight.

A style names a side of a layer. Which dim of the weight that is depends on the layer: `nn.Linear`
and GPT-2's `Conv1D` store theirs transposed. So it is read from the rule of the op that uses it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import Phase, origin_of, phase_of
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.module import body_ops
from shardir.dialects.rules.rule import Rule, factors_in

Side = Literal["output", "input", "expert"]

_BY_COLUMN = (
    "colwise",
    "colwise_rep",
    "colwise_gather_output",
    "local_colwise",
    "packed_colwise",
    "unit_colwise",
    "embedding_colwise",
)
_BY_ROW = (
    "rowwise",
    "rowwise_rep",
    "rowwise_split_input",
    "local_rowwise",
    "packed_rowwise",
    "unit_rowwise",
    "embedding_rowwise",
)
_BY_EXPERT = ("experts", "grouped_gemm")
_WHOLE = (
    "replicate",
    "replicated_with_grad_allreduce",
    "sequence_parallel",
    "keep_full_weight",
    "mla_kv_a_proj",
)
STYLES: dict[str, Side | None] = {
    **dict.fromkeys(_BY_COLUMN, "output"),
    **dict.fromkeys(_BY_ROW, "input"),
    **dict.fromkeys(_BY_EXPERT, "expert"),
    **dict.fromkeys(_WHOLE),
}
"""The side that each style splits.

Hugging Face's variants differ only in the layouts of the activations, which `propagate` infers.
"""

ROUTING_STYLES = frozenset(
    {"ep_dispatch_experts", "ep_router", "moe_tp_experts", "moe_identity_expert"}
)
"""With these, Hugging Face's plans say how tokens reach experts. Here the layouts imply that."""


class _Product(NamedTuple):
    """A forward product with a weight: the module that runs it, and the weight's dim on a side."""

    module: str
    dim: int


class FeatureDims:
    """Finds the dim of a weight that holds its output features, and the one for its inputs."""

    def __init__(self, module: ModuleOp) -> None:
        self._loads = defaultdict[str, list[SSAValue]](list)
        for op in body_ops(module):
            if isinstance(op, LoadOp):
                self._loads[op.symbol].append(op.results[0])

    def dim(self, state: StateOp, owner: str, side: Side) -> int | None:
        """Returns the dim on one side of a weight, or None if it has none, as a bias has no input.

        `owner` is the module that the style is for, since tied weights have several.
        """
        rank = len(state.tensor.shape)
        if rank < 2:
            return 0 if rank == 1 and side == "output" else None
        dims = {dim: dim for dim in range(rank)}
        loads = self._loads[state.symbol]
        products = [product for value in loads for product in _products(value, dims, side)]
        if not products:
            return rank - 2 if side == "output" else rank - 1  # as nn.Linear has them
        of_owner = [product for product in products if product.module == owner]
        return min(product.dim for product in of_owner or products)


def _products(value: SSAValue, dims: Mapping[int, int], side: Side) -> Iterator[_Product]:
    """Yields the products that read a weight, directly or through views and casts.

    `value` is the weight or such a view, and `dims` maps its dims to the weight's.
    """
    for use in value.uses:
        op = use.operation
        if not isinstance(op, AtenOp) or phase_of(op) != Phase.FORWARD:
            continue
        rule = op.rule
        weight_dim = {
            factor: dims[index]
            for index, factors in enumerate(rule.operands[use.index])
            if index in dims
            for factor in factors
        }
        if op.definition.view or op.name == "aten.to":
            result_dims = {
                index: weight_dim[factor]
                for index, factors in enumerate(rule.results[0])
                for factor in factors
                if factor in weight_dim
            }
            yield from _products(op.results[0], result_dims, side)
        elif rule.reduction and len(rule.operands) > 1:
            for factor in _factors_on(side, rule, use.index).intersection(weight_dim):
                yield _Product(origin_of(op).module, weight_dim[factor])


def _factors_on(side: Side, rule: Rule, weight: int) -> set[int]:
    """Returns the splittable factors on one side of a product.

    `weight` is its weight's position.
    """
    if side != "output":
        return rule.reduced(0) - rule.whole
    other_operands = (*rule.operands[:weight], *rule.operands[weight + 1 : 2])  # a third is a bias
    return factors_in(rule.results[0]) - factors_in(*other_operands) - rule.whole
