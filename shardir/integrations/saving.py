"""Makes a model's own `save_pretrained` a call that all ranks take part in.

transformers writes on rank 0 alone, which has only its shards. A hook on `state_dict` cannot tell a
save from other uses, and would have to hold all the weights at once. So the method is replaced, on
the distributed model and not on its class.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch

from shardir.comm.agreement import together
from shardir.comm.world import World
from shardir.dialects.dist.origin import enclosing_modules
from shardir.eager.live.tensor import LiveTensor, ref_of
from shardir.frontend.tracing.model_tensors import tensors_in
from shardir.interop.private.patching import replacing
from shardir.interop.private.subclasses import is_from, plain_tensors_in, rewrapped

_STREAMABLE_KEYWORDS = frozenset({"max_shard_size", "safe_serialization", "is_main_process"})
"""With any other keyword, only the library's own method knows what to write."""


def make_saving_collective(model: torch.nn.Module, stream: Callable[[], Any]) -> None:
    """Replaces `save_pretrained` on `model`, and on each of its modules that has one.

    `stream()` returns shardir's own `save_pretrained` for the whole model, which holds one whole
    tensor at a time. It returns None once the owner of that method has been freed.
    """
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            own_stream = stream if module is model else None
            vars(module)["save_pretrained"] = _SavePretrained(module, own_stream)


class _SavePretrained:
    """One module's `save_pretrained`: it streams the weights, or else gathers them on rank 0.

    It is a class, and no closure, so that the module can still be copied and pickled.
    """

    def __init__(self, module: Any, stream: Callable[[], Any] | None) -> None:
        self._module = module
        self._stream = stream
        stock = type(module).save_pretrained
        self._is_known = str(getattr(stock, "__module__", "")).startswith(
            ("transformers.", "peft.")
        )
        """Whether shardir knows the files that it writes, and that it takes `state_dict=`."""
        self._had_adapter = _has_own_adapter(module)
        """`stream` writes the files that the model had at this point."""
        self.__wrapped__ = stock.__get__(module)  # diffusers reads the signature

    def __call__(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is None:
            kwargs.pop("state_dict", None)
        state = kwargs.get("state_dict") or self._module.state_dict()
        packed = {each.name for each in tensors_in(self._module) if each.part}
        if packed and is_from(self._module, "peft", "PeftModel"):  # which saves only its adapters
            state = {
                key: x for key, x in state.items() if packed.isdisjoint(enclosing_modules(key))
            }
            packed.clear()
        world = _world_to_gather_from(state, even_replicas=bool(packed))
        if world is None:
            return type(self._module).save_pretrained(self._module, save_directory, *args, **kwargs)

        dtypes = {tensor.dtype for tensor in state.values() if tensor.is_floating_point()}
        knows_files = self._is_known and self._had_adapter == _has_own_adapter(self._module)
        stream = knows_files and self._stream and self._stream()
        if stream and len(dtypes) == 1 and not packed and _is_streamable(args, kwargs):
            limit = {name: value for name, value in kwargs.items() if name == "max_shard_size"}
            return stream(save_directory, dtype=dtypes.pop(), **limit)

        with world.in_step("save_pretrained", saves=True):
            if self._is_known:
                kwargs["state_dict"] = state
            save_from_rank_0(self._module, world, state, save_directory, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> _SavePretrained:
        # The copy is sharded too, but `stream` would write the weights of the original.
        return _SavePretrained(copy.deepcopy(self._module, memo), None)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled model holds ordinary tensors, and must load without shardir.
        return partial, (type(self._module).save_pretrained, self._module)


def save_from_rank_0(module: Any, world: World, state: Any, /, *args: Any, **kwargs: Any) -> None:
    """Gathers `state` on rank 0, which calls the stock `save_pretrained`. Collective.

    The gathered state is what the module then gives, and replaces a `state_dict=` in `kwargs`.
    """
    whole = _gathered_on_rank_0(state, world)
    if "state_dict" in kwargs:
        kwargs["state_dict"] = whole

    def save() -> None:
        with replacing(module, "state_dict", lambda *_, **__: dict(whole)):
            type(module).save_pretrained(module, *args, **kwargs)

    together(world.all_gather_object, lambda: 0 in world.ranks and save())


def _has_own_adapter(module: Any) -> bool:
    """Returns whether transformers' `add_adapter` has made the model save just an adapter."""
    return bool(vars(module).get("_hf_peft_config_loaded"))


def _is_streamable(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Returns whether a call asks for nothing but the usual safetensors files."""
    if args or not kwargs.keys() <= _STREAMABLE_KEYWORDS:
        return False
    return kwargs.get("safe_serialization", True)


def _world_to_gather_from(state: Mapping[str, Any], even_replicas: bool) -> World | None:
    """Returns the ranks that hold the state's shards, or None if every rank has all of it.

    With `even_replicas`, it is None only if no tensor is live.
    """
    for tensor in chain.from_iterable(map(plain_tensors_in, state.values())):
        if isinstance(tensor, LiveTensor):
            shards = ref_of(tensor).storage.copy_for()
            if even_replicas or not shards.is_replicated:
                return shards.world
    return None


def _gathered_on_rank_0(state: Mapping[str, Any], world: World) -> dict[str, Any]:
    """Returns the state with whole tensors on rank 0's host, and meta tensors on other ranks.

    Tied weights stay one tensor, since that is how the libraries recognise them.
    """
    wholes = {}

    def gathered(tensor: Any) -> Any:
        if not isinstance(tensor, LiveTensor):
            return tensor
        ref = ref_of(tensor)
        key = (ref.storage, ref.meta)
        if key not in wholes:
            whole = tensor.full_tensor()
            wholes[key] = whole.cpu() if 0 in world.ranks else whole.to("meta")
        return wholes[key]

    return {name: rewrapped(tensor, gathered) for name, tensor in state.items()}
