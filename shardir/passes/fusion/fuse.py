"""The pass that turns one rank's program into fewer and cheaper kernels."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import GreedyRewritePatternApplier, PatternRewriter, RewritePattern

from shardir.dialects.compile_stage import is_localized
from shardir.dialects.module import steps_of
from shardir.passes.fusion import algebra, loss, norms, products
from shardir.passes.fusion.matchers import ROOTS
from shardir.passes.fusion.updates import fuse_updates
from shardir.support.errors import ShardirError

ROUNDS: tuple[list[RewritePattern], ...] = (
    # Long patterns go first, since the general ones would take them apart.
    [
        norms.RmsNorm(),
        norms.RmsNormBackward(),
        loss.CrossEntropyBackward(),
        loss.SplitCrossEntropyBackward(),
    ],
    # Until this round, the weight's gradient reads the norm's output from before the weight.
    [norms.WeightIntoBackward()],
    [
        norms.WeightIntoForward(),
        algebra.SmallPower(),
        algebra.ScaleBeforeExpand(),
        algebra.PaddedSlicesToCat(),
        products.Addmm(),
        products.Addcmul(),
    ],
)
"""The patterns of each walk over a function."""


@dataclass(frozen=True)
class Fuse(ModulePass):
    """Rewrites groups of ops into fewer and cheaper kernels, and keeps the values up to rounding.

    Needs one rank's program, from `localize`: `addmm` suits a kernel, but before that it would add
    its bias on every rank. The back end runs this pass itself. It fuses RMS norms that are written
    out by hand, with their gradients; the gradient of a cross-entropy; products with the sums that
    follow them; and neighbouring optimizer updates. It also removes what autograd's formulas leave
    behind. No product or update moves past a collective or its wait.
    """

    name = "fuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not is_localized(op):
            raise ShardirError("fuse needs the program of one rank; run localize first")
        for function in steps_of(op):
            for patterns in ROUNDS:
                _rewrite(function.body.block, patterns)
            fuse_updates(function.body.block)


def _rewrite(block: Block, patterns: list[RewritePattern]) -> None:
    """Applies the patterns in one walk.

    xDSL's `PatternRewriteWalker` would also visit the many ops at which no pattern starts.
    """
    applier = GreedyRewritePatternApplier(patterns, dce_enabled=False)
    for op in [op for op in block.ops if op.name in ROOTS]:
        if op.parent is block:
            applier.match_and_rewrite(op, PatternRewriter(op))
