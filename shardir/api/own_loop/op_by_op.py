"""A call that cannot be traced runs as the model wrote it, on the live tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shardir.api.own_loop.containers import Containers
from shardir.api.own_loop.generators import rank_0s_generators
from shardir.api.own_loop.source import Arguments, call_with
from shardir.api.sharded_model import ShardedModel
from shardir.dialects.dist.types import layout_of
from shardir.errors import ShardirError
from shardir.frontend.inputs import default_type
from shardir.interop import trees
from shardir.passes.remarks import remark_at
from shardir.runtime.live.storage import Ref, Storage
from shardir.runtime.live.tensor import LiveTensor, as_tensor, live, ref_of, shards_in, version_of


class _Split(NamedTuple):
    original: torch.Tensor
    copy: torch.Tensor
    writes: int


class OpByOp:
    def __init__(self, forward: Callable[..., Any], sharded: ShardedModel, local: bool) -> None:
        self._forward, self._sharded, self._local = forward, sharded, local
        self._state = sharded.live.bindings.state
        self._reasons: dict[object, ShardirError] = {}
        self._hooked: dict[str, object] = {}

    def known_reason(self, arguments: Arguments) -> ShardirError | None:
        """Why an earlier call like this one could not be traced."""
        return self._reasons.get(self._kind_of(arguments))

    def run(self, arguments: Arguments, reason: ShardirError) -> Any:
        """If the fault is the model's or the batch's, this raises it as one device would."""
        if torch.is_grad_enabled():
            self._shard_gradients()
        result = self.call(arguments)
        if all(reason.where != other.where for other in self._reasons.values()):
            cause = reason.message.partition(";")[0]
            remark_at(reason.where, f"this call runs op by op, which is slower, since it cannot be traced: {cause}")
        self._reasons[self._kind_of(arguments)] = reason
        return result

    def call(self, arguments: Arguments) -> Any:
        """What the model does to the split copies of its arguments is then done to the caller's."""
        splits: dict[int, _Split] = {}

        def split(_: object, tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in splits:
                copy = self._split(tensor)
                splits[id(tensor)] = _Split(tensor, copy, _writes(tensor, copy))
            return splits[id(tensor)].copy

        copies = trees.map_tensors(arguments, split)
        theirs, ours = Containers(arguments), Containers(copies)
        with rank_0s_generators(self._sharded.world, keep=not self._local):
            result = call_with(self._forward, copies)
        theirs.apply(ours.changes())
        for original, copy, writes in splits.values():
            if _writes(original, copy) != writes:
                original.copy_(copy)
        return result

    def _split(self, tensor: torch.Tensor) -> torch.Tensor:
        """The ops then split by example, as a program's would."""
        world = self._sharded.world
        if isinstance(tensor, LiveTensor) or tensor.layout != torch.strided:
            return tensor
        layout = layout_of(default_type(self._state.mesh, tuple(tensor.shape), tensor.dtype))
        if not layout.split_axes:
            return tensor.to(world.device)
        split = as_tensor(shards_in(tensor, layout, world).clone())
        return split + (tensor - tensor.detach()).to(world.device) if tensor.requires_grad else split

    def _shard_gradients(self) -> None:
        """Each gradient takes its layout as soon as it is made, or ZeRO would have no effect on them."""
        for name, parameter in self._sharded.live.tensors.items():
            if parameter.requires_grad:
                node = torch.autograd.graph.get_gradient_edge(parameter).node
                if self._hooked.get(name) is not node:
                    self._hooked[name] = node
                    node.register_prehook(_Placing(self._sharded, name))

    def _kind_of(self, arguments: Arguments) -> object:
        training = getattr(getattr(self._forward, "__self__", None), "training", None)
        return training, torch.is_grad_enabled(), *((key, type(value)) for key, value in arguments.items())


def _writes(original: torch.Tensor, copy: torch.Tensor) -> int:
    """How often a copy has been written. An ordinary tensor that was made in inference mode keeps no count."""
    is_counted = isinstance(copy, LiveTensor) or not copy.is_inference()
    return version_of(copy)() if copy is not original and is_counted else 0


class _Placing:
    def __init__(self, sharded: ShardedModel, name: str) -> None:
        self._state, self._world, self._name = sharded.live.bindings.state, sharded.world, name

    def __call__(self, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        (gradient,) = gradients
        is_settled = not (isinstance(gradient, LiveTensor) and ref_of(gradient).storage.unsettled)
        if gradient is None or not is_settled or torch.is_grad_enabled() or self._name not in self._state.entries:
            return gradients
        shards = shards_in(gradient, self._state.update_layout(self._name), self._world).clone()
        return (live(Ref.to_all_of(Storage([shards], gradient.dtype))),)
