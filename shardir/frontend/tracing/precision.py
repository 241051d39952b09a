"""Decides which inputs and buffers `precision=` rounds.

Parameters are in low precision. Any other floating-point tensor is rounded where it enters the
model. Such an entry is a buffer, or an argument of the outermost module that is called. What
`loss=` reads for itself is therefore never rounded.

Some entries feed no layer, such as the targets of a loss that the model computes itself. The first
trace finds these, and the buffers that the model writes. A second trace leaves them in their own
dtype.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shardir.dialects.dist.origin import Origin
from shardir.frontend.tracing.mutation import Functionalizer
from shardir.frontend.tracing.tape import RecordedCall, Value, aten, flat, needed, substitute
from shardir.interop import trees
from shardir.interop.private import tracing as internals
from shardir.interop.private.op_schemas import OpOverload, schema_of


class MixedPrecisionRecorder(Functionalizer):
    """Rounds each entry not named in `kept`, and casts where an unrounded tensor meets others."""

    def __init__(
        self,
        origin: Callable[[], Origin],
        device: torch.device,
        precision: torch.dtype,
        kept: Collection[str],
    ) -> None:
        super().__init__(origin, device)
        self.precision = precision
        self._kept = kept
        self.from_parameters: set[Value] = set()
        """The values that depend on a parameter."""
        self.from_batch: set[Value] = set()
        """The values that depend on the batch."""
        self.unrounded: set[Value] = set()
        """Inputs and buffers in their own dtype, and the wide results of ops on them."""
        self._entries: dict[Value, tuple[str, Value]] = {}
        """For each rounded value, its entry's name and the value before rounding."""
        self._layer_nodes: set[int] = set()
        """The autograd nodes of the layers that were given an unrounded tensor."""

    def is_wide(self, dtype: torch.dtype) -> bool:
        """Returns whether a tensor of this dtype would be rounded."""
        return dtype.is_floating_point and dtype != self.precision

    def enter(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the entry called `name` as the model sees it: rounded, unless it is kept."""
        if not self.is_wide(tensor.dtype):
            return tensor
        if name in self._kept:
            self.unrounded.add(self.read(tensor))
            return tensor
        with self.recording():
            rounded = tensor.to(self.precision)
        self._entries[self.read(rounded)] = name, self.read(tensor)
        return rounded

    @contextmanager
    def rounding_arguments(self, model: torch.nn.Module) -> Generator[None]:
        """Rounds the arguments of each module that is called from outside the model."""
        names = {module: name or "model" for name, module in model.named_modules()}
        running: list[torch.nn.Module] = []
        called_from_outside: set[torch.nn.Module] = set()

        def before(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
            # In the backward pass, a checkpoint calls inner modules with nothing around them.
            if not running and internals.running_autograd_node() is None:
                called_from_outside.add(module)
            running.append(module)
            if len(running) > 1 or module not in called_from_outside:
                return None

            def enter(path: Sequence[object], tensor: torch.Tensor) -> torch.Tensor:
                return self.enter(_argument_name(names[module], path), tensor)

            return trees.map_tensors(args, enter), trees.map_tensors(kwargs, enter)

        def after(*_: object) -> None:
            running.pop()

        with ExitStack() as hooks:
            for module in names:
                hooks.enter_context(
                    module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(after, always_call=True))
            yield

    def entries_that_feed_no_layer(self, results: Iterable[Value]) -> set[str]:
        """Returns the entries that `results` use in rounded form, but not through a layer."""
        calls = needed(results)
        layers = [call for call in calls if self._is_layer(call.op, call.operands)]
        feeding = needed(value for layer in layers for value in layer.operands)
        return self._entries_made_by(calls) - self._entries_made_by(feeding)

    def rounded_among(self, inputs: Sequence[Value], results: Iterable[Value]) -> tuple[int, ...]:
        """Returns the positions of the `inputs` that `results` use in rounded form."""
        casts = (call for call in needed(results) if call.op is aten._to_copy.default)
        rounded = set()
        for call in casts:
            value = call.operands[0]
            while value.call and schema_of(value.call.op).is_view:
                value = value.call.operands[0]
            if call.kwargs.get("dtype") == self.precision:
                rounded.add(value)
        return tuple(index for index, value in enumerate(inputs) if value in rounded)

    def record(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any]
    ) -> RecordedCall:
        call = super().record(op, args, kwargs, results)
        values = list(filter(None, call.results))
        for marked in (self.from_parameters, self.from_batch):
            if not marked.isdisjoint(call.operands):
                marked.update(values)
        if not self.unrounded.isdisjoint(call.operands):
            self.unrounded.update(value for value in values if self.is_wide(value.meta.dtype))
        return call

    def compute(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], generator: Any = None
    ) -> Any:
        if op is aten._to_copy.default and kwargs.get("dtype") in (torch.float32, torch.float64):
            # A model that asks for fp32, as rotary embeddings do, gets the entry's own digits.
            if original := self._before_rounding(self.read(args[0])):
                args = [self.wrap(original, args[0].device)]
        elif self.unrounded:
            args = self._with_one_dtype(op, args)
        return super().compute(op, args, kwargs, generator)

    def _with_one_dtype(self, op: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
        """Returns the arguments cast to one dtype, as most kernels need, if any is unrounded.

        A layer and its gradient take the low dtype, and any other op the wide one.
        """
        operands = [self.read(item) for item in flat(args) if isinstance(item, torch.Tensor)]
        wide = [value for value in operands if value in self.unrounded]
        if not wide:
            return args
        if torch.Tag.pointwise in op.tags and not any(value.meta.shape for value in wide):
            return args  # a tensor with no dims does not promote the others
        # Batch norm's vectors may be wider than its input.
        is_batch_norm = "batch_norm" in schema_of(op).name
        node = internals.running_autograd_node()
        is_low = self._is_layer(op, operands) or node in self._layer_nodes
        if is_low and node is None:
            self._layer_nodes.add(internals.newest_autograd_node())
        dtype = self.precision if is_low and not is_batch_norm else wide[0].meta.dtype

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            value = self.read(tensor)
            is_rounding = dtype == self.precision
            differs = value in wide if is_rounding else tensor.dtype == self.precision
            if not differs or (is_batch_norm and tensor.ndim > 1):
                return tensor
            return self.wrap(self.cast(value, dtype), self.device_for(tensor))

        return substitute(args, torch.Tensor, convert)

    def _is_layer(self, op: OpOverload, operands: Sequence[Value]) -> bool:
        """Returns whether a call applies a weight to other tensors, as a product or a norm does."""
        if torch.Tag.pointwise in op.tags or len(operands) < 2:
            return False
        return any(
            value in self.from_parameters and value not in self.from_batch and value.meta.shape
            for value in operands
        )

    def _before_rounding(self, value: Value) -> Value | None:
        """Returns the unrounded form of an entry or of a view of one, and else None."""
        if value in self._entries:
            return self._entries[value][1]
        call = value.call
        if call is None or not schema_of(call.op).is_view:
            return None
        if call.operands[0].meta.dtype != value.meta.dtype:  # the view reinterprets the bits
            return None
        if (source := self._before_rounding(call.operands[0])) is None:
            return None
        metas = [
            result and result.meta._replace(dtype=source.meta.dtype) for result in call.results
        ]
        wide_view = self.record(call.op, (source, *call.args[1:]), call.kwargs, metas)
        return wide_view.results[call.results.index(value)]

    def _entries_made_by(self, calls: Iterable[RecordedCall]) -> set[str]:
        return {
            self._entries[value][0]
            for call in calls
            for value in call.results
            if value in self._entries
        }


def _argument_name(module: str, path: Sequence[object]) -> str:
    return f"argument {'.'.join(map(str, path))} of {module}"
