"""A model's own `save_pretrained`, made collective. transformers writes on rank 0 alone, which has only its shards."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from shardir.comm.agreement import together
from shardir.comm.world import World
from shardir.eager.live.tensor import LiveTensor, ref_of

_STREAMED = frozenset({"max_shard_size", "safe_serialization", "is_main_process"})


def make_saving_collective(model: torch.nn.Module, stream: Callable[[], Any]) -> None:
    """`stream()` gives shardir's own `save_pretrained`, which holds one whole tensor at a time, unless that is gone."""
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = _SavePretrained(
                module, stream if module is model else None
            )


class _SavePretrained:
    def __init__(self, module: Any, stream: Callable[[], Any] | None) -> None:
        self._module, self._stream = module, stream

    def __call__(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = {
            name: value
            for name, value in kwargs.items()
            if name != "state_dict" or value is not None
        }
        save = partial(type(self._module).save_pretrained, self._module, save_directory, *args)
        state = kwargs.get("state_dict") or self._module.state_dict()
        if (world := _world_to_gather_from(state)) is None:
            return save(**kwargs)
        dtypes = {tensor.dtype for tensor in state.values() if tensor.is_floating_point()}
        stream = self._stream and self._stream()
        if (
            stream
            and not args
            and len(dtypes) == 1
            and kwargs.keys() <= _STREAMED
            and _wants_safetensors(kwargs)
        ):
            limit = {name: kwargs[name] for name in kwargs.keys() & {"max_shard_size"}}
            return stream(save_directory, dtype=dtypes.pop(), **limit)
        with world.in_step("save_pretrained", saves=True):
            gathered = _on_rank_0(state, world)
            together(
                world.all_gather_object,
                lambda: 0 in world.ranks and save(**kwargs | {"state_dict": gathered}),
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> _SavePretrained:
        """A copy of the model is as sharded, but belongs to no step."""
        return _SavePretrained(copy.deepcopy(self._module, memo), None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model holds ordinary tensors, and loads without shardir."""
        return partial, (type(self._module).save_pretrained, self._module)


def _wants_safetensors(kwargs: Mapping[str, Any]) -> bool:
    return kwargs.get("safe_serialization", True)


def _world_to_gather_from(state: Mapping[str, Any]) -> World | None:
    copies = (
        ref_of(tensor).storage.copy_for()
        for tensor in state.values()
        if isinstance(tensor, LiveTensor)
    )
    return next((shards.world for shards in copies if not shards.is_replicated), None)


def _on_rank_0(state: Mapping[str, Any], world: World) -> dict[str, Any]:
    """Tied weights stay one tensor, since that is how the libraries tell."""
    gathered, wholes = dict(state), {}
    for name, tensor in state.items():
        if isinstance(tensor, LiveTensor):
            if (key := (ref_of(tensor).storage, ref_of(tensor).meta)) not in wholes:
                whole = tensor.full_tensor()
                wholes[key] = whole.cpu() if 0 in world.ranks else None
            gathered[name] = wholes[key]
    return gathered
