"""The pass for recomputation by module, which PyTorch calls activation checkpointing."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from itertools import groupby

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.compile_stage import record_of, update_record
from shardir.dialects.dist.origin import Phase, enclosing_modules, origin_of, phase_of
from shardir.dialects.dist.routing import RouteOp
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.module import steps_of
from shardir.dialects.settings import update_options
from shardir.passes.training.repeating import is_repeatable, repeat_in_backward, stays_on_stage
from shardir.passes.training.unpacking import unpack_again
from shardir.support.errors import ShardirError, did_you_mean


@dataclass(frozen=True)
class Recompute(ModulePass):
    """Repeats the forward ops of chosen modules in the backward phase, to keep no activations.

    Runs before `insert-reshards`. `modules` are globs, and each call of an outermost module that
    matches is a region. What enters or leaves a region is kept. The rest is repeated right before
    the backward phase first needs it, by ops of that phase. A random op gets the same numbers again
    by its `site`, and without one its result is kept. So is the route of tokens to their experts,
    which is small, and makes the host wait. `modules=auto` leaves the choice to `fit-memory`.

    What is unpacked from a quantized weight is always repeated, so that only packed weights last.
    """

    name = "recompute"

    modules: tuple[str, ...] | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        globs = update_options(op, recompute=self.modules).recomputed_modules
        for function in steps_of(op):
            unpack_again(function.body.block)
        if not globs or record_of(op).recomputed:
            return
        for function in steps_of(op):
            _recompute(function.body.block, globs)
        update_record(op, recomputed=True)


def _recompute(block: Block, globs: Sequence[str]) -> None:
    ops = [op for op in block.ops if op.results and not isinstance(op, LoadOp)]
    forward = [op for op in ops if phase_of(op) == Phase.FORWARD]
    backward = [op for op in ops if phase_of(op) == Phase.BACKWARD]
    if backward:
        _check_globs(globs, forward)
        repeat_in_backward(backward, _inner_values(_regions(forward, globs)))


def _check_globs(globs: Iterable[str], forward: Iterable[Operation]) -> None:
    innermost = {origin_of(op).module for op in forward}
    modules = {name for module in innermost for name in enclosing_modules(module)}
    for glob in globs:
        if any(fnmatchcase(module, glob) for module in modules):
            continue
        if "*" in glob:  # so suggest `layers.*`, and not one of the layers
            modules = {re.sub(r"\b\d+\b", "*", module) for module in modules}
        advice = did_you_mean(glob, sorted(modules))
        raise ShardirError(f"recompute glob {glob!r} matches no module that the step runs{advice}")


def _regions(forward: Sequence[Operation], globs: Sequence[str]) -> dict[Operation, int | None]:
    """Returns the number of each forward op's region, or None for an op outside them.

    A region is a run of consecutive ops, so a module that is called at two places has two.
    """

    def matches(module: str) -> bool:
        return any(fnmatchcase(module, glob) for glob in globs)

    @cache
    def outermost_match(module: str) -> str | None:
        return next(filter(matches, enclosing_modules(module)), None)

    regions: dict[Operation, int | None] = {}
    runs = groupby(forward, key=lambda op: outermost_match(origin_of(op).module))
    for number, (module, ops) in enumerate(runs):
        regions |= dict.fromkeys(ops, number if module else None)
    return regions


def _inner_values(regions: Mapping[Operation, int | None]) -> set[SSAValue]:
    """Returns the values to drop: the forward phase uses each only in its own region and stage."""
    inner = set[SSAValue]()
    for op, region in regions.items():
        must_be_kept = isinstance(op, AtenOp | RouteOp) and not is_repeatable(op)
        if region is None or must_be_kept:
            continue
        for result in op.results:
            users = [use.operation for use in result.uses if use.operation in regions]
            if all(regions[user] == region and stays_on_stage(result, user) for user in users):
                inner.add(result)
    return inner
