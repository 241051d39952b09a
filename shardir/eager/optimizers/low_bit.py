"""The low-bit optimizers of bitsandbytes and torchao, whose kernels then run on shards.

Their own code still makes the state and the schedule. Neither has a hook between that and its
kernel, so the call of the kernel is patched for the length of a step.
"""

import inspect
from collections.abc import Callable, Generator, Hashable, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch

from shardir.eager.live.storage import Write
from shardir.eager.live.tensor import LiveTensor
from shardir.eager.optimizers.blocks import BlockUpdate, Kernel, run_updates
from shardir.interop.private.hooks import has_step_hooks
from shardir.interop.private.optimizers import without_recompile_limit
from shardir.interop.private.patching import replacing, required, wrapping
from shardir.interop.private.subclasses import inner_names, is_from
from shardir.support.errors import ShardirError

Named = dict[str, Any]

_BNB = "bitsandbytes.functional"
_BNB_BLOCKS = {"optimizer_update_8bit_blockwise": 256, "optimizer_update_32bit": 1}
"""The kernels of bitsandbytes, each with the size of its blocks."""
_BNB_STATE = ("state1", "state2", "absmax1", "absmax2", "unorm_vec")
_SMALL = 1 << 18
"""The most elements of a shard whose update is joined with others'."""
_MOST_JOINED = 1 << 22
_TORCHAO_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_CODE_BOOK = "qmap"

_signature = cache(inspect.signature)


def is_low_bit(optimizer: torch.optim.Optimizer) -> bool:
    is_torchaos = is_from(optimizer, "torchao", "_AdamBase")
    return is_torchaos or is_from(optimizer, "bitsandbytes", "Optimizer8bit")


def kernels_on_shards(
    optimizer: torch.optim.Optimizer, has_closure: bool, on_host: bool
) -> AbstractContextManager[None]:
    """Returns the block to run a low-bit optimizer's step in. `on_host` offloads its state."""
    if is_from(optimizer, "bitsandbytes", "Optimizer8bit"):
        # A hook, or another library's subclass, may read a parameter right after its update.
        is_stock = type(optimizer).__module__.startswith("bitsandbytes.")
        may_wait = is_stock and not (has_closure or has_step_hooks(optimizer))
        return _patched_bitsandbytes(optimizer, _BitsAndBytesUpdates(may_wait, on_host))
    if required(optimizer, "bf16_stochastic_round"):
        raise ShardirError(
            "bf16_stochastic_round=True would round each rank's copy of a weight differently; "
            'leave it out, and use precision="bf16", which keeps master weights'
        )
    return replacing(torch, "compile", partial(_compile_for_shards, torch.compile, on_host))


@contextmanager
def _patched_bitsandbytes(optimizer: Any, updates: "_BitsAndBytesUpdates") -> Generator[None]:
    with ExitStack() as stack:
        # Paged memory is allocated whole, so the state of a paged optimizer is sharded instead.
        stack.enter_context(replacing(optimizer, "is_paged", False))
        for name in _BNB_BLOCKS:
            stack.enter_context(wrapping(_BNB, name, partial(partial, updates.add, name)))
        yield
    updates.run_waiting()


class _BitsAndBytesUpdates:
    """Takes the calls of the library's kernels, and joins those for small parameters.

    Adapters are many and small, so one call for each would cost more than the arithmetic.
    """

    def __init__(self, may_wait: bool, on_host: bool) -> None:
        self._on_host = on_host
        self._may_wait = may_wait
        self._waiting: dict[Hashable, tuple[Kernel, list[BlockUpdate]]] = {}
        self._elements = 0

    def add(self, name: str, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = dict(zip(_signature(stock).parameters, args, strict=False)) | kwargs
        if not isinstance(given["p"], LiveTensor):
            return stock(*args, **kwargs)
        parameter = given.pop("p")
        gradient = given.pop("g")
        state = {key: given.pop(key) for key in _BNB_STATE if given.get(key) is not None}
        takes_norm = given.get("max_unorm")  # as LAMB and LARS do, within the kernel
        block = parameter.numel() if takes_norm else _BNB_BLOCKS[name]
        write = Write(name, [value for value in given.values() if not torch.is_tensor(value)])
        update = BlockUpdate(parameter, gradient, state, block, write, self._on_host)
        kernel = partial(_bitsandbytes_kernel, name, given)
        elements = update.layout.largest_shard
        if takes_norm or not (self._may_wait and update.can_join and elements <= _SMALL):
            return run_updates(kernel, [update])
        settings = (id(value) if torch.is_tensor(value) else value for value in given.values())
        key = name, id(update.world), update.values.dtype, *state, *settings
        self._waiting.setdefault(key, (kernel, []))[1].append(update)
        self._elements += elements
        if self._elements >= _MOST_JOINED:
            self.run_waiting()

    def run_waiting(self) -> None:
        waiting = self._waiting
        self._waiting = {}
        self._elements = 0
        for kernel, updates in waiting.values():
            run_updates(kernel, updates)


def _bitsandbytes_kernel(name: str, settings: Named, p: Any, g: Any, state: Named) -> None:
    getattr(import_module(_BNB), name)(p=p, g=g, **state, **settings)


def _compile_for_shards(
    stock: Callable[..., Any], on_host: bool, function: Any = None, **options: Any
) -> Any:
    """Takes the place of `torch.compile`, with which torchao makes its kernel."""
    if function is not _torchao_adam():
        return stock(function, **options)

    def update(*args: Any) -> None:
        if not isinstance(args[0], LiveTensor):
            return stock(function, **options)(*args)
        _torchao_update(_signature(function).bind(*args).arguments, options, on_host)

    return update


def _torchao_adam() -> Callable[..., None]:
    return required(import_module("torchao.optim.adam"), "single_param_adam")


class _Moment(NamedTuple):
    """All of one of torchao's quantized moments but its codes and scales."""

    cls: Any
    keys: list[str]
    context: list[Any]
    code_book: torch.Tensor | None

    def of_shard(self, shard: torch.Tensor, name: str, state: Named) -> torch.Tensor:
        """Returns the moment of a parameter's shard."""
        inner = {key: state.get(f"{name}.{key}", self.code_book) for key in self.keys}
        context = [shard.shape if isinstance(item, tuple) else item for item in self.context]
        return self.cls.__tensor_unflatten__(inner, context, shard.shape, shard.stride())


def _torchao_update(given: Named, options: Named, on_host: bool) -> None:
    parameter = given.pop("p")
    gradient = given.pop("grad")
    block = getattr(given["exp_avg"], "block_size", 1)
    state = {}
    moments = {}
    for name in _TORCHAO_STATE:
        if inner_names(moment := given.pop(name)):
            keys, context = moment.__tensor_flatten__()
            inner = {key: getattr(moment, key) for key in keys}
            code_book = inner.pop(_CODE_BOOK, None)
            moments[name] = _Moment(type(moment), keys, context, code_book)
            state |= {f"{name}.{key}": tensor for key, tensor in inner.items()}
        elif moment is not None:
            state[name] = moment
    kernel = partial(_torchao_kernel, options, given, moments)
    write = Write("adam", given)
    run_updates(kernel, [BlockUpdate(parameter, gradient, state, block, write, on_host)])


def _torchao_kernel(
    options: Named, settings: Named, moments: Mapping[str, _Moment], p: Any, grad: Any, state: Named
) -> None:
    given = {"p": p, "grad": grad, **settings, **state}
    given |= {name: moment.of_shard(p, name, state) for name, moment in moments.items()}
    adam = _torchao_adam()
    with without_recompile_limit():  # each shape is compiled once
        torch.compile(adam, **options)(*map(given.get, _signature(adam).parameters))
