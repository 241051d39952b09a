"""Activation recomputation."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.compile_stage import record_of, update_record
from shardir.dialects.dist.origin import Phase, enclosing_modules, origin_of, phase_of
from shardir.dialects.dist.routing import RouteOp
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.module import steps_of
from shardir.dialects.settings import update_options
from shardir.errors import ShardirError, did_you_mean
from shardir.passes.training.by_tensor import is_repeatable, repeat_in_backward, stays_on_stage


@dataclass(frozen=True)
class Recompute(ModulePass):
    """Repeats the forward ops of chosen modules in the backward phase, so that their activations need not be kept.

    Runs before `insert-reshards`. `modules` are globs, and each call of an outermost module that matches is a
    region. What enters or leaves a region is kept. The rest is repeated right before the backward phase first needs
    it, by ops of that phase. A random op gets the same numbers again by its `site`, and without one its result is kept.
    So is the route of tokens to their experts, which is small, and makes the host wait. `modules=auto` leaves the
    choice to `fit-memory`.
    """

    name = "recompute"

    modules: tuple[str, ...] | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        globs = update_options(op, recompute=self.modules).recomputed_modules
        if not globs or record_of(op).recomputed:
            return
        for function in steps_of(op):
            ops = [inner for inner in function.body.block.ops if inner.results and not isinstance(inner, LoadOp)]
            forward = [each for each in ops if phase_of(each) == Phase.FORWARD]
            backward = [each for each in ops if phase_of(each) == Phase.BACKWARD]
            if backward:
                repeat_in_backward(backward, _inner_values(_regions(forward, globs)))
        update_record(op, recomputed=True)


def _regions(forward: Sequence[Operation], globs: Sequence[str]) -> dict[Operation, int | None]:
    """A number for the region of each forward op that lies in one."""
    _check_globs(
        globs, {name for module in {origin_of(op).module for op in forward} for name in enclosing_modules(module)}
    )

    @cache
    def outermost(module: str) -> str | None:
        return next(
            (name for name in enclosing_modules(module) if any(fnmatchcase(name, glob) for glob in globs)), None
        )

    regions, current, number = dict[Operation, int | None](), None, 0
    for op in forward:
        name = outermost(origin_of(op).module)
        current, number = name, number + (name != current)
        regions[op] = number if name else None
    return regions


def _check_globs(globs: Iterable[str], modules: set[str]) -> None:
    for glob in globs:
        if not any(fnmatchcase(module, glob) for module in modules):
            choices = sorted({re.sub(r"\b\d+\b", "*", module) for module in modules} if "*" in glob else modules)
            raise ShardirError(
                f"recompute glob {glob!r} matches no module that the step runs{did_you_mean(glob, choices)}"
            )


def _inner_values(regions: dict[Operation, int | None]) -> set[SSAValue]:
    """The values that can be made again, and that the forward phase uses only in their own region and stage."""
    inner = set[SSAValue]()
    for op, region in regions.items():
        can_repeat = is_repeatable(op) or not isinstance(op, AtenOp | RouteOp)
        if region is not None and can_repeat:
            for result in op.results:
                users = [use.operation for use in result.uses if use.operation in regions]
                if all(regions[user] == region and stays_on_stage(result, user) for user in users):
                    inner.add(result)
    return inner
