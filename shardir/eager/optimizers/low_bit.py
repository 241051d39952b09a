"""The low-bit optimizers of bitsandbytes and torchao, whose kernels then run on shards.

Their own code still makes the state and the schedule. Neither has a hook between that and its
kernel, so the call of the kernel is patched for the length of a step.
"""

import inspect
import sys
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch

from shardir.eager.live.storage import Write
from shardir.eager.live.tensor import LiveTensor
from shardir.eager.optimizers.blocks import update_in_blocks
from shardir.interop.private.patching import replacing, required, wrapping
from shardir.interop.private.subclasses import inner_names, is_from
from shardir.support.errors import ShardirError

_BNB_BLOCKS = {"optimizer_update_8bit_blockwise": 256, "optimizer_update_32bit": 1}
"""The kernels of bitsandbytes, each with the size of its blocks."""
_BNB_STATE = ("state1", "state2", "absmax1", "absmax2", "unorm_vec")
_TORCHAO_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_CODE_BOOK = "qmap"

_signature = cache(inspect.signature)


def kernels_on_shards(optimizer: torch.optim.Optimizer) -> AbstractContextManager[None] | None:
    """Returns the block to run a low-bit optimizer's step in, or None for any other optimizer."""
    if is_from(optimizer, "bitsandbytes", "Optimizer8bit"):
        return _patched_bitsandbytes(optimizer)
    if not is_from(optimizer, "torchao", "_AdamBase"):
        return None
    if required(optimizer, "bf16_stochastic_round"):
        raise ShardirError(
            "bf16_stochastic_round=True would round each rank's copy of a weight differently; "
            'leave it out, and use precision="bf16", which keeps master weights'
        )
    return replacing(torch, "compile", partial(_compile_for_shards, torch.compile))


@contextmanager
def _patched_bitsandbytes(optimizer: torch.optim.Optimizer) -> Generator[None]:
    with ExitStack() as stack:
        # Paged memory is allocated whole, so the state of a paged optimizer is sharded instead.
        stack.enter_context(replacing(optimizer, "is_paged", False))
        for name, block in _BNB_BLOCKS.items():
            on_shards = partial(partial, _bitsandbytes_update, block)
            stack.enter_context(wrapping("bitsandbytes.functional", name, on_shards))
        yield


def _bitsandbytes_update(block: int, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    given = _signature(stock).bind(*args, **kwargs).arguments
    if not isinstance(given["p"], LiveTensor):
        return stock(*args, **kwargs)
    if given.get("max_unorm"):  # LAMB and LARS scale the update by its norm, within the kernel
        block = given["p"].numel()

    def kernel(p: torch.Tensor, g: torch.Tensor, state: dict[str, torch.Tensor]) -> None:
        stock(**given | state | {"p": p, "g": g})

    state = {name: given[name] for name in _BNB_STATE if given.get(name) is not None}
    write = Write(given["optimizer_name"], [x for x in given.values() if not torch.is_tensor(x)])
    update_in_blocks(kernel, given["p"], given["g"], state, block, write)


def _compile_for_shards(stock: Callable[..., Any], function: Any = None, **options: Any) -> Any:
    """Takes the place of `torch.compile`, with which torchao makes its kernel."""
    compiled = stock(function, **options)
    if function is not required(sys.modules["torchao.optim.adam"], "single_param_adam"):
        return compiled
    return lambda *args: _torchao_update(compiled, _signature(function).bind(*args).arguments)


def _torchao_update(stock: Callable[..., None], given: dict[str, Any]) -> None:
    if not isinstance(given["p"], LiveTensor):
        return stock(*given.values())
    moments = {name: given[name] for name in _TORCHAO_STATE if given[name] is not None}

    def kernel(p: torch.Tensor, grad: torch.Tensor, state: dict[str, torch.Tensor]) -> None:
        own = {name: _moment_of(p, moment, name, state) for name, moment in moments.items()}
        stock(*(given | own | {"p": p, "grad": grad}).values())

    state = {}
    for name, moment in moments.items():
        keys = [key for key in inner_names(moment) if key != _CODE_BOOK]
        state |= {f"{name}.{key}": getattr(moment, key) for key in keys} or {name: moment}
    numbers = [value for name, value in given.items() if name not in ("p", "grad", *moments)]
    block = getattr(given["exp_avg"], "block_size", 1)
    update_in_blocks(kernel, given["p"], given["grad"], state, block, Write("adam", numbers))


def _moment_of(
    shard: torch.Tensor, moment: Any, name: str, state: dict[str, torch.Tensor]
) -> torch.Tensor:
    """Returns the moment of a parameter's shard, of the class of the whole `moment`."""
    if name in state:
        return state[name]
    keys, context = moment.__tensor_flatten__()
    inner = {key: state.get(f"{name}.{key}", getattr(moment, key)) for key in keys}
    context = [shard.shape if item == moment.shape else item for item in context]
    return moment.__tensor_unflatten__(inner, context, shard.shape, shard.stride())
