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

from shardir.dialects.annotations import REPLICATED, SITE
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.compile_stage import record_of, update_record
from shardir.dialects.dist.collectives import are_apart
from shardir.dialects.dist.origin import ORIGIN, OriginAttr, Phase, origin_of, phase_of
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import steps_of
from shardir.dialects.settings import update_options
from shardir.errors import ShardirError, did_you_mean
from shardir.passes.pipelining.cuts import ancestors


@dataclass(frozen=True)
class Recompute(ModulePass):
    """Repeats the forward ops of chosen modules in the backward phase, so that their activations need not be kept.

    Runs before `insert-reshards`. `modules` are globs, and each call of an outermost module that matches is a
    region. What enters or leaves a region is kept. The rest is repeated right before the backward phase first needs
    it, by ops of that phase. A random op gets the same numbers again by its `site`, and without one its result is kept.
    """

    name = "recompute"

    modules: tuple[str, ...] | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        globs = update_options(op, recompute=self.modules).recompute
        if not globs or record_of(op).recomputed:
            return
        for function in steps_of(op):
            ops = [inner for inner in function.body.block.ops if inner.results and not isinstance(inner, LoadOp)]
            forward = [each for each in ops if phase_of(each) == Phase.FORWARD]
            backward = [each for each in ops if phase_of(each) == Phase.BACKWARD]
            if backward:
                _repeat(backward, _inner_values(_regions(forward, globs)))
        update_record(op, recomputed=True)


def _regions(forward: Sequence[Operation], globs: Sequence[str]) -> dict[Operation, int | None]:
    """A number for the region of each forward op that lies in one."""
    _check_globs(globs, {name for module in {origin_of(op).module for op in forward} for name in ancestors(module)})

    @cache
    def outermost(module: str) -> str | None:
        return next((name for name in ancestors(module) if any(fnmatchcase(name, glob) for glob in globs)), None)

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
        if region is not None and _is_repeatable(op):
            for result in op.results:
                users = [use.operation for use in result.uses if use.operation in regions]
                if all(regions[user] == region and _stays_on_stage(result, user) for user in users):
                    inner.add(result)
    return inner


def _is_repeatable(op: Operation) -> bool:
    return not (isinstance(op, AtenOp) and op.is_random) or (SITE.is_on(op) and not REPLICATED.get(op))


def _stays_on_stage(value: SSAValue, user: Operation) -> bool:
    source, target = tensor_of(value).layout, tensor_of(user.results[0]).layout
    return not (source and target and are_apart(source, target))


def _repeat(backward: Sequence[Operation], inner: set[SSAValue]) -> None:
    copies: dict[SSAValue, SSAValue] = {}
    for user in backward:
        wanted = [value for value in user.operands if value in inner and _stays_on_stage(value, user)]
        # Depth first, with a stack of our own: a region can be thousands of ops deep.
        stack = wanted[::-1]
        while stack:
            op = stack[-1].owner
            assert isinstance(op, Operation)
            if missing := [value for value in op.operands if value in inner and value not in copies]:
                stack += missing[::-1]
            elif stack.pop() not in copies:
                copies.update(zip(op.results, _copy(op, inner, copies, user).results, strict=True))
        if wanted:
            user.operands = [copies[value] if value in wanted else value for value in user.operands]


def _copy(op: Operation, inner: set[SSAValue], copies: dict[SSAValue, SSAValue], before: Operation) -> Operation:
    operands = [copies[value] if value in inner else value for value in op.operands]
    attributes = op.attributes | {ORIGIN: OriginAttr(origin_of(op)._replace(phase=Phase.BACKWARD))}
    return Builder(before, like=op).insert(
        op.create(operands=operands, result_types=op.result_types, attributes=attributes)
    )
