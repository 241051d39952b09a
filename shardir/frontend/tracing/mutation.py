"""Ops that write to their arguments, recorded as functional ones."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from shardir.frontend.tracing.devices import HOST
from shardir.frontend.tracing.recorder import Recorder, storage_of
from shardir.frontend.tracing.sources import error_here
from shardir.frontend.tracing.tape import aten, flat, named, unnamed
from shardir.interop.private import adapters
from shardir.interop.private import tracing as internals
from shardir.interop.private.op_schemas import OpOverload, schema_of
from shardir.interop.private.tensor_meta import Meta

_FILLS = frozenset(
    {
        "normal_",
        "uniform_",
        "bernoulli_",
        "random_",
        "exponential_",
        "cauchy_",
        "geometric_",
        "log_normal_",
    }
)
"""The random ops that overwrite their operand without reading it."""
_PLACEMENT = frozenset({"dtype", "layout", "device", "pin_memory"})
"""The arguments that a factory has, and that its `out=` form takes from the tensor."""


class Functionalizer(Recorder):
    """A recorder that also takes ops that write.

    Such an op becomes its functional form, whose result is the new value of the storage written to.
    """

    def run(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if schema_of(op).mutates or op is aten.native_batch_norm.default:
            return _run_mutating(self, op, args, kwargs)
        if op.namespace != "aten":
            # A program has all tensors on its device, so an adapter moves these back for the op.
            on_host = _on_host(self, op, args, kwargs)
            if on_host and adapters.can_adapt(op):
                op = adapters.adapter_of(op, on_host)
        return super().run(op, args, kwargs)


def _run_mutating(
    recorder: Recorder, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Records an op that writes to its arguments, and returns what the op itself would."""
    schema = schema_of(op)
    values = named(op, args, kwargs)
    if schema.name in ("native_batch_norm", "_native_batch_norm_legit"):
        return _batch_norm(recorder, values)
    if torch.Tag.inplace_view in op.tags or schema.name == "set_":
        return _change_geometry(recorder, op, args, kwargs)
    written = [values[argument.name] for argument in schema.arguments if argument.written]
    if schema.name in _FILLS:
        values["self"] = recorder.blank(Meta.of(args[0]), recorder.device_for(args[0]))
    if adapters.can_adapt(op):
        adapter = adapters.adapter_of(op, _on_host(recorder, op, args, kwargs))
        results = _present(recorder.compute(adapter, args, kwargs))
    elif (functional := functional_form(op)) is not None:
        positional, keywords = unnamed(functional, _placed(functional, values, written))
        results = flat(recorder.dispatch(functional, positional, keywords))
    else:
        raise error_here(
            f"{op} writes to its arguments and has no functional form; make it return new tensors"
        )
    # The functional form gives the op's own results, and then the new value of each target.
    targets = _present(written)
    fresh = results[: len(results) - len(targets)]
    for target, result in zip(targets, results[len(fresh) :], strict=True):
        write(recorder, target, result)
    returned = (*fresh, *written)[: len(schema.returns)]
    return returned if len(returned) > 1 else next(iter(returned), None)


def _present(tensors: Any) -> list[torch.Tensor]:
    return [tensor for tensor in flat(tensors) if tensor is not None]


def _on_host(
    recorder: Recorder, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[int, ...]:
    """Returns the positions of the arguments that are on the host in a step that runs on a GPU."""
    is_ours = op.namespace == "shardir" or op.namespace.startswith(adapters.PREFIX)
    if recorder.device == HOST or is_ours:
        return ()
    arguments = enumerate(map(flat, named(op, args, kwargs).values()))
    return tuple(
        at
        for at, items in arguments
        if any(isinstance(x, torch.Tensor) and x.is_cpu for x in items)
    )


def write(recorder: Recorder, target: torch.Tensor, result: torch.Tensor) -> None:
    """Records `target.copy_(result)`. Raises if a program could not repeat that write."""
    proxy = recorder.proxies.get(id(target), target)
    if not recorder.owns(proxy) or (memory := storage_of(proxy)).borrowed:
        raise error_here(
            "a tensor that was made beforehand is changed in place; register it as a buffer"
        )
    if any(array() is not None for array in memory.arrays):
        raise error_here(
            "a tensor is changed in place while a NumPy array shows it; copy the array, or the "
            "tensor"
        )
    value = recorder.cast(recorder.read(result), proxy.dtype)
    if proxy.shape == result.shape:
        memory.write(Meta.of(proxy), value)
    elif proxy.numel() == 0:  # an `out=` tensor is resized
        internals.repoint(proxy, recorder.wrap(value, proxy.device))
    else:
        raise error_here(
            f"a result of shape {list(result.shape)} is written to a tensor of {list(target.shape)}"
        )


@cache
def functional_form(op: OpOverload) -> OpOverload | None:
    """Returns the op whose result is what `op` writes: `add` for `add_` and for `add.out`."""
    schema = schema_of(op)
    if "." in schema.name:  # an op from outside ATen
        return None
    inputs = [each for each in schema.arguments if not (each.written and each.keyword)]
    wanted = [each.type for each in inputs if each.name not in _PLACEMENT]
    stem = schema.name.removesuffix("_")
    for name in (stem, f"{stem}_functional"):
        packet = getattr(aten, name, None)
        for overload in packet.overloads() if packet else ():
            candidate = getattr(packet, overload)
            other = schema_of(candidate)
            types = [each.type for each in other.arguments if each.name not in _PLACEMENT]
            if not other.mutates and types == wanted:
                return candidate
    return None


def _placed(functional: OpOverload, values: dict[str, Any], written: list[Any]) -> dict[str, Any]:
    """Returns the arguments for a functional form, whose names may differ from the op's.

    A factory takes its dtype from `out`.
    """
    given = (value for name, value in values.items() if name not in _PLACEMENT)
    placement = {"dtype": values.get("dtype", flat(written)[0].dtype)}
    arguments = schema_of(functional).arguments
    return {
        a.name: placement.get(a.name) if a.name in _PLACEMENT else next(given) for a in arguments
    }


def _batch_norm(recorder: Recorder, values: dict[str, Any]) -> Any:
    """Records batch norm with the update of its statistics, which its schema does not declare."""
    if not values["training"] or values["running_mean"] is None:
        return recorder.compute(aten.native_batch_norm.default, list(values.values()), {})
    *results, mean, var = recorder.compute(
        aten._native_batch_norm_legit_functional.default, list(values.values()), {}
    )
    write(recorder, values["running_mean"], mean)
    write(recorder, values["running_var"], var)
    return tuple(results)


def _change_geometry(
    recorder: Recorder, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> torch.Tensor:
    """Records an op such as `squeeze_` or `resize_`, by pointing its tensor at another view."""
    tensor = args[0]
    name = schema_of(op).name
    if name == "resize_" and tensor.numel() == 0:
        placement = {"dtype": tensor.dtype, "device": tensor.device}
        view = recorder.compute(aten.empty.memory_format, (args[1],), placement)
    elif op is aten.set_.source_Tensor:
        view = recorder.view(aten.alias.default, args[1:], {})
    elif name == "resize_" and tuple(args[1]) == tensor.shape:
        view = tensor
    elif (functional := functional_form(op)) is not None and schema_of(functional).is_view:
        view = recorder.view(functional, args, kwargs)
    else:
        view = None
    if view is None or not recorder.owns(tensor):
        raise error_here(
            f"{op} changes a tensor's storage, which cannot be traced; make a new tensor"
        )
    internals.repoint(tensor, view)
    return tensor
