"""The passes that turn a planned program into a distributed one. The planner also runs them, to cost each plan."""

from xdsl.passes import ModulePass

from shardir.passes.attention.context_parallel import ContextParallel
from shardir.passes.attention.expand_attention import ExpandAttention
from shardir.passes.budget.fit_memory import FitMemory
from shardir.passes.experts.dispatch_tokens import DispatchTokens
from shardir.passes.lowering import LOWERING
from shardir.passes.pipelining.stages import Stages
from shardir.passes.sharding.insert_reshards import InsertReshards
from shardir.passes.sharding.propagate import Propagate
from shardir.passes.tiling.tile import Tile
from shardir.passes.training.cast_shards import CastShards
from shardir.passes.training.group_zero import GroupZero
from shardir.passes.training.master_weights import MasterWeights
from shardir.passes.training.recompute import Recompute

PLACING: tuple[type[ModulePass], ...] = (
    GroupZero,  # while only the inputs have layouts, since it moves the cuts of an uneven split
    ContextParallel,  # before propagate, which would gather the keys
    Propagate,
    DispatchTokens,  # before master-weights, so that the gradients of experts are split when ZeRO sees them
    MasterWeights,  # after propagate, so that ZeRO's split cannot leak into activations
    CastShards,  # once master-weights has split the parameters
    Stages,  # after master-weights, so that master weights go to their parameter's stage
    Recompute,  # before insert-reshards, so that the repeated ops gather their weights again
    InsertReshards,
    ExpandAttention,  # before pipeline, while the backward can still reuse the forward's reshards
    Tile,  # after insert-reshards, so that a split vocabulary's small reductions join the loop
)
"""Those up to the choices that `fit-memory` makes."""

PARTITIONING = (*PLACING, FitMemory, *LOWERING)
