"""Checking that the ranks combine their shards with the same ordinary values.

Each rank cuts its part from its own copy of an ordinary tensor. If the copies differ, as those of a
layer outside the model do under different seeds, the result is a mix that no device would compute.
"""

import torch

from shardir.comm.world import World
from shardir.eager.live.op_call import OpCall
from shardir.eager.live.storage import Storage
from shardir.frontend.tracing.sources import position_here
from shardir.frontend.tracing.tape import flat

_ADVICE = (
    "what the loop combines with a sharded tensor must be the same on every rank. Make a layer "
    "part of the model that is distributed, which starts from rank 0's weights, or give all "
    "ranks the same seed"
)


def expect_same(world: World, name: str, value: object) -> None:
    """Makes all ranks raise when they next compare notes, unless they give the same value."""
    if not world.runs_all_ranks:
        file, line = position_here()
        advice = f"it is used at {file}:{line}, and {_ADVICE}" if file else _ADVICE
        world.expect_equal(name, value, advice)


def expect_same_operands(call: OpCall) -> None:
    """Has the ranks compare the ordinary tensors and the numbers that a call reads.

    A call that only reads replicated tensors is left out: one rank may make it alone, with values
    of its own.
    """
    if all(storage.world.runs_all_ranks for storage in call.storages):
        return
    written = {id(target) for target in call.written}
    if not call.written_storages and (written or all(map(_is_replicated, call.storages))):
        return
    world = (call.written_storages or call.storages)[0].world
    arguments = flat([*call.args, *call.kwargs.values()])
    tensors = {id(item): item for item in arguments if isinstance(item, torch.Tensor)}
    read = [tensor for key, tensor in tensors.items() if key not in written]
    if call.written_storages and all(storage.on_write for storage in call.written_storages):
        # The log of writes has the numbers and the tensors on the CPU.
        values = [tensor for tensor in read if not tensor.is_cpu]
    else:
        numbers = [item for item in arguments if isinstance(item, int | float | complex)]
        values = [*read, numbers] if numbers else read
    for value in values:
        expect_same(world, f"an operand of {call.op}", value)


def _is_replicated(storage: Storage) -> bool:
    return storage.unsettled_copy.is_replicated
