"""The way that runs any op: gather the operands, call torch's kernel, and cut what it wrote into shards again."""

from typing import Any

import torch

from shardir.eager.live.call import LiveCall, Operand
from shardir.eager.live.storage import Ref
from shardir.frontend.tracing.tape import flat, substitute
from shardir.interop.private.tracing import schema_of
from shardir.interop.transfers import sent_to
from shardir.runtime.shards import Shards


def run_gathered(call: LiveCall) -> Any:
    """Replicated operands are there already, so for them this is also the fastest way."""
    wholes = {storage: call.read(storage).whole() for storage in call.storages}

    def whole(operand: Operand) -> torch.Tensor:
        if isinstance(operand, Ref):
            return operand.view_of(wholes[operand.storage])
        return (
            operand if any(operand is target for target in call.written) else _beside(operand, call)
        )

    results = call.run(whole)
    if schema_of(call.op).is_random and call.written_storages:
        _take_rank_0s(call, [wholes[storage] for storage in call.written_storages])
    for storage in call.written_storages:
        call.commit(
            storage, Shards.cut_from(wholes[storage], storage.best.world, storage.best.layout)
        )
    if schema_of(call.op).is_random and not call.written:
        _take_rank_0s(call, flat(results))
        return substitute(results, torch.Tensor, lambda result: _split_like_operand(result, call))
    return results


def _beside(tensor: torch.Tensor, call: LiveCall) -> torch.Tensor:
    """A loop that was written for the CPU may mix its own tensors with weights that now live on a GPU."""
    moves = tensor.dim() and call.written_storages
    return call.widened(sent_to(call.anchor.world.device, tensor) if moves else tensor)


def _take_rank_0s(call: LiveCall, tensors: list[torch.Tensor]) -> None:
    """Ranks may be seeded differently, and one device would have drawn once."""
    world = call.anchor.world
    with world.in_step(f"{call.op} on {call.anchor.name}"):
        for tensor in tensors:
            world.broadcast(tensor)


def _split_like_operand(result: torch.Tensor, call: LiveCall) -> torch.Tensor | Shards:
    """Noise for every parameter then takes no more memory than the parameters do."""
    like = call.anchor
    return (
        Shards.cut_from(result, like.world, like.layout).clone()
        if result.shape == like.layout.shape
        else result
    )
