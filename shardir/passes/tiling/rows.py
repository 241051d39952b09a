"""Follows rows through one op: given where one of its tensors has them, finds them in the others.

A tile is a shard in time. So tiles may split whatever an op's sharding rule lets ranks split, and
no op needs a second rule for tiling.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product, starmap
from typing import NamedTuple

from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue

from shardir.dialects.aten.local import Shard
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.collectives import are_apart
from shardir.dialects.dist.dims import Dim, Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis, Mesh
from shardir.dialects.dist.microbatches import has_microbatch_axis
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.routing import is_ragged
from shardir.dialects.dist.tiles import Rows
from shardir.dialects.dist.types import layout_of, tensor_of, tensor_type
from shardir.dialects.rules.assignment import Assignment, complete
from shardir.dialects.rules.op import assignment_for
from shardir.dialects.rules.rule import Factors, Rule
from shardir.dialects.sizes import GuardedSizes, Size, divides, gcd, symbols_in
from shardir.passes.tiling.lengths import most_tiles
from shardir.support.errors import ShardirError

Cut = tuple[Rows | None, ...]
"""One way to tile an op: where each operand and then each result has the rows.

Every tile reads the whole of an operand with None. A result with None is a sum over the tiles.
"""

_HALVES = Axis("tile", 2)
"""A made-up mesh axis, for trying out what an op does on a part of its rows."""


def tensors_of(op: Operation) -> tuple[SSAValue, ...]:
    """Returns the operands and then the results of an op, in the order that a `Cut` has them."""
    return (*op.operands, *op.results)


def position_of_result(result: OpResult) -> int:
    """Returns the index of a result in `tensors_of` its op, and so in a `Cut`."""
    return len(result.op.operands) + result.index


def results_with_rows(op: Operation, cut: Cut) -> list[tuple[OpResult, Rows | None]]:
    """Pairs each result of an op with its entry in `cut`."""
    return list(zip(op.results, cut[len(op.operands) :], strict=True))


def rows_by_tensor(op: Operation, cut: Cut) -> dict[SSAValue, Rows]:
    """Returns the operands and results that have the rows, each with where it has them."""
    return {value: rows for value, rows in zip(tensors_of(op), cut, strict=True) if rows}


def neighbours(value: SSAValue) -> Iterator[tuple[Operation, int]]:
    """Yields the op that makes a value and those that read it, each with the value's position."""
    if isinstance(value, OpResult):
        yield value.op, position_of_result(value)
    yield from ((use.operation, use.index) for use in value.uses)


def stretches_of(dim: Dim, index: int, outer: Size = 1) -> Iterator[Rows]:
    """Yields the stretches of a dim that tiles can cut, one for each factor.

    That is each rank's part of a factor that splits evenly, or else the whole factor. `index` is
    the dim's place in its tensor, and `outer` the size of what stands before `dim` there.
    """
    for size, axes in dim:
        ranks = math.prod(axis.size for axis in axes)
        if not divides(ranks, size):
            uneven = Rows(index, outer, size, axes)
            if most_tiles(uneven) > 1:  # rows that cannot be cut must not claim a region
                yield uneven
        elif size != ranks:
            yield Rows(index, outer * ranks, size // ranks)
        outer *= size


def common(a: Rows, b: Rows) -> Rows | None:
    """Returns the rows that lie within both of two stretches of one dim, if there are any."""
    if a.axes or b.axes:  # ranks would split a part of such rows at other places
        return a if a == b else None
    # A stretch covers the factors from `outer` up to `outer * size`, ordered by divisibility.
    start = a.outer * b.outer // gcd(a.outer, b.outer)
    stop = gcd(a.outer * a.size, b.outer * b.size)
    return Rows(a.dim, start, stop // start) if start != stop and divides(start, stop) else None


def cuts_of(op: Operation, position: int, rows: Rows) -> list[Cut]:
    """Returns the ways to tile `op` along `rows` of its tensor at `position`, or a part of them."""
    if isinstance(op, ReshardOp):
        return _cuts_of_reshard(op, rows)
    if not isinstance(op, AtenOp) or op.is_random or any(map(is_ragged, tensors_of(op))):
        return []
    assignment = assignment_for(op)
    if any(has_microbatch_axis(assignment.splits[factor]) for factor in op.rule.located):
        return []  # it differs from one microbatch to the next
    by_rule = _cuts_by_rule(assignment, position, rows)
    return [cut for factor, cut in by_rule if ignores_length(op, factor)]


def whole_cut_of(op: Operation, position: int, rows: Rows) -> Cut | None:
    """Returns how to tile `op` along all of `rows`, if there is exactly one way."""
    cuts = cuts_of(op, position, rows)
    return cuts[0] if len(cuts) == 1 and cuts[0][position] == rows else None


def _cuts_of_reshard(op: ReshardOp, rows: Rows) -> list[Cut]:
    """Returns a cut for each part of `rows` that tiles can cut both before and after a reshard."""
    source, target = map(layout_of, tensors_of(op))
    if are_apart(source, target):
        return []
    parts = [rows]
    for layout in (source, target):
        stretches = stretches_of(layout.dims[rows.dim], rows.dim)
        parts = list(filter(None, starmap(common, product(parts, stretches))))
    return [(part, part) for part in parts]


@cache
def _cuts_by_rule(assignment: Assignment, position: int, rows: Rows) -> list[tuple[int, Cut]]:
    """Returns the cuts that an op's rule allows, each with the factor of the rule that it cuts."""
    rule = assignment.rule
    factors = (*rule.operands, *rule.results)[position]
    cuts: list[tuple[int, Cut]] = []
    for factor in factors[rows.dim]:
        if not is_independent(rule, factor):
            continue
        place = place_of(rule, factors, factor)
        assert place is not None
        for stretch in stretches_of(assignment.splits[factor], rows.dim, place.outer):
            if part := common(rows, stretch):
                cuts.append((factor, _cut_along(rule, factor, part, part.outer // place.outer)))
    return cuts


def _cut_along(rule: Rule, factor: int, part: Rows, within: Size) -> Cut:
    """Finds a part of a factor in every tensor. `within` is the factor's size before the part."""
    places = (place_of(rule, factors, factor) for factors in (*rule.operands, *rule.results))
    return tuple(
        part._replace(dim=place.dim, outer=place.outer * within) if place else None
        for place in places
    )


def is_independent(rule: Rule, factor: int) -> bool:
    """Returns whether each index of a factor gives its own part of the results, or of a sum."""
    if factor in rule.whole or factor in rule.located:
        return False
    in_operands = [sum(dim.count(factor) for dim in factors) for factors in rule.operands]
    in_results = [sum(dim.count(factor) for dim in factors) for factors in rule.results]
    is_summed = rule.reduction == "sum" and any(in_operands)
    return max(in_operands + in_results) == 1 and (all(in_results) or is_summed)


class Place(NamedTuple):
    """Where a tensor has a factor: in which dim, and the size of what stands before it there."""

    dim: int
    outer: Size


def place_of(rule: Rule, factors: Factors, factor: int) -> Place | None:
    """Returns where the tensor with these `factors` has one of them, or None if it lacks it."""
    for index, dim in enumerate(factors):
        if factor in dim:
            before = dim[: dim.index(factor)]
            return Place(index, math.prod(rule.sizes[other] for other in before))
    return None


def ignores_length(op: AtenOp, factor: int) -> bool:
    """Returns whether the op runs on a part of a factor with the same arguments.

    A slice's bounds, for one, would change. To find out, this tries the op's local lowering on
    half of the factor, in a block that is then thrown away.
    """
    if op.definition.local is None:
        return True
    splits = complete(op.rule, {factor: (Factor(op.rule.sizes[factor], (_HALVES,)),)})
    halved = Assignment(op.rule, Mesh.of([_HALVES]), splits)
    coords = {_HALVES.name: 0}

    def dense(values: Sequence[SSAValue], layouts: Sequence[Layout]) -> list[Attribute]:
        return [
            tensor_type(layout.local_shape(coords), tensor_of(value).dtype)
            for value, layout in zip(values, layouts, strict=True)
        ]

    assume = GuardedSizes({symbol.name: symbol.example for symbol in symbols_in(op.rule.sizes)})
    scratch = Block(arg_types=dense(op.operands, halved.operands))
    result_types = dense(op.results, halved.results)
    shard = Shard(op, halved, coords, Builder(scratch), scratch.args, result_types, assume)
    try:
        return op.definition.local(shard) is None
    except ShardirError:  # its meaning depends on how ranks split it, as that of a ring's hop does
        return False
