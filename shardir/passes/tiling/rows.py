"""Following rows through an op. A tile is a shard in time, so what a rule lets ranks split, tiles may split too."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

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
from shardir.errors import ShardirError

Cut = tuple[Rows | None, ...]
"""Where each operand and then each result of an op has the rows. A result that lacks them is a sum over the tiles."""

_HALVES = Axis("tile", 2)


def tensors_of(op: Operation) -> tuple[SSAValue, ...]:
    return (*op.operands, *op.results)


def neighbours(value: SSAValue) -> Iterator[tuple[Operation, int]]:
    """The op that makes a value and those that read it, each with the value's position among its tensors."""
    if isinstance(value, OpResult):
        yield value.op, len(value.op.operands) + value.index
    yield from ((use.operation, use.index) for use in value.uses)


def stretches_of(dim: Dim, index: int, outer: Size = 1) -> Iterator[Rows]:
    """The stretches of a dim that tiles can cut: each rank's part of a factor that splits evenly, or all of another."""
    for size, axes in dim:
        ranks = math.prod(axis.size for axis in axes)
        if not divides(ranks, size):
            yield Rows(index, outer, size, axes)
        elif size != ranks:
            yield Rows(index, outer * ranks, size // ranks)
        outer *= size


def common(a: Rows, b: Rows) -> Rows | None:
    """The rows that lie within both, which are stretches of one dim."""
    if a.axes or b.axes:  # ranks would split a part of such rows at other places
        return a if a == b else None
    start, stop = a.outer * b.outer // gcd(a.outer, b.outer), gcd(a.outer * a.size, b.outer * b.size)
    return Rows(a.dim, start, stop // start) if start != stop and divides(start, stop) else None


def cuts_of(op: Operation, position: int, rows: Rows) -> list[Cut]:
    """The ways to tile `op` along `rows` of its tensor at `position`, or along a part of them."""
    if isinstance(op, ReshardOp):
        return _cuts_of_reshard(op, rows)
    if not isinstance(op, AtenOp) or op.is_random or any(map(is_ragged, tensors_of(op))):
        return []
    assignment, rule = assignment_for(op), op.rule
    if any(has_microbatch_axis(assignment.splits[factor]) for factor in rule.located):
        return []  # it differs from one microbatch to the next
    return [cut for factor, cut in _cuts_by_rule(assignment, position, rows) if _ignores_length(op, factor)]


def _cuts_of_reshard(op: ReshardOp, rows: Rows) -> list[Cut]:
    source, target = map(layout_of, tensors_of(op))
    found = [] if are_apart(source, target) else [rows]
    for layout in (source, target):
        stretches = list(stretches_of(layout.dims[rows.dim], rows.dim))
        found = [part for candidate in found for stretch in stretches if (part := common(candidate, stretch))]
    return [(part, part) for part in found]


@cache
def _cuts_by_rule(assignment: Assignment, position: int, rows: Rows) -> list[tuple[int, Cut]]:
    rule, cuts = assignment.rule, list[tuple[int, Cut]]()
    tensors = (*rule.operands, *rule.results)
    for factor in tensors[position][rows.dim]:
        if not _is_independent(rule, factor):
            continue
        before = _place_of(rule, tensors[position], factor)
        assert before is not None
        for stretch in stretches_of(assignment.splits[factor], rows.dim, before[1]):
            if part := common(rows, stretch):
                within = part.outer // before[1]
                places = (_place_of(rule, factors, factor) for factors in tensors)
                cuts.append((factor, tuple(at and Rows(at[0], at[1] * within, part.size, part.axes) for at in places)))
    return cuts


def _is_independent(rule: Rule, factor: int) -> bool:
    """Whether each index of a factor gives its own part of each result, or its own term of a sum."""
    if factor in rule.whole or factor in rule.located:
        return False
    counts = [sum(dim.count(factor) for dim in factors) for factors in (*rule.operands, *rule.results)]
    is_in_results = counts[len(rule.operands) :]
    is_summed = rule.reduction == "sum" and any(counts[: len(rule.operands)])
    return max(counts) == 1 and (all(is_in_results) or is_summed)


def _place_of(rule: Rule, factors: Factors, factor: int) -> tuple[int, Size] | None:
    """The dim that has a factor, and the size of what stands before it there."""
    for index, dim in enumerate(factors):
        if factor in dim:
            return index, math.prod(rule.sizes[other] for other in dim[: dim.index(factor)])
    return None


def _ignores_length(op: AtenOp, factor: int) -> bool:
    """Whether the op runs on a part of a factor with the same arguments. A slice's bounds, for one, would change."""
    if op.definition.local is None:
        return True
    splits = complete(op.rule, {factor: (Factor(op.rule.sizes[factor], (_HALVES,)),)})
    halved, coords = Assignment(op.rule, Mesh.of([_HALVES]), splits), {_HALVES.name: 0}

    def dense(values: Sequence[SSAValue], layouts: Sequence[Layout]) -> list[Attribute]:
        pairs = zip(values, layouts, strict=True)
        return [tensor_type(layout.local_shape(coords), tensor_of(value).dtype) for value, layout in pairs]

    assume = GuardedSizes({symbol.name: symbol.example for symbol in symbols_in(op.rule.sizes)})
    scratch = Block(arg_types=dense(op.operands, halved.operands))
    shard = Shard(op, halved, coords, Builder(scratch), scratch.args, dense(op.results, halved.results), assume)
    try:
        return op.definition.local(shard) is None
    except ShardirError:  # its meaning depends on how ranks split it, as that of a ring's hop does
        return False
