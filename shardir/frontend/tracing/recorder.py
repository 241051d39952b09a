"""Runs PyTorch code on tensors that have no data, and records what it computes.

`make_fx` does the same through three stacked dispatch modes. This is one mode, and its shape
inference is cached by signature, so a repeated layer costs little.
"""

# `Traced` overrides methods of `Tensor` whose stubs are narrower than what torch calls them with.
# pyright: reportIncompatibleMethodOverride=false, reportIncompatibleVariableOverride=false

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NoReturn, cast

import torch

from shardir.dialects.dist.origin import Origin
from shardir.dialects.sizes import Symbolic
from shardir.frontend.tracing import masked_writes
from shardir.frontend.tracing.assertions import Assertions
from shardir.frontend.tracing.builder import TapeBuilder
from shardir.frontend.tracing.devices import ABOUT_MEMORY, HOST, device_of_results, without_devices
from shardir.frontend.tracing.masked_rows import MaskedRows
from shardir.frontend.tracing.random_order import RandomOrder
from shardir.frontend.tracing.readings import Reading
from shardir.frontend.tracing.shapes import infer
from shardir.frontend.tracing.sources import error_here, kernel_error_here, position_here
from shardir.frontend.tracing.tape import (
    RecordedCall,
    Value,
    aten,
    evaluate,
    flat,
    substitute,
    symbols_behind,
)
from shardir.frontend.tracing.traced_storage import TracedStorage, TracedView
from shardir.interop.assumptions import fixed, is_symbolic_trace
from shardir.interop.private import fake_tensors
from shardir.interop.private import tracing as internals
from shardir.interop.private.autograd import is_in_backward
from shardir.interop.private.checks import ASYNC_ASSERTIONS, LINALG_CHECK
from shardir.interop.private.op_schemas import OpOverload, is_composite, schema_of
from shardir.interop.private.sym_nodes import SYMBOLIC_TYPES, from_torch, to_torch
from shardir.interop.private.tensor_meta import Meta
from shardir.support.errors import ShardirError

_AS_COPIES = {
    aten._conj.default: aten.conj_physical.default,
    aten._neg_view.default: aten.neg.default,
}
"""The views that only set a flag on their result, each with the op that computes the same."""
_DEPENDS_ON_VALUES = (
    "a branch, a shape or a Python value depends on a tensor's values, but the model's Python "
    "runs only once"
)
_BRANCH_ADVICE = (
    "compute both sides and choose with torch.where, or mask in place of selecting. To log a "
    "value, store the tensor, and call item() or numpy() after the step"
)
_EXPERTS_ADVICE = (
    'use experts with static shapes, such as transformers\' experts_implementation="grouped_mm"'
)


class Traced(torch.Tensor):
    """A tensor with a shape and a history, but no data."""

    __torch_function__ = internals.NO_TORCH_FUNCTION  # pyright: ignore

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(internals.holds_tensors, types)):
            return NotImplemented
        kwargs = kwargs or {}
        items = flat([*args, *kwargs.values()])
        first = next(item for item in items if isinstance(item, Traced))
        return recorder_of(first).dispatch(func, args, kwargs)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Records `x[mask] = value` with ops whose gradients have shapes that are known."""
        if isinstance(value, MaskedRows):
            result = value.written_to(self, index)
        else:
            result = masked_writes.assigned(self, index, value, recorder_of(self).require)
        if result is None:
            super().__setitem__(index, value)
        else:
            self.copy_(result)

    def masked_scatter(self, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        result = masked_writes.scattered(self, mask, source, recorder_of(self).require)
        return super().masked_scatter(mask, source) if result is None else result

    def masked_scatter_(self, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        return self.copy_(self.masked_scatter(mask, source))

    def __bool__(self) -> bool:
        truth = recorder_of(self).asserted_truth(self, sys._getframe(1))
        return super().__bool__() if truth is None else truth

    def item(self) -> Any:
        truth = recorder_of(self).asserted_truth(self, sys._getframe(1), in_call=True)
        return super().item() if truth is None else truth

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        recorder_of(self).assign_data(self, value)

    def tolist(self) -> Any:
        return recorder_of(self).contents([self])[0].tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Returns a read-only copy, since a program could not repeat a write to it."""
        with internals.untraced():
            array = recorder_of(self).contents([self])[0].clone().numpy(force=force)
        array.flags.writeable = False
        storage_of(self).arrays += (weakref.ref(array),)
        return array

    def data_ptr(self, *_: object, **__: object) -> NoReturn:
        recorder_of(self).refuse(kernel_error_here())

    const_data_ptr = __dlpack__ = storage = data_ptr

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ShardirError(
            "a tensor that lazy_init made has no data to save; use step.save or "
            "step.full_state_dict"
        )

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"


def storage_of(tensor: torch.Tensor) -> TracedStorage:
    """Returns the record of a traced tensor's memory, which all its views share."""
    return vars(internals.own_storage(tensor))["memory"]


def recorder_of(tensor: torch.Tensor) -> Recorder:
    return cast(Recorder, storage_of(tensor).builder)


def value_of(tensor: Traced) -> Value:
    """Returns the value that a traced tensor holds now."""
    return storage_of(tensor).read(Meta.of(tensor))


class Recorder(TapeBuilder):
    """Takes ops on tensors from torch's dispatcher, and records them as calls on values.

    It handles those that write to none of their arguments. `Functionalizer` adds the others.
    """

    def __init__(
        self, origin: Callable[[], Origin | None] = lambda: None, device: torch.device = HOST
    ) -> None:
        super().__init__(origin)
        self.device = device
        """Where the inputs say that they are."""
        self.draws = RandomOrder()
        self.assertions = Assertions(self)
        self.inputs: list[Value] = []
        self.proxies: dict[int, torch.Tensor] = {}
        """The traced tensor to read in place of a real one that the code holds, by its `id`."""
        self.captured: dict[int, tuple[torch.Tensor, Value]] = {}
        """Each real tensor that the code has read, with its value, by its `id`."""
        self.outlives: Callable[[torch.Tensor], bool] = lambda _: False
        """Tells whether a captured tensor was there before and stays, so it needs no copy."""
        self.is_in_outside_array: Callable[[torch.Tensor], bool] = lambda _: False
        """Tells whether a new tensor shares memory with an array that was there before."""
        self.readings: list[Reading] | None = []
        """What Python has seen of tensors that depend on symbols. None if it may see none."""
        self.refusal: ShardirError | None = None
        """The first error, kept in case the traced code swallows it."""
        self.observer: Callable[[OpOverload, Sequence[Any], dict[str, Any]], None] | None = None
        """Is shown each op before it is recorded."""
        self.is_refused_at_mask = False
        """Whether the first refusal was that of an `x[mask]`: see `masked_reads.py`."""

    def recording(self) -> internals.Interceptor:
        """Returns a context in which all ops come here, even those with no traced argument."""
        return internals.Interceptor(self.dispatch)

    def close(self) -> None:
        """Lets go of all that may lead to a traced tensor, once the recording has ended.

        Those tensors hold the recorder through C++, where the garbage collector sees no cycle.
        """
        self.proxies.clear()
        self.captured.clear()
        self.origin = lambda: None  # it has the model, whose traces keep traced tensors
        self.observer = None
        self.refusal = None  # its traceback has the callers' frames

    def refuse(self, error: ShardirError) -> NoReturn:
        """Raises the first refusal of this recording, which is `error` if there was none."""
        self.refusal = self.refusal or error
        raise self.refusal

    def input(self, meta: Meta, device: torch.device | None = None) -> Traced:
        """Returns a tensor for a new input of the tape."""
        self.inputs.append(Value(meta, varies=True))
        return self.wrap(self.inputs[-1], device or self.device)

    def wrap(self, value: Value, device: torch.device, *, borrowed: bool = False) -> Traced:
        """Returns a tensor that holds `value` in a new storage. A `borrowed` one is read-only."""
        tensor = internals.wrapper_tensor(Traced, value.meta, device)
        internals.forbid_raw_access(tensor)
        memory = TracedStorage(self, value.meta, value, borrowed=borrowed)
        vars(internals.own_storage(tensor))["memory"] = memory
        return tensor

    def device_for(self, *args: Any, **kwargs: Any) -> torch.device:
        """Returns the device of the results of a call with these arguments."""
        return device_of_results(self.device, args, kwargs)

    def assign_data(self, tensor: Traced, value: torch.Tensor) -> None:
        """Does `tensor.data = value`."""
        cast(Any, torch.Tensor.data).__set__(tensor, value)

    def owns(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, Traced) and recorder_of(tensor) is self

    def read(self, tensor: torch.Tensor) -> Value:
        """Returns the value of any tensor. One that this recorder did not make is captured."""
        if isinstance(tensor, Traced) and (memory := storage_of(tensor)).builder is self:
            return memory.read(Meta.of(tensor))
        if id(tensor) in self.proxies:
            value = self.read(self.proxies[id(tensor)])
            self.captured[id(tensor)] = tensor, value
            return self.cast(value, tensor.dtype)
        if id(tensor) not in self.captured:
            data = _data_of(tensor, self.outlives(tensor))
            self.captured[id(tensor)] = tensor, Value(Meta.of(tensor), data=data)
        return self.captured[id(tensor)][1]

    def has_no_values(self, tensor: object) -> bool:
        """Returns whether `tensor` is one whose values are known only when the step runs."""
        return isinstance(tensor, torch.Tensor) and self._is_unknown(self.read(tensor))

    def _is_unknown(self, value: Value) -> bool:
        # Each step draws anew. An initializer, which has no inputs, draws only once.
        is_drawn_anew = bool(self.inputs) and value.last_draw >= 0
        if value.varies or is_drawn_anew:
            return True
        return self.readings is None and bool(symbols_behind([value]))

    def require(self, condition: torch.Tensor, message: str) -> bool:
        """Has each step raise unless `condition` holds, and returns whether it can.

        It cannot if ranks may differ in that, or in an initializer, which has no steps.
        """
        value = self.read(condition)
        is_possible = bool(self.inputs) and not value.manual
        if is_possible:
            self.assertions.add(value, message=message)
        return is_possible

    def asserted_truth(self, tensor: Traced, frame: FrameType, in_call: bool = False) -> Any:
        """Returns the truth of an unknown value that `frame` tests only to raise, and else None."""
        is_one_value = all(size == 1 for size in Meta.of(tensor).shape)
        if not is_one_value or not self.has_no_values(tensor):
            return None
        return self.assertions.truth_of(self.read(tensor), frame, in_call)

    def contents(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Computes the data of tensors for Python to read. Refuses if it may differ by step."""
        values = list(map(self.read, tensors))
        if any(map(self._is_unknown, values)):
            self.refuse(self.depends_on_values())
        tensors = evaluate(values)
        if self.readings is not None and is_symbolic_trace() and symbols_behind(values):
            with internals.untraced():
                seen = [tensor.clone() for tensor in tensors]
            self.readings.append(Reading(values, seen, position_here()))
        return tensors

    def depends_on_values(self) -> ShardirError:
        """Returns the error for the user's line that is running, which needs a tensor's values."""
        origin = self.origin()
        in_experts = origin and origin.module.endswith("experts")
        advice = _EXPERTS_ADVICE if in_experts else _BRANCH_ADVICE
        return error_here(f"{_DEPENDS_ON_VALUES}; {advice}")

    def blank(self, meta: Meta, device: torch.device = HOST) -> torch.Tensor:
        """Returns an uninitialized tensor, to be the operand of a random fill.

        A fill depends only on its operand's strides, which decide which element gets which number.
        """
        empty = self.emit(aten.empty_strided.default, meta.shape, meta.stride, dtype=meta.dtype)
        return self.wrap(empty, device)

    def dispatch(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Records one op from torch's dispatcher, and returns its results as traced tensors."""
        if not isinstance(op, OpOverload):
            raise error_here(
                f"the higher-order op {op} is not supported; write it with plain tensor ops"
            )
        if schema_of(op).is_view and is_composite(op):
            # Only a wrapper's own code, below autograd, gets here with `contiguous` or `reshape`.
            # They may copy, whatever their schemas say.
            with self.recording():
                return op.decompose(*args, **kwargs)
        if is_symbolic_trace():
            args, kwargs = substitute([args, kwargs], SYMBOLIC_TYPES, from_torch)
        if op.namespace == "profiler":  # a `record_function`, which marks no part of the program
            with internals.untraced():
                return op(*args, **kwargs)
        if op in ABOUT_MEMORY:
            return ABOUT_MEMORY[op](args[0])
        if op in ASYNC_ASSERTIONS:
            self.require(args[0], args[1] if args[1:] else "")
            return None
        if op is LINALG_CHECK:
            return self._check_factorization(*args, **kwargs)
        if self.observer:
            self.observer(op, args, kwargs)
        try:
            return self.run(op, args, kwargs)
        except fake_tensors.VALUE_DEPENDENT:
            return self._run_now(op, args, kwargs)
        except fake_tensors.UNSUPPORTED:
            raise error_here(
                f"{op} cannot be traced; give it a torch.library.register_fake"
            ) from None

    def _check_factorization(self, codes: torch.Tensor, name: str, **options: Any) -> None:
        """Keeps the check with which `cholesky`, `inv` and their kin refuse a matrix."""
        if not self.inputs or is_in_backward():  # whose matrices the forward pass has checked
            return
        found = self.read(codes)
        if not (self._is_unknown(found) and self.assertions.add_for_factorization(found, name)):
            (known,) = self.contents([codes])
            with internals.untraced():
                LINALG_CHECK(known, name, **options)

    def run(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if schema_of(op).is_view and op not in _AS_COPIES:
            return self.view(op, args, kwargs)
        if op in _AS_COPIES and not isinstance(args[0], torch.Tensor):
            # Autograd conjugates numbers too.
            args = [self.compute(aten.scalar_tensor.default, args, {"dtype": torch.complex128})]
        return self.compute(_AS_COPIES.get(op, op), args, kwargs)

    def compute(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], generator: Any = None
    ) -> Any:
        """Records a call that is no view and writes nothing. Each result gets a new storage."""
        if kwargs.get("generator") is not None:
            generator = kwargs["generator"]
            kwargs = {**kwargs, "generator": None}
        device = device_of_results(self.device, args, kwargs)
        args, kwargs = without_devices(op, args, kwargs)
        metas = infer(op, args, kwargs)
        if schema_of(op).is_random and schema_of(op).name.endswith("_like"):
            args = (self.blank(metas), *args[1:])
        operands = substitute(args, torch.Tensor, self.read)
        keywords = substitute(kwargs, torch.Tensor, self.read)
        if type(metas) is Meta and metas.dtype == torch.get_default_dtype():
            operands, keywords = self._with_dtype_spelled(op, operands, keywords, metas.dtype)
        call = self.record(op, operands, keywords, flat(metas))
        if schema_of(op).is_random:
            call = self._place_draw(call, generator, device)
        values = filter(None, call.results)
        results = substitute(metas, Meta, lambda _: self.wrap(next(values), device))
        if type(metas) is not Meta:
            results = substitute(results, Symbolic, to_torch)
        return tuple(results) if len(schema_of(op).returns) > 1 else results

    def view(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Records a call whose results share the storage of its first argument."""
        base, *rest = args
        if op is aten.lift_fresh.default:  # `torch.tensor` or the like has made `base` with data
            value = self.read(base)
            return self.wrap(value, self.device_for(base), borrowed=self.is_in_outside_array(base))
        if not self.owns(base):
            base = self._stand_in_for(base)
        metas = infer(op, args, kwargs)
        memory = storage_of(base)
        parent = Meta.of(base)
        results = metas if type(metas) is list else [metas]
        if type(metas) is list:  # one call gives all parts, which else would each record their own
            parts = self.record(op, (memory.read(parent), *rest), kwargs, results).results
            values = {meta: part for meta, part in zip(results, parts, strict=True) if part}
            memory.values = values | memory.values
        for index in range(len(results)):
            memory.add_view(TracedView(parent, op, tuple(rest), kwargs, index, results))
        return substitute(
            metas, Meta, lambda meta: internals.wrapper_tensor(Traced, meta, base.device, base)
        )

    def _stand_in_for(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a traced tensor with the value and the geometry of one from outside."""
        proxy = self.proxies.get(id(tensor))
        value = self.read(tensor)
        if proxy is not None and Meta.of(proxy) == Meta.of(tensor):
            return proxy
        return self.wrap(_seen_as(value, tensor, self), self.device_for(tensor), borrowed=True)

    def _place_draw(
        self, call: RecordedCall, generator: torch.Generator | None, device: torch.device
    ) -> RecordedCall:
        if generator is None:
            return self.draws.place_on_default(call, device)
        return self.draws.place(call, generator)

    def _with_dtype_spelled(
        self, op: OpOverload, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype
    ) -> Any:
        """Returns arguments that give `dtype` whatever torch's default is when the call runs."""
        dtypes = [item.meta.dtype for item in args if type(item) is Value]
        if any(each.is_floating_point or each.is_complex for each in dtypes):
            return args, kwargs
        if "device" in kwargs:
            return args, {**kwargs, "dtype": dtype}
        if dtype != torch.float32 and torch.Tag.pointwise in op.tags:
            args = substitute(args, Value, lambda value: self.cast(value, dtype))
        return args, kwargs

    def _run_now(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs a call whose result's shape depends on values, if those are alike at every step."""
        if op is aten.index.Tensor:
            # Only the masks must be known. The tensor that they index stays traced.
            tensor, indices = args
            places = []
            for index in indices:
                places += self._places(index) if _is_mask(index) else [index]
            return self.compute(op, (tensor, places), {})
        device = device_of_results(self.device, args, kwargs)
        args, kwargs = without_devices(op, args, kwargs)
        operands, keywords = substitute(
            [args, kwargs], torch.Tensor, lambda tensor: self.contents([tensor])[0]
        )
        with internals.untraced():
            results = op(
                *substitute(operands, Symbolic, fixed), **substitute(keywords, Symbolic, fixed)
            )
        results = substitute(
            results, torch.Tensor, lambda tensor: self.wrap(self.read(tensor), device)
        )
        return tuple(results) if len(schema_of(op).returns) > 1 else results

    def _places(self, mask: torch.Tensor) -> Sequence[torch.Tensor]:
        self.is_refused_at_mask |= self.refusal is None and self.has_no_values(mask)
        return self.contents([mask])[0].nonzero(as_tuple=True)


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _seen_as(value: Value, tensor: torch.Tensor, recorder: Recorder) -> Value:
    """Returns `value` with the geometry of `tensor`."""
    alias = recorder.record(aten.alias.default, (value,), {}, [Meta.of(tensor)])
    return alias.results[0] or value


def _data_of(tensor: torch.Tensor, outlives: bool) -> torch.Tensor:
    """Returns the data of a tensor that the traced code did not make, copied unless it
    `outlives`.
    """
    if isinstance(tensor, Traced):
        return recorder_of(tensor).contents([tensor])[0]
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
        raise error_here(
            "the model uses a sparse, quantized or meta tensor that is no parameter or buffer"
        )
    with internals.untraced():
        return tensor if outlives else internals.ordinary(tensor).clone()
