"""Casts the inputs and buffers of an uncompiled call to the low precision, where a trace would.

A trace looks ahead, and rounds just the inputs that feed a layer: a loss's targets and a running
average keep their digits. Op by op nothing is known ahead, so all of them stay wide until a layer
takes something that came from them.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardir.interop import trees

_PRODUCTS = frozenset({"matmul", "bmm", "baddbmm", "einsum", "scaled_dot_product_attention"})
"""These count as layers even between two activations."""
_TAKE_ANY_DTYPES = frozenset({"to", "copy_", "grad", "backward", "__set__", "broadcast_tensors"})


class MixedDtypes(TorchFunctionMode):
    """Gives an op one dtype where its operands have both the `low` one and a wider one."""

    def __init__(self, low: torch.dtype, weights: Iterable[torch.Tensor], entries: object) -> None:
        """`entries` holds the call's arguments and the model's buffers."""
        super().__init__()
        self._low = low
        self._is_paused = False
        self._weights = WeakIdKeyDictionary(dict.fromkeys(weights, True))
        """The parameters, and what is computed from them alone."""
        self._sources = WeakIdKeyDictionary(
            {entry: frozenset([id(entry)]) for entry in trees.tensors_in(entries)}
        )
        """For each wide tensor, the entries that it came from."""
        self._rounded_entries: set[int] = set()
        """The entries that some layer has taken, and that a trace would therefore have rounded."""

    @contextmanager
    def paused(self) -> Generator[None]:
        """Lets all ops of the block pass unchanged."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def note_rounded(self, tensors: Iterable[torch.Tensor]) -> None:
        """Learns that a layer has taken these tensors while the mode was paused."""
        self._rounded_entries.update(*map(self._sources_of, tensors))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        operands = trees.tensors_in([args, kwargs])
        name = getattr(func, "__name__", "")
        if self._are_mixed(operands) and name not in _TAKE_ANY_DTYPES and not name.endswith("_as"):
            args, kwargs = self._with_one_dtype(name, operands, (args, kwargs))
        result = func(*args, **kwargs)
        self._note(operands, trees.tensors_in(result))
        return result

    def _sources_of(self, tensor: torch.Tensor) -> frozenset[int]:
        return self._sources.get(tensor) or frozenset()

    def _is_wide(self, tensor: torch.Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype.itemsize > self._low.itemsize

    def _are_mixed(self, operands: Sequence[torch.Tensor]) -> bool:
        """Returns whether an op has low and wide operands. Wide scalars do not count."""
        has_low = any(operand.dtype == self._low for operand in operands)
        return has_low and any(self._is_wide(operand) and operand.ndim for operand in operands)

    def _with_one_dtype(self, name: str, operands: Sequence[torch.Tensor], arguments: Any) -> Any:
        """Returns the arguments, cast as a trace would have had them."""
        wide = list(filter(self._is_wide, operands))
        if _is_in_place(name):
            if _promotes_dtypes(name):
                return arguments
            return _cast(arguments, operands, operands[0].dtype)
        if name.endswith(("batch_norm", "instance_norm")):
            # Their running statistics are written, and may be wider.
            self._rounded_entries.update(self._sources_of(operands[0]))
            arguments = _cast(arguments, operands[1:], wide[-1].dtype)
            return _cast(arguments, operands[:1], self._low)
        if self._is_layer(name, operands):
            self._rounded_entries.update(*map(self._sources_of, wide))
            return _cast(arguments, wide, self._low)
        if all(self._rounded_entries & self._sources_of(operand) for operand in wide):
            return _cast(arguments, wide, self._low)
        return arguments if _promotes_dtypes(name) else _cast(arguments, operands, wide[0].dtype)

    def _is_layer(self, name: str, operands: Sequence[torch.Tensor]) -> bool:
        """Returns whether an op is a product, or applies a weight as a convolution or norm does."""
        has_weight = any(operand in self._weights and operand.ndim for operand in operands)
        return name in _PRODUCTS or (has_weight and not _promotes_dtypes(name))

    def _note(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        """Records whether an op's results are weights, or else which entries they came from."""
        if not results:
            return
        is_weight = bool(operands) and all(operand in self._weights for operand in operands)
        sources = frozenset().union(*(self._sources_of(x) for x in operands if self._is_wide(x)))
        for result in results:
            if is_weight and result.dtype == self._low:
                self._weights[result] = True
            elif sources and self._is_wide(result):
                self._sources[result] = sources


def _cast(arguments: Any, chosen: Sequence[torch.Tensor], dtype: torch.dtype) -> Any:
    """Returns the arguments with those of the `chosen` that hold floats in `dtype`."""
    ids = {
        id(tensor) for tensor in chosen if tensor.is_floating_point() and dtype.is_floating_point
    }
    return trees.map_tensors(
        arguments, lambda _, tensor: tensor.to(dtype) if id(tensor) in ids else tensor
    )


def _is_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


@cache
def _promotes_dtypes(name: str) -> bool:
    """Returns whether an op promotes its operands by itself."""
    if name.strip("_") == "lerp":  # it is pointwise, but does not
        return False
    packet = getattr(torch.ops.aten, name.strip("_"), None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)
