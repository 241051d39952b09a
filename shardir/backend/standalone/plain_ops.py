"""Puts plain torch code in the place of the ops whose usual kernels no graph could hold."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from shardir.backend.kernels.attention.kernel import Operands
from shardir.backend.lowering.assertions import message_of
from shardir.backend.lowering.attention import saved_and_qkv, scale_of
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.backend.lowering.random_fills import FILLS, arrangement
from shardir.backend.lowering.schemas import kernel_call_of
from shardir.backend.standalone.attention import PlainAttention
from shardir.backend.standalone.updates import update
from shardir.dialects.annotations import REPLICATED
from shardir.dialects.aten.assertions import ASSERT
from shardir.dialects.aten.attention_masks import REQUIRED_OPERANDS, Band, Comparison, Masks
from shardir.dialects.aten.experts import is_expert_op
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.base import Op
from shardir.dialects.builder import Builder, copy_of, erase
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.routing import CombineOp, DispatchOp, RouteOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import body_ops
from shardir.dialects.optim import UpdateOp
from shardir.dialects.settings import options_of
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.checks import assert_on_device


class PlainOp(Op):
    """Stands for an op, with its operands and types, and has another lowering."""

    name = "backend.plain"
    original: Operation


@lowering(PlainOp)
def _plain(e: Emitter, op: PlainOp) -> Lowered:
    original = copy_of(op.original, op.operands)
    lower = _plain_lowering(original)
    assert lower is not None
    results = lower(e, original)
    for result in op.results:
        e.borrow(result, *op.operands)  # plain code may return an operand, or a view of one
    return e.unpack(results, len(op.results))


def use_plain_ops(local: ModuleOp) -> None:
    """Rewrites one rank's program in place, or raises if no graph could compute the same."""
    is_exact = options_of(local).rng == "exact"
    for op in body_ops(local):
        _refuse_if_unfit(op, is_exact)
        if _plain_lowering(op):
            plain = Builder(op).insert(PlainOp.build(op.operands, op.result_types))
            plain.original = op
            erase(op, plain.results)


def _refuse_if_unfit(op: Operation, is_exact: bool) -> None:
    if isinstance(op, RouteOp | DispatchOp | CombineOp) or is_expert_op(op):
        raise error_at(op, f"{op.name} has no standalone graph, since its sizes depend on the data")
    if isinstance(op, AtenOp) and op.is_random and not (is_exact and REPLICATED.get(op, False)):
        raise error_at(
            op,
            f"{op.name} draws from shardir's own generators, which a standalone graph lacks; "
            'export the program with rng="exact"',
        )


def _plain_lowering(op: Operation) -> Callable[[Emitter, Any], Any] | None:
    """Returns a function that emits a node whose value is the list of the op's results."""
    if isinstance(op, UpdateOp):
        return lambda e, op: e.call(partial(update, op), *op.operands)
    if op.name in REQUIRED_OPERANDS:
        return _attention
    if op.name == ASSERT:
        return lambda e, op: e.call(partial(_asserted, message_of(op)), *op.operands)
    return _random if isinstance(op, AtenOp) and op.is_random else None


def _asserted(message: str, condition: Tensor) -> list[Tensor]:
    assert_on_device(condition, message)
    return [condition]


def _attention(e: Emitter, op: AtenOp) -> Any:
    masks = Masks.of(op)
    saved, qkv = saved_and_qkv(op)
    relations = [each.relation for each in masks.comparisons]
    pairs = [(each.by_query, each.by_key) for each in masks.comparisons]
    settings = float(op.arg("dropout_p", 0)), op.arg("part") is not None, len(op.results) == 4

    def run(band: Any, scale: float, saved: Any, pairs: Any, *tensors: Any) -> list[Tensor]:
        kernel = PlainAttention(Band(*band), scale, *settings)
        comparisons = [Comparison(name, *pair) for name, pair in zip(relations, pairs, strict=True)]
        x = Operands(*tensors)._replace(comparisons=comparisons)
        return kernel.backward(x, *saved) if saved else kernel.forward(x)

    operands = *qkv, masks.attn_mask, masks.dropout_mask
    return e.call(run, tuple(masks.band), scale_of(op), saved, pairs, *operands)


def _random(e: Emitter, op: AtenOp) -> Any:
    """Emits a random op that draws from torch's own generator, as eager PyTorch's does."""
    if op.name in FILLS and not op.operands:
        return e.call(partial(_filled, op), tensor_of(op.results[0]).shape, **op.args)
    call = kernel_call_of(op, e.env.device)
    results = e.call(call.overload, *call.args, **call.kwargs)
    return e.call(lambda made: [made] if isinstance(made, Tensor) else made, results)


def _filled(op: AtenOp, shape: tuple[int, ...], /, **args: Any) -> list[Tensor]:
    order, has_gaps = arrangement(shape, args.get("stride"))
    dtype = DTYPES[tensor_of(op.results[0]).dtype]
    sizes = (*shape, 2 if has_gaps else 1)
    memory = torch.empty([sizes[dim] for dim in order], dtype=dtype, device="cpu")
    tensor = memory.permute([order.index(dim) for dim in range(len(order))])[..., 0]
    FILLS[op.name](tensor, None, args.get)  # pyright: ignore[reportArgumentType]
    return [tensor]
