"""The order of the passes, and the parts of it that smaller jobs run. A new pass goes here."""

from collections.abc import Mapping

from shardir.dialects.dist.layout import Layout
from shardir.passes.attention.context_parallel import ContextParallel
from shardir.passes.attention.expand_attention import ExpandAttention
from shardir.passes.attention.fold_masks import FoldMasks
from shardir.passes.blocks.fold_stacks import FoldStacks
from shardir.passes.blocks.outline_blocks import OutlineBlocks
from shardir.passes.budget.fit_memory import FitMemory
from shardir.passes.canonicalize import Canonicalize
from shardir.passes.experts.capture_experts import CaptureExperts
from shardir.passes.experts.dispatch_tokens import DispatchTokens
from shardir.passes.inlining.inline import Inline
from shardir.passes.offloading.offload_activations import OffloadActivations
from shardir.passes.offloading.offload_state import OffloadState
from shardir.passes.offloading.overlap_copies import OverlapCopies
from shardir.passes.overlapping.overlap import Overlap
from shardir.passes.pinning.pin_plan import PinPlan
from shardir.passes.pinning.pin_state import PinState
from shardir.passes.pinning.pins import format_pins
from shardir.passes.pipeline import Pipeline, Point
from shardir.passes.pipelining.pipeline import PipelineMicrobatches
from shardir.passes.pipelining.stages import Stages
from shardir.passes.planning.plan import Plan
from shardir.passes.resharding.lower_reshard import LowerReshard
from shardir.passes.resharding.startup_reshard import StartupReshard
from shardir.passes.sharding.insert_reshards import InsertReshards
from shardir.passes.sharding.propagate import Propagate
from shardir.passes.sharding.split_axes import SplitAxes
from shardir.passes.skipping.skip_rows import SkipRows
from shardir.passes.tiling.tile import Tile
from shardir.passes.training.cast_shards import CastShards
from shardir.passes.training.group_zero import GroupZero
from shardir.passes.training.keep_unreduced import KeepUnreduced
from shardir.passes.training.master_weights import MasterWeights
from shardir.passes.training.recompute import Recompute
from shardir.passes.unfolding.declare_twins import DeclareTwins
from shardir.passes.unfolding.unfold_stacks import UnfoldStacks
from shardir.passes.verify_sharding import VerifySharding, check_layouts, check_lowered

PIPELINE = Pipeline(
    (
        Inline(keep_blocks=True),  # first, since the other passes know no calls and no branches
        OutlineBlocks(),
        Point("imported"),  # one device's program, with only the layouts that the user gave
        FoldStacks(),  # from here on the step is one function, with each kind of layer about thrice
        Canonicalize(),
        CaptureExperts(),
        FoldMasks(),
        Plan(),  # costs each candidate by running the passes below on a copy
        SplitAxes(),  # once the plan's layouts are written, and before any follow from them
        GroupZero(),  # while only inputs have layouts, since it moves the cuts of an uneven split
        ContextParallel(),  # before propagate, which would gather the keys
        Propagate(),
        DispatchTokens(),  # before master-weights, so that ZeRO sees experts' gradients split
        MasterWeights(),  # after propagate, so that ZeRO's split cannot leak into activations
        CastShards(),  # once master-weights has split the parameters
        Stages(),  # after master-weights, so that master weights go to their parameter's stage
        Recompute(),  # before insert-reshards, so that the repeated ops gather their weights again
        InsertReshards(),
        Point("sharded", check=check_layouts),  # all has a layout, and dist.reshard changes it
        ExpandAttention(),  # before pipeline, while the backward can reuse the forward's reshards
        Tile(),  # after insert-reshards, so that a split vocabulary's reductions join the loop
        OffloadActivations(),  # after recompute and tile, which leave less to keep
        FitMemory(),  # checks each choice by running the passes below on a copy
        PipelineMicrobatches(),  # needs the reshards between stages, to cut there
        KeepUnreduced(),  # after pipeline, which has summed over the microbatches
        StartupReshard(),  # once no pass changes a state's layout any more
        LowerReshard(),
        Point("lowered", check=check_lowered),  # collectives are ops, not yet merged or moved
        UnfoldStacks(),  # before overlap, whose buckets may span small layers
        Overlap(),
        OffloadState(),  # after overlap, so that a weight is fetched ahead of its prefetched gather
        OverlapCopies(),
        VerifySharding(),
        DeclareTwins(),  # last, since it is all that takes longer with more layers
    )
)
"""Takes an exported program to one program for all ranks."""

WITH_SKIPPING = Pipeline(PIPELINE.inserted(SkipRows(), before="group-zero").entries)
"""Gives the packed form instead. A session makes that only when a batch has rows to skip."""

FOR_PARTS = PIPELINE.without("split-axes")
"""For one of several programs in a call. The others' state would stay on the old mesh."""

FOR_ONE_OP = PIPELINE.only("canonicalize", "propagate", "insert-reshards", "lower-reshard")
"""For an op on live tensors, whose operands have their layouts already."""

FOR_RESHARDS = PIPELINE.only("lower-reshard", "overlap")
"""For a program that is nothing but reshards."""

FOR_STARTUP = PIPELINE.only(
    "propagate", "insert-reshards", "startup-reshard", "lower-reshard", "offload-state"
)
"""For a program that only makes state, whose layouts are given."""


def with_pins(pipeline: Pipeline, pinned: Mapping[str, Layout]) -> Pipeline:
    """Returns the pipeline for a program that must use existing state in the layouts `pinned`."""
    if not pinned:
        return pipeline
    pins = format_pins(pinned)
    if pipeline.has("fold-stacks"):
        pipeline = pipeline.inserted(PinPlan(pins), before="fold-stacks")
    return pipeline.inserted(PinState(pins), before="stages")
