"""The pass that casts weights before ZeRO 3 gathers them, so that fewer bytes travel."""

from collections.abc import Container
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.origin import Phase, origin_of, phase_of
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import layout_of, tensor_of, tensor_type
from shardir.dialects.module import steps_of
from shardir.passes.sharding.casts import narrows
from shardir.passes.sharding.views import is_view
from shardir.passes.sharding.zero import parameter_zero_axes
from shardir.passes.training.dtypes import set_dtype
from shardir.passes.training.scale_shards import scale_shards


@dataclass(frozen=True)
class CastShards(ModulePass):
    """Runs each narrowing cast of a parameter on the shard that ZeRO 3 stores.

    Such casts come from `torch.autocast`. Needs `master-weights`, and does nothing below `zero=3`.
    A cast of a view becomes a view of a cast. The later passes then gather the narrow shard
    wherever they would gather the parameter, and cast it again for each gather.

    A cast to fp8 comes after the weight's scaling. So all that leads to it runs on the shard too,
    and the largest value, which gives the scale, is reduced over the ranks.
    """

    name = "cast-shards"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sharded = {name for name, axes in parameter_zero_axes(op).items() if axes}
        if not sharded:
            return
        for function in steps_of(op):
            _cast_shards(function.body.block, sharded)
            scale_shards(function, sharded)


def _cast_shards(block: Block, sharded: Container[str]) -> None:
    """Rewrites each `cast(views(load))` of a `sharded` state as `views(cast(load))`."""
    shard_casts: dict[object, Operation] = {}
    for cast in list(block.ops):
        if not narrows(cast) or phase_of(cast) == Phase.UPDATE:
            continue
        views = _views_before(cast)
        reader = views[0] if views else cast
        loaded = reader.operands[0]
        if not isinstance(loaded.owner, LoadOp) or loaded.owner.symbol not in sharded:
            continue
        dtype = tensor_of(cast.results[0]).dtype
        # The pieces of a fused weight share one cast, and so one gather.
        key = loaded, dtype, phase_of(cast), origin_of(cast).module
        if key not in shard_casts or not shard_casts[key].is_before_in_block(reader):
            shard_casts[key] = _cast_shard(loaded, dtype, Builder(reader, like=cast))
        reader.operands[0] = shard_casts[key].results[0]
        for view in views:
            set_dtype(view.results[0], dtype)
        erase(cast, [cast.operands[0]])


def _cast_shard(loaded: SSAValue, dtype: str, builder: Builder) -> Operation:
    type_ = tensor_type(tensor_of(loaded).shape, dtype, layout_of(loaded).without_stage())
    builder.op("to", [loaded], [type_])
    return builder.emitted[-1]


def _views_before(op: Operation) -> list[Operation]:
    """Returns the chain of views that only `op` reads, in order."""
    value = op.operands[0]
    view = value.owner
    if isinstance(view, Operation) and is_view(view) and value.has_one_use():
        return [*_views_before(view), view]
    return []
