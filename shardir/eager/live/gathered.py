"""The slow path that runs any op: torch's own kernel, on whole tensors."""

from typing import Any

import torch

from shardir.eager.live.op_call import OpCall, Operand
from shardir.eager.live.storage import Ref
from shardir.frontend.tracing.tape import flat, substitute
from shardir.interop.private.op_schemas import schema_of
from shardir.interop.transfers import sent_to
from shardir.runtime.shards import Shards


def run_gathered(call: OpCall) -> Any:
    """Gathers the operands, calls the op, and cuts what it wrote into shards again.

    Replicated operands need no gather, so for them this is also the fastest way.
    """
    wholes = {storage: call.read(storage).whole() for storage in call.storages}

    def whole(operand: Operand) -> torch.Tensor:
        if isinstance(operand, Ref):
            return operand.view_of(wholes[operand.storage])
        is_written = any(operand is target for target in call.written)
        return operand if is_written else _beside(operand, call)

    results = call.run(whole)
    if schema_of(call.op).is_random and call.written_storages:
        _take_rank_0s(call, [wholes[storage] for storage in call.written_storages])
    for storage in call.written_storages:
        like = storage.best
        call.commit(storage, Shards.cut_from(wholes[storage], like.world, like.layout))
    if schema_of(call.op).is_random and not call.written:
        _take_rank_0s(call, flat(results))
        return substitute(results, torch.Tensor, lambda result: _split_like_operand(result, call))
    return results


def _beside(tensor: torch.Tensor, call: OpCall) -> torch.Tensor:
    """Returns an ordinary operand in its working dtype, and on the device that the call writes.

    A loop that was written for the CPU may mix its own tensors with weights that now live on a GPU.
    """
    moves = tensor.dim() and call.written_storages
    return call.widened(sent_to(call.anchor.world.device, tensor) if moves else tensor)


def _take_rank_0s(call: OpCall, tensors: list[torch.Tensor]) -> None:
    """Overwrites random tensors with those of rank 0.

    Collective. Ranks may be seeded differently, and one device would have drawn once.
    """
    world = call.anchor.world
    with world.in_step(f"{call.op} on {call.anchor.name}"):
        for tensor in tensors:
            world.broadcast(tensor)


def _split_like_operand(result: torch.Tensor, call: OpCall) -> torch.Tensor | Shards:
    """Returns a random result split as its operand is, if the two have one shape.

    Noise for every parameter then takes no more memory than the parameters do.
    """
    like = call.anchor
    if result.shape != like.layout.shape:
        return result
    return Shards.cut_from(result, like.world, like.layout).clone()
