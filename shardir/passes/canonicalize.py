"""Clean-up of the traced program, before it is sharded."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.attributes import to_attr
from shardir.dialects.builder import erase
from shardir.dialects.dist.origin import ORIGIN, origin_of
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import open_layout_of, tensor_of
from shardir.dialects.module import steps_of
from shardir.passes.dead_code import erase_dead_ops

_COMPOSABLE = frozenset({"aten.view", "aten.permute"})
_FOLDABLE = _COMPOSABLE | {"aten.expand", "aten.slice", "aten.to"}


@dataclass(frozen=True)
class Canonicalize(ModulePass):
    """Folds chains of views, merges repeated ops within a phase, and drops unused ones.

    The backward phase also takes the forward's maximum of a tensor, such as gives an fp8 scale,
    which saves a pass over the tensor and an all-reduce.

    Leaves alone @startup and every op whose result has a layout. Random ops are never merged, and
    an unused one stays if it must advance the generator as it did in eager PyTorch.
    """

    name = "canonicalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in steps_of(op):
            # Operands come before their users, so one walk folds a chain of any length.
            walker = PatternRewriteWalker(_FoldViews(), apply_recursively=False)
            walker.rewrite_region(function.body)
            _merge_repeated_ops(function.body.block)
            _share_maxima(function.body.block)
            erase_dead_ops(function.body.block, only=_is_unsharded)


class _FoldViews(RewritePattern):
    """Merges `view(view(x))` and `permute(permute(x))`, and drops a view that changes nothing."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if op.name not in _FOLDABLE or not isinstance(op, AtenOp) or not _is_unsharded(op):
            return
        inner = op.operands[0].owner
        is_chain = op.name in _COMPOSABLE and _is_unsharded(inner)
        if is_chain and isinstance(inner, AtenOp) and inner.name == op.name:
            _compose(op, inner)
            rewriter.notify_op_modified(op)
        if _is_identity(op):
            rewriter.replace(op, [], op.operands[:1])


def _compose(op: AtenOp, inner: AtenOp) -> None:
    """Makes `op` do the work of `inner` as well."""
    if op.name == "aten.permute":
        op.attributes["dims"] = to_attr([inner.arg("dims")[dim] for dim in op.arg("dims")])
    op.operands[0] = inner.operands[0]


def _is_identity(op: AtenOp) -> bool:
    if op.name == "aten.permute":
        return all(position == dim for position, dim in enumerate(op.arg("dims")))
    return tensor_of(op.operands[0]).matches(tensor_of(op.results[0]))


def _merge_repeated_ops(block: Block) -> None:
    """Eliminates common subexpressions.

    xDSL's own pass would compare source lines, and merge across phases.
    """
    first_seen: dict[Hashable, Operation] = {}
    for op in block.ops:
        if _is_unsharded(op) and _may_merge(op):
            first = first_seen.setdefault(_computation(op), op)
            if first is not op:
                erase(op, first.results)


def _share_maxima(block: Block) -> None:
    """Merges each `max(abs(x))` with an earlier one of the same elements, in whatever shape."""
    first_seen: dict[SSAValue, Operation] = {}
    for op in block.ops:
        is_whole_max = op.name == "aten.max" and len(op.operands) == len(op.results) == 1
        if not is_whole_max or not _is_unsharded(op):
            continue
        if isinstance(source := op.operands[0].owner, AtenOp) and source.name == "aten.abs":
            elements = source.operands[0]
            while isinstance(view := elements.owner, AtenOp) and view.name in _COMPOSABLE:
                elements = view.operands[0]
            if (first := first_seen.setdefault(elements, op)) is not op:
                erase(op, first.results)


def _is_unsharded(op: Operation | Block) -> bool:
    if not isinstance(op, AtenOp | LoadOp):
        return False
    return not any(tensor_of(result).layout or open_layout_of(result) for result in op.results)


def _may_merge(op: Operation) -> bool:
    if op.name == "aten.full":  # a large fill is cheaper to make again than to keep
        return math.prod(tensor_of(op.results[0]).shape) in (0, 1)
    return not (isinstance(op, AtenOp) and op.is_random)


def _computation(op: Operation) -> Hashable:
    """Returns a key that is equal for ops which compute the same value in the same phase.

    A load serves every phase.
    """
    args = tuple(item for item in op.attributes.items() if item[0] != ORIGIN)
    phase = None if isinstance(op, LoadOp) else origin_of(op).phase
    return op.name, tuple(op.operands), args, tuple(map(tensor_of, op.results)), phase
