"""A call that cannot be traced runs as the model wrote it, on the live tensors."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import layout_of
from shardir.eager.live.storage import Ref, Storage
from shardir.eager.live.tensor import LiveTensor, as_tensor, live, ref_of, version_of
from shardir.frontend.inputs import default_layout, input_types
from shardir.frontend.options import PRECISIONS
from shardir.frontend.tracing.sources import naming_extensions
from shardir.interop import trees
from shardir.interop.transfers import sent_to
from shardir.options.definitions import Options
from shardir.passes.remarks import remark_at
from shardir.runtime.shards import shards_in
from shardir.session.arguments.containers import Containers
from shardir.session.fallback.generators import rank_0s_generators
from shardir.session.fallback.low_precision import LowPrecision
from shardir.session.fallback.needs_program import needing_a_program, require_no_program
from shardir.session.fallback.uncompiled import UncompiledTraining
from shardir.session.model_session import ModelSession
from shardir.session.nesting import Outer, calling_from, is_generating
from shardir.session.traces.forward_source import Arguments, call_with, inputs_among
from shardir.support.errors import ShardirError


class _Split(NamedTuple):
    original: torch.Tensor
    copy: torch.Tensor
    writes: int


class Fallback:
    """What all of one model's calls that run op by op share, those of its submodules too."""

    def __init__(self, session: ModelSession, options: Options, is_local: bool) -> None:
        self.session = session
        self.options = options
        self.is_local = is_local
        self.precision = LowPrecision(session.live, PRECISIONS.get(options.precision or ""))
        self.uncompiled = UncompiledTraining(session, needing_a_program(options, session.backend))


class OpByOp:
    """Runs `forward`, which is that of `module`."""

    def __init__(
        self, module: torch.nn.Module, forward: Callable[..., Any], fallback: Fallback
    ) -> None:
        self._module = module
        self._forward = forward
        self._fallback = fallback
        self._session = fallback.session
        self._remarked: set[str | None] = set()
        self._hooked: dict[str, object] = {}

    def run(self, arguments: Arguments, reason: ShardirError) -> Any:
        """Runs a call that has no program for this `reason`. A fault in it is raised as one device would."""
        if torch.is_grad_enabled():
            self._shard_gradients()
        result = self.call_if_allowed(arguments, reason)
        if reason.where not in self._remarked:
            self._remarked.add(reason.where)
            cause = reason.message.partition(";")[0]
            remark_at(
                reason.where,
                f"this call runs op by op, which is slower, since it cannot be traced: {cause}",
            )
        return result

    def call_if_allowed(self, arguments: Arguments, reason: ShardirError) -> Any:
        """Refuses the call if that would drop an option."""
        options = self._fallback.options
        if (
            not is_generating()
        ):  # the options were chosen for training, and sampling has no way to leave them out
            asked = options if torch.is_grad_enabled() else options.for_evaluation()
            require_no_program(asked, self._session.backend, reason)
        return self.call(arguments, inputs_among(options.inputs, arguments))

    def call(self, arguments: Arguments, inputs: Mapping[Any, str] | None = None) -> Any:
        """Runs on split copies of the arguments. What the model does to those is then done to the caller's."""
        layouts = self._given_layouts(arguments, inputs) if inputs else {}
        splits: dict[int, _Split] = {}

        def split(path: trees.Path, tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in splits:
                copy = self._split(tensor, layouts.get(path))
                splits[id(tensor)] = _Split(tensor, copy, _writes(tensor, copy))
            return splits[id(tensor)].copy

        copies = trees.map_tensors(arguments, split)
        theirs = Containers(arguments)
        ours = Containers(copies)
        result = self._call_as_one_device(copies)
        theirs.apply(ours.changes())
        for original, copy, writes in splits.values():
            if _writes(original, copy) != writes:
                original.copy_(copy)
        return result

    def _call_as_one_device(self, arguments: Arguments) -> Any:
        fallback = self._fallback
        with (
            rank_0s_generators(fallback.session.world, keep=not fallback.is_local),
            fallback.precision.applied(self._module, arguments),
            calling_from(Outer.FORWARD),
            naming_extensions(),
        ):
            return call_with(self._forward, arguments)

    def _given_layouts(
        self, arguments: Arguments, inputs: Mapping[Any, str]
    ) -> dict[trees.Path, Layout]:
        tensors, tree = trees.flatten(arguments, lossy=True)
        types = input_types(trees.unflatten(tree, tensors), self._session.state.mesh, inputs)
        return dict(zip(trees.paths(tree), map(layout_of, types), strict=True))

    def _split(self, tensor: torch.Tensor, given: Layout | None) -> torch.Tensor:
        """The ops then split by example, as a program's would."""
        world = self._session.world
        if isinstance(tensor, LiveTensor) or tensor.layout != torch.strided:
            return tensor
        layout = given or default_layout(self._session.state.mesh, tuple(tensor.shape))
        if not layout.split_axes:
            return sent_to(world.device, tensor)
        split = as_tensor(shards_in(tensor, layout, world).clone())
        return (
            split + sent_to(world.device, tensor - tensor.detach())
            if tensor.requires_grad
            else split
        )

    def _shard_gradients(self) -> None:
        """Each gradient takes its layout as soon as it is made, or ZeRO would have no effect on them."""
        for name, parameter in self._session.live.tensors.items():
            if parameter.requires_grad:
                node = torch.autograd.graph.get_gradient_edge(parameter).node
                if self._hooked.get(name) is not node:
                    self._hooked[name] = node
                    node.register_prehook(_Placing(self._session, name))


def _writes(original: torch.Tensor, copy: torch.Tensor) -> int:
    """How often a copy has been written. An ordinary tensor that was made in inference mode keeps no count."""
    is_counted = isinstance(copy, LiveTensor) or not copy.is_inference()
    return version_of(copy)() if copy is not original and is_counted else 0


class _Placing:
    def __init__(self, session: ModelSession, name: str) -> None:
        self._state, self._world, self._name = session.state, session.world, name

    def __call__(self, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        (gradient,) = gradients
        is_settled = not (isinstance(gradient, LiveTensor) and ref_of(gradient).storage.unsettled)
        if (
            gradient is None
            or not is_settled
            or torch.is_grad_enabled()
            or self._name not in self._state.entries
        ):
            return gradients
        shards = shards_in(gradient, self._state.update_layout(self._name), self._world).clone()
        return (live(Ref.to_all_of(Storage([shards], gradient.dtype))),)
