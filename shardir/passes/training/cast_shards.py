"""Weights are cast before ZeRO 3 gathers them."""

from collections.abc import Container
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.origin import Phase, origin_of, phase_of
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import layout_of, set_type, tensor_of, tensor_type
from shardir.dialects.module import steps_of
from shardir.passes.sharding.casts import narrows
from shardir.passes.sharding.views import is_view
from shardir.passes.sharding.zero import parameter_zero_axes


@dataclass(frozen=True)
class CastShards(ModulePass):
    """Runs each narrowing cast of a parameter, such as `torch.autocast` makes, on the shard that ZeRO 3 stores.

    Needs `master-weights`, and does nothing below `zero=3`. A cast of a view becomes a view of a cast. The later passes
    then gather the narrow shard wherever they would gather the parameter, and cast it again for each gather.
    """

    name = "cast-shards"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sharded = {name for name, axes in parameter_zero_axes(op).items() if axes}
        for function in steps_of(op) if sharded else ():
            _cast_shards(function.body.block, sharded)


def _cast_shards(block: Block, sharded: Container[str]) -> None:
    made: dict[object, Operation] = {}  # the pieces of a fused weight share one cast, and so one gather
    for op in list(block.ops):
        if not narrows(op) or phase_of(op) == Phase.UPDATE:
            continue
        views = _views_before(op)
        first, dtype = [*views, op][0], tensor_of(op.results[0]).dtype
        state = first.operands[0]
        if not isinstance(state.owner, LoadOp) or state.owner.symbol not in sharded:
            continue
        key = state, dtype, phase_of(op), origin_of(op).module
        if key not in made or not made[key].is_before_in_block(first):
            shard = tensor_type(tensor_of(state).shape, dtype, layout_of(state).without_stage())
            builder = Builder(first, like=op)
            builder.op("to", [state], [shard])
            made[key] = builder.emitted[-1]
        first.operands[0] = made[key].results[0]
        for view in views:
            _set_dtype(view.results[0], dtype)
        erase(op, [op.operands[0]])


def _views_before(op: Operation) -> list[Operation]:
    """The chain of views that only `op` reads, in order."""
    value = op.operands[0]
    if isinstance(view := value.owner, Operation) and is_view(view) and value.has_one_use():
        return [*_views_before(view), view]
    return []


def _set_dtype(value: SSAValue, dtype: str) -> None:
    shape, _, layout = tensor_of(value)
    set_type(value, tensor_type(shape, dtype, layout))
