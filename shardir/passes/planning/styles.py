"""What a style means for a weight, read from the rule of the op that uses it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import Phase, origin_of, phase_of
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.module import body_ops
from shardir.dialects.rules.rule import factors_in

Side = Literal["output", "input", "expert"]

_COLUMNS = "colwise colwise_rep colwise_gather_output local_colwise packed_colwise unit_colwise embedding_colwise"
_ROWS = "rowwise rowwise_rep rowwise_split_input local_rowwise packed_rowwise unit_rowwise embedding_rowwise"
_WHOLE = "replicate replicated_with_grad_allreduce sequence_parallel keep_full_weight mla_kv_a_proj"
STYLES: dict[str, Side | None] = {
    **dict.fromkeys(_COLUMNS.split(), "output"),
    **dict.fromkeys(_ROWS.split(), "input"),
    **dict.fromkeys(("experts", "grouped_gemm"), "expert"),
    **dict.fromkeys(_WHOLE.split()),
}
"""The features that each style splits. Hugging Face's variants differ only in the activations, which we infer."""

ROUTING_STYLES = frozenset({"ep_dispatch_experts", "ep_router", "moe_tp_experts", "moe_identity_expert"})
"""With these, Hugging Face's plans say how tokens reach a module's experts. That follows from the weights' layouts."""


class Features:
    """Finds the dim of a weight that holds a module's output features, and the one that it contracts or looks up."""

    def __init__(self, module: ModuleOp) -> None:
        self.loads = defaultdict[str, list[SSAValue]](list)
        for op in body_ops(module):
            if isinstance(op, LoadOp):
                self.loads[op.symbol].append(op.results[0])

    def dim(self, state: StateOp, owner: str, side: Side) -> int | None:
        """`owner` is the module that the style is for: tied weights have several."""
        rank = len(state.tensor.shape)
        if rank < 2:
            return 0 if rank and side == "output" else None
        dims = {dim: dim for dim in range(rank)}
        uses = [use for value in self.loads[state.symbol] for use in _uses(value, dims, side)]
        unused = rank - 2 if side == "output" else rank - 1  # as nn.Linear has them
        return min(uses, key=lambda use: (use[0] != owner, use[1]))[1] if uses else unused


def _uses(value: SSAValue, dims: Mapping[int, int], side: Side) -> Iterator[tuple[str, int]]:
    """The module and the weight's dim, for each forward product. `dims` maps the dims of `value` to the weight's."""
    for use in value.uses:
        if not isinstance(op := use.operation, AtenOp) or phase_of(op) != Phase.FORWARD:
            continue
        rule = op.rule
        own = {factor: dims[i] for i, dim in enumerate(rule.operands[use.index]) if i in dims for factor in dim}
        if op.definition.view or op.name == "aten.to":
            moved = {i: own[factor] for i, dim in enumerate(rule.results[0]) for factor in dim if factor in own}
            yield from _uses(op.results[0], moved, side)
        elif rule.reduction and len(rule.operands) > 1:
            others = factors_in(*rule.operands[: use.index], *rule.operands[use.index + 1 : 2])
            wanted = factors_in(rule.results[0]) - others if side == "output" else rule.reduced(0)
            yield from ((origin_of(op).module, own[factor]) for factor in own if factor in wanted - rule.whole)
