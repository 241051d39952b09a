"""Keeping the split of attention ops that share a `site`, such as a forward and its backward, alike.

Each of them generates the same dropout mask again. Each shard has its own random numbers, so the masks agree only if
the ops are split alike.
"""

from collections.abc import Iterator
from typing import TypeGuard

from xdsl.ir import Block, Operation

from shardir.dialects.annotations import SITE
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.dims import Dim, axes_of
from shardir.dialects.dist.layout import Slice
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import layout_of, set_type, with_layout
from shardir.dialects.rules.assignment import Assignment, complete, splits_in


def shares_a_mask(op: Operation) -> TypeGuard[AtenOp]:
    return isinstance(op, AtenOp) and "dropout_p" in op.attributes and SITE.is_on(op)


def split_shared_masks_alike(block: Block) -> None:
    """Gives each later op of a site the split of the first, and reshards its results to the layouts that they had."""
    for first, repeat in list(_differently_split(block)):
        rule, layout = repeat.rule, layout_of(repeat.results[0])
        dims = [*layout_of(first.results[0]).dims[:-1], layout.dims[-1]]
        splits = splits_in(rule, rule.results[0], layout.of(layout.mesh, dims))
        assignment = Assignment(rule, layout.mesh, complete(rule, splits), at=layout.at)
        for result, needed in zip(repeat.results, assignment.results, strict=True):
            uses, expected = list(result.uses), layout_of(result)
            set_type(result, with_layout(result, needed))
            restored = Builder.after(result).reshard(result, expected)
            for use in uses:
                use.operation.operands[use.index] = restored


def verify_shared_masks(module: Operation) -> None:
    for first, repeat in _differently_split(module):
        layouts = f"{layout_of(repeat.results[0])}, not {layout_of(first.results[0])}"
        raise error_at(repeat, f"{repeat.name} repeats the mask of site {first.arg('site')} on other shards: {layouts}")


def _differently_split(scope: Block | Operation) -> Iterator[tuple[AtenOp, AtenOp]]:
    """Each attention op that is not split as the first of its site is, with that first one."""
    firsts: dict[object, AtenOp] = {}
    for op in scope.walk():
        if shares_a_mask(op):
            first = firsts.setdefault(SITE.get(op), op)
            if _split_of(op) != _split_of(first):
                yield first, op


def _split_of(op: AtenOp) -> tuple[dict[int, Dim], Slice]:
    """The split dims of the first result, which has a row for each row of the mask, and the ranks that hold it."""
    layout = layout_of(op.results[0])
    return {index: dim for index, dim in enumerate(layout.dims) if axes_of(dim)}, layout.at
