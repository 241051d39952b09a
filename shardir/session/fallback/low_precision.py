"""`precision=` for Python that runs op by op: the model sees its parameters in the low type."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from shardir.eager.live.storage import Ref, Storage
from shardir.eager.live.tensor import LiveTensor, live, ref_of
from shardir.eager.state.live_state import LiveState
from shardir.interop.private.autograd import without_saved_tensors_hooks
from shardir.interop.private.tracing import mark_as_parameter, tables_of
from shardir.session.fallback.mixed_dtypes import MixedDtypes


class _Swap(NamedTuple):
    """One place in a module where a rounded parameter stands in for the model's own."""

    table: dict[str, Any]
    key: str
    parameter: torch.Tensor
    rounded: torch.Tensor
    ref: Ref | None
    """What the rounded one referred to at first. Assigning to its `.data` changes that."""


class LowPrecision:
    """Puts rounded parameters into a model's modules for the length of a call.

    There is one for each distributed model, since its calls and those of its submodules nest.
    """

    def __init__(self, state: LiveState, dtype: torch.dtype | None) -> None:
        self._state = state
        self.dtype = dtype
        self._swaps: list[_Swap] = []
        self._mode: MixedDtypes | None = None
        self._paused: list[MixedDtypes] = []

    @property
    def is_applied(self) -> bool:
        return self._mode is not None

    @contextmanager
    def applied(self, module: torch.nn.Module, arguments: object) -> Generator[None]:
        """Has `module` compute in the low type in the block, which calls it with `arguments`."""
        if self.dtype is None or self._mode:
            yield
            return
        self._swaps = self._swaps_for(module, self.dtype)
        weights = [swap.rounded for swap in self._swaps]
        self._mode = MixedDtypes(self.dtype, weights, [arguments, list(module.buffers())])
        try:
            self._put_in()
            with self._mode:
                yield
        finally:
            self._take_out()
            self._swaps = []
            self._mode = None

    @contextmanager
    def suspended(self) -> Generator[None]:
        """Gives the model its own parameters back, for a compiled call inside an op-by-op one."""
        mode = self._mode
        swaps = self._swaps
        if mode is None:
            yield
            return
        self._paused.append(mode)
        try:
            with mode.paused():
                self._take_out()
                self._mode = None
                yield
        finally:
            self._mode = self._paused.pop()
            self._swaps = swaps
            self._put_in()

    def note_rounded(self, tensors: Sequence[torch.Tensor]) -> None:
        """Tells the suspended calls that a program has rounded these tensors for its layers."""
        for mode in self._paused:
            mode.note_rounded(tensors)

    def _swaps_for(self, module: torch.nn.Module, dtype: torch.dtype) -> list[_Swap]:
        tables = [tables_of(each)[0] for each in module.modules()]
        places = [
            (table, key, own) for table in tables for key, own in table.items() if own is not None
        ]
        packed = {id(part.weight) for part in self._state.quantized_parts.values()}
        floats = {id(own): own for _, _, own in places if own.is_floating_point()}
        floats = {key: own for key, own in floats.items() if key not in packed}
        rounded = {key: self._rounded(parameter, dtype) for key, parameter in floats.items()}
        return [
            _Swap(table, key, own, rounded[id(own)], _ref_if_live(rounded[id(own)]))
            for table, key, own in places
            if id(own) in rounded
        ]

    def _rounded(self, parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Returns what the model sees of a parameter. A trained narrow one first gets a master."""
        name = self._state.names.get(id(parameter))
        if name is None:  # `functional_call` has put it there
            return parameter.to(dtype)
        is_narrow = ref_of(parameter).storage.precise_dtype.itemsize < torch.float32.itemsize
        if parameter.requires_grad and is_narrow:
            self._state.add_master(name)
        if parameter.dtype == dtype:
            return parameter
        # A checkpoint must see the same saves when it calls a submodule again.
        with without_saved_tensors_hooks():
            rounded: Any = _Rounded.apply(parameter, dtype)
        mark_as_parameter(rounded)
        return rounded

    def _put_in(self) -> None:
        for table, key, parameter, rounded, ref in self._swaps:
            if table.get(key) is parameter:
                table[key] = rounded
            if ref and rounded is not parameter and id(parameter) in self._state.names:
                # A compile may have moved the state.
                ref.storage.copies = ref_of(parameter).storage.copies

    def _take_out(self) -> None:
        for table, key, parameter, rounded, ref in self._swaps:
            if table.get(key) is rounded:
                table[key] = parameter
            # The model has assigned to the rounded one's `.data`.
            if rounded is not parameter and _ref_if_live(rounded) is not ref:
                parameter.data = rounded.detach().to(parameter.dtype)


def _ref_if_live(tensor: torch.Tensor) -> Ref | None:
    return ref_of(tensor) if isinstance(tensor, LiveTensor) else None


class _Rounded(torch.autograd.Function):
    """Reads a parameter's own shards in a narrower type.

    The result takes no memory, and a write to it reaches the master weight.
    """

    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        own = ref_of(parameter).storage
        narrow = Storage(own.copies, dtype)
        narrow.on_write = lambda write: own.write(own.best, write)
        ctx.save_for_backward(parameter)
        return live(Ref.to_all_of(narrow))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:  # pyright: ignore
        (parameter,) = ctx.saved_tensors  # which raises, as on one device, if it was updated since
        return gradient.to(parameter.dtype), None
