"""A call that cannot be traced runs as the model wrote it, on the live tensors."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import layout_of
from shardir.eager.live.storage import Ref, Storage
from shardir.eager.live.tensor import LiveTensor, as_tensor, live, ref_of, version_of
from shardir.frontend.inputs import default_layout, input_types
from shardir.frontend.tracing.branches import plain_cond
from shardir.frontend.tracing.sources import naming_extensions
from shardir.interop import trees
from shardir.interop.private.tracing import replacing_dynamo_in_cond
from shardir.interop.transfers import sent_to
from shardir.runtime.shards import shards_in
from shardir.session.arguments.containers import Containers
from shardir.session.fallback.fallback import Fallback
from shardir.session.fallback.generators import rank_0s_generators
from shardir.session.fallback.needs_program import require_no_program
from shardir.session.fallback.placing import refusing_layouts
from shardir.session.model_session import ModelSession
from shardir.session.nesting import Outer, calling_from, is_generating
from shardir.session.traces.forward_source import Arguments, call_with, inputs_among
from shardir.support.errors import ShardirError


class _SplitInput(NamedTuple):
    """One of the caller's tensors, with the sharded copy that the model gets in its place."""

    original: torch.Tensor
    copy: torch.Tensor
    writes: int
    """The copy's version before the call."""


class OpByOp:
    """Runs one module's own `forward` on sharded inputs. Each op communicates as it needs to."""

    def __init__(
        self, module: torch.nn.Module, forward: Callable[..., Any], fallback: Fallback
    ) -> None:
        self._module = module
        self._forward = forward
        self._fallback = fallback
        self._session = fallback.session
        self._hooked: dict[str, object] = {}

    def call_if_allowed(self, arguments: Arguments, reason: ShardirError) -> Any:
        """Does `call`, or raises if running without a program would drop an option."""
        options = self._fallback.options
        # The options were chosen for training, and sampling has no way to leave them out.
        if not is_generating():
            asked = options if torch.is_grad_enabled() else options.for_evaluation()
            require_no_program(asked, self._session.backend, reason)
        with refusing_layouts(None if is_generating() else reason):
            return self.call(arguments, inputs_among(options.inputs, arguments))

    def call(self, arguments: Arguments, inputs: Mapping[Any, str] | None = None) -> Any:
        """Runs on split copies of the arguments, and carries any changes back to the caller's."""
        layouts = self._given_layouts(arguments, inputs) if inputs else {}
        splits: dict[int, _SplitInput] = {}

        def split(path: trees.Path, tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in splits:
                copy = self._split(tensor, layouts.get(path))
                splits[id(tensor)] = _SplitInput(tensor, copy, _writes(tensor, copy))
            return splits[id(tensor)].copy

        copies = trees.map_tensors(arguments, split)
        theirs = Containers(arguments)
        ours = Containers(copies)
        result = self.call_as_it_is(copies)
        theirs.apply(ours.changes())
        for original, copy, writes in splits.values():
            if _writes(original, copy) != writes:
                original.copy_(copy)
        return result

    def call_as_it_is(self, arguments: Arguments, shares_generators: bool = True) -> Any:
        """Runs on the caller's own arguments. An outer call may have shared the generators."""
        fallback = self._fallback
        generators = rank_0s_generators(fallback.session.world, keep=not fallback.is_local)
        with (
            generators if shares_generators else nullcontext(),
            fallback.precision.applied(self._module, arguments),
            calling_from(Outer.FORWARD),
            naming_extensions(),
            replacing_dynamo_in_cond(plain_cond),
        ):
            return call_with(self._forward, arguments)

    def _given_layouts(
        self, arguments: Arguments, inputs: Mapping[Any, str]
    ) -> dict[trees.Path, Layout]:
        tensors, tree = trees.flatten(arguments, lossy=True)
        types = input_types(trees.unflatten(tree, tensors), self._session.state.mesh, inputs)
        return dict(zip(trees.paths(tree), map(layout_of, types), strict=True))

    def _split(self, tensor: torch.Tensor, given: Layout | None) -> torch.Tensor:
        """Returns an input on the ranks' device, by default split by rows as a program's is."""
        world = self._session.world
        if isinstance(tensor, LiveTensor) or tensor.layout != torch.strided:
            return tensor
        layout = given or default_layout(self._session.state.mesh, tuple(tensor.shape))
        if not layout.split_axes:
            return sent_to(world.device, tensor)
        split = as_tensor(shards_in(tensor, layout, world).clone())
        if tensor.requires_grad:  # adding zero leads the gradient back to the original
            return split + sent_to(world.device, tensor - tensor.detach())
        return split

    def shard_gradients(self) -> None:
        """Has each gradient take its layout as soon as it is made, so that ZeRO saves memory."""
        for name, parameter in self._session.live.tensors.items():
            if parameter.requires_grad:
                node = torch.autograd.graph.get_gradient_edge(parameter).node
                if self._hooked.get(name) is not node:
                    self._hooked[name] = node
                    node.register_prehook(_PlaceGradient(self._session, name))


def _lies_in(ref: Ref, layout: Layout, on_host: bool) -> bool:
    best = ref.storage.best
    return not ref.views and best.layout == layout and (best.is_on_host or not on_host)


def _writes(original: torch.Tensor, copy: torch.Tensor) -> int:
    """Returns how often a copy has been written, or 0 if it keeps no count or is no copy."""
    is_counted = isinstance(copy, LiveTensor) or not copy.is_inference()
    return version_of(copy)() if copy is not original and is_counted else 0


class _PlaceGradient:
    """A hook that gives one parameter's gradient the layout of its update, and may offload it."""

    def __init__(self, session: ModelSession, name: str) -> None:
        self._state = session.state
        self._world = session.world
        self._name = name

    def __call__(self, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        (gradient,) = gradients
        if gradient is None or self._name not in self._state.entries:
            return gradients
        is_unsettled = isinstance(gradient, LiveTensor) and ref_of(gradient).storage.unsettled
        creates_graph = torch.is_grad_enabled()
        if is_unsettled or creates_graph:
            return gradients
        layout = self._state.update_layout(self._name)
        on_host = "optimizer" in self._state.offloaded
        if isinstance(gradient, LiveTensor) and _lies_in(ref_of(gradient), layout, on_host):
            return gradients  # as that from a part's program does
        shards = shards_in(gradient, layout, self._world)
        shards = shards.contiguous().offloaded() if on_host else shards.clone()
        return (live(Ref.to_all_of(Storage([shards], gradient.dtype))),)
