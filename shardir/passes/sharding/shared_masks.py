"""Splitting attention ops alike if they share a `site`, as a forward and its backward do.

Each of them generates the same dropout mask again. Each shard has its own random numbers, so the
masks agree only if the ops are split alike.
"""

from collections.abc import Iterator
from typing import TypeGuard

from xdsl.ir import Block, Operation

from shardir.dialects.annotations import SITE
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.dims import Dim, axes_of
from shardir.dialects.dist.layout import Layout, Slice
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import layout_of
from shardir.dialects.rules.assignment import Assignment, complete, splits_in
from shardir.passes.sharding.retyping import compute_in


def shares_a_mask(op: Operation) -> TypeGuard[AtenOp]:
    return isinstance(op, AtenOp) and "dropout_p" in op.attributes and SITE.is_on(op)


def split_shared_masks_alike(block: Block) -> None:
    """Makes each later op of a site run as the first does, and reshards its results back."""
    for first, repeat in list(_differently_split(block)):
        rule = repeat.rule
        own = layout_of(repeat.results[0])
        # The last dim holds features, which the mask does not have.
        wanted = Layout.of(own.mesh, [*layout_of(first.results[0]).dims[:-1], own.dims[-1]])
        splits = splits_in(rule, rule.results[0], wanted)
        assignment = Assignment(rule, own.mesh, complete(rule, splits), at=own.at)
        for result, layout in zip(repeat.results, assignment.results, strict=True):
            compute_in(result, layout)


def verify_shared_masks(module: Operation) -> None:
    for first, repeat in _differently_split(module):
        raise error_at(
            repeat,
            f"{repeat.name} repeats the mask of site {first.arg('site')} on other shards: "
            f"{layout_of(repeat.results[0])}, not {layout_of(first.results[0])}",
        )


def _differently_split(scope: Block | Operation) -> Iterator[tuple[AtenOp, AtenOp]]:
    """Yields the first op of a site with each later one that is split in another way."""
    firsts: dict[object, AtenOp] = {}
    for op in scope.walk():
        if shares_a_mask(op):
            first = firsts.setdefault(SITE.get(op), op)
            if _split_of(op) != _split_of(first):
                yield first, op


def _split_of(op: AtenOp) -> tuple[dict[int, Dim], Slice]:
    """Returns the split dims and the ranks of the first result, whose rows are the mask's."""
    layout = layout_of(op.results[0])
    return {index: dim for index, dim in enumerate(layout.dims) if axes_of(dim)}, layout.at
