"""The `tile` pass, and the parts of it that `fit-memory` also runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from shardir.dialects.compile_stage import record_of
from shardir.dialects.default_tiles import default_tiles_of
from shardir.dialects.dist.origin import enclosing_modules
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.schedule import is_pipelined
from shardir.dialects.dist.tiles import MAX_TILES, TilesOp
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import body_ops, steps_of
from shardir.dialects.settings import update_options
from shardir.dialects.sizes import ceildiv
from shardir.passes.dead_code import erase_dead_ops, erase_superseded
from shardir.passes.pipelining.membership import in_each_microbatch
from shardir.passes.remarks import remark
from shardir.passes.sharding.checks import require_reshards
from shardir.passes.sharding.classes import weight_values
from shardir.passes.sharding.views import is_view
from shardir.passes.tiling.lengths import tiling_of
from shardir.passes.tiling.loops import loops_of
from shardir.passes.tiling.outline import outline, restore_order
from shardir.passes.tiling.regions import WideRegion, find_regions
from shardir.passes.tiling.trimming import trim_sliced_rows
from shardir.passes.training.unpacking import unpack_again


@dataclass(frozen=True)
class Tile(ModulePass):
    """Runs regions whose rows are independent in tiles, so that their wide intermediates never
    exist whole.

    Needs `insert-reshards`. A region begins at a product that widens its input, as a head or an MLP
    does, and has all ops that make or read its wide values. Their rules say which rows are
    independent. Each loop becomes a `dist.tiles` and a function for one tile. The forward and the
    backward pass share a loop if a tile's gradient needs no other tile. Otherwise the backward's
    loop computes the wide values again, and gathers its weights again. A region stays whole if a
    wide value is returned or read by an op that mixes the rows. A slice of the rows, as in
    `logits[:, :-1]`, first moves to before the product.

    `tiles` is a count for every region, or entries such as `lm_head:8` for those with a product in
    such a module. A region that no entry matches takes its count from `shardir.default_tiles`,
    divided by the number of ranks that split it, unless `memory_limit` chooses the tiles. A trace
    writes that attribute for TRL's heads.
    """

    name = "tile"

    tiles: tuple[str, ...] | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        options = update_options(op, tiles=self.tiles)
        counts = options.tiles or {}
        defaults = {} if options.chooses_tiles else default_tiles_of(op)
        if max([1, *counts.values(), *defaults.values()]) == 1 or not can_tile(op):
            return
        require_reshards(op)
        for step in steps_of(op)[:1]:
            trim_sliced_rows(step)
            regions = regions_of(step)
            for glob in counts:
                if not any(_matches(region, glob) for region in regions):
                    remark(step, _no_region(glob))
            chosen = {region: count_for(region, counts, defaults) for region in regions}
            if options.memory_limit:
                chosen = {region: min(chosen[region], region.most_tiles) for region in regions}
            tile_regions(step, chosen)


def can_tile(module: ModuleOp) -> bool:
    """Returns whether tiling is still possible: neither this pass nor a later one has run."""
    is_late = is_pipelined(module) or record_of(module).placed
    return not is_late and not any(isinstance(op, TilesOp) for op in body_ops(module))


def regions_of(step: FuncOp) -> list[WideRegion]:
    """Returns the regions of a step that could run in tiles, the widest first."""
    return find_regions(in_each_microbatch(step), weight_values(step))


def count_for(region: WideRegion, counts: Mapping[str, int], defaults: Mapping[str, int]) -> int:
    """Returns a region's number of tiles: that of the first entry of `counts` that matches.

    Without one, `defaults` decides. Those are for one device, so the ranks divide them.
    """
    whole = max(defaults.get(module, 1) for module in region.modules)
    ranks = math.prod(axis.size for axis in layout_of(region.first).split_axes)
    default = min(ceildiv(whole, ranks), region.most_tiles, MAX_TILES)
    return next((count for glob, count in counts.items() if _matches(region, glob)), default)


def tile_regions(step: FuncOp, counts: Mapping[WideRegion, int]) -> None:
    """Rewrites each region into loops of at most its count of tiles."""
    block = step.body.block
    module = step.parent_op()
    assert isinstance(module, ModuleOp)
    tilings = {region: tiling_of(region.rows, count) for region, count in counts.items()}
    tilings = {region: tiling for region, tiling in tilings.items() if tiling.tiles > 1}
    free = set(in_each_microbatch(step)) if tilings else set()
    free.difference_update(*(region.cuts for region in tilings))
    for region, tiling in tilings.items():
        ops = list(block.ops)
        loops = loops_of(region, ops, free)
        name = region.name
        for loop in loops:
            if loop.outputs:
                outline(loop, tiling, module, name)
        moved = set(region.cuts).union(*(loop.ops for loop in loops))
        erase_superseded([op for op in ops if op in moved])
        restore_order(block)
    if tilings:
        unpack_again(block)  # the backward's loops repeat forward ops, and so read their weights
    erase_dead_ops(block, only=lambda op: isinstance(op, ReshardOp) or is_view(op))


def _no_region(glob: str) -> str:
    subject = "the step" if glob == "*" else f"tiles entry {glob!r}"
    return (
        f"{subject} has no product whose wide result can be computed in tiles. A result stays "
        "whole if it is returned, as the logits of a distributed model are, or if its rows are the "
        "tokens of experts"
    )


def _matches(region: WideRegion, glob: str) -> bool:
    """Returns whether `glob` names a module around one of the region's products."""
    # A product in the model's own forward has the module "", which "*" must match too.
    names = (name for module in region.modules for name in enclosing_modules(module) or [""])
    return any(fnmatchcase(name, glob) for name in names)
