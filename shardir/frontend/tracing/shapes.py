"""The shapes, strides and dtypes of an op's results, inferred once for each signature."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from shardir.dialects.sizes import Guard, Real, Symbolic, estimate, is_static, symbols_in
from shardir.frontend.tracing.fitting import are_tensors, fitted
from shardir.frontend.tracing.sources import error_here
from shardir.frontend.tracing.tape import Value, aten, flat, named, substitute, unnamed
from shardir.interop.assumptions import (
    Assumptions,
    Cause,
    assume,
    compare,
    decide,
    fixed,
    is_symbolic_trace,
)
from shardir.interop.private import fake_tensors
from shardir.interop.private import tracing as internals
from shardir.interop.private.op_schemas import OpOverload, schema_of
from shardir.interop.private.sym_nodes import SYMBOLIC_TYPES, from_torch, to_torch
from shardir.interop.private.tensor_meta import Meta
from shardir.support.caches import shape_cache

_MAX_TRIED = 1 << 26
"""The most elements on which a real kernel is run, just to see what it returns."""


def infer(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns an op's results with a `Meta` for each tensor. Arguments may be tensors or values.

    In a trace with symbols, it also assumes whatever the op's shape function did.
    """
    if is_symbolic_trace() and not is_static([*args, *kwargs.values()]):
        args, kwargs = unnamed(op, _with_example_scalars(op, named(op, args, kwargs)))
    signature = _signature(op, args, kwargs)
    if not is_symbolic_trace():
        return _infer(*signature)
    metas, guards = _infer_with_guards(*signature)
    for guard, cause in guards:
        assume([guard], is_conversion=cause.is_conversion)
    return metas


def _signature(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Returns the key under which a call's results are cached, and the arguments of `_infer`."""
    return (
        op,
        frozen(args),
        tuple(kwargs),
        frozen(tuple(kwargs.values())),
        torch.get_default_dtype(),
    )


@shape_cache
def _infer(
    op: OpOverload, args: object, names: tuple[str, ...], values: object, _: torch.dtype
) -> Any:
    """Infers results at fixed sizes. Where the shape function refuses, it tries two other ways."""
    arguments = [_thawed(args), dict(zip(names, _thawed(values), strict=True))]
    try:
        results = _on_fakes(op, substitute(arguments, Meta, fake_tensors.fake))
    except (*fake_tensors.VALUE_DEPENDENT, *fake_tensors.UNSUPPORTED):
        raise
    except (RuntimeError, AssertionError, ValueError):
        results = _on_zeros(op, arguments)
        if results is None:
            results = _on_cuda(op, arguments)
        if results is None:
            raise
    return _metas_of(results)


def _on_fakes(op: OpOverload, arguments: list[Any]) -> Any:
    positional, keywords = arguments
    with fake_tensors.faking():
        return _shape_function(op)(*positional, **keywords)


def _on_cuda(op: OpOverload, arguments: list[Any]) -> Any:
    """Returns the results on fake CUDA tensors, for a call that is valid only there, or None.

    Otherwise shapes are the CPU's, so that a program is the same for every device.
    """
    if torch.cuda.is_available():
        with suppress(RuntimeError, AssertionError, ValueError):
            new_fake = partial(fake_tensors.new_fake, symbolic=False, device="cuda")
            return _on_fakes(op, substitute(arguments, Meta, new_fake))
    return None


@shape_cache
def _infer_with_guards(
    op: OpOverload, args: object, names: tuple[str, ...], values: object, dtype: torch.dtype
) -> tuple[Any, tuple[tuple[Guard, Cause], ...]]:
    """Returns the results' metas, and the guards that each trace which uses them must assume."""
    if not symbols_in((args, values)):
        return _infer(op, args, names, values, dtype), ()
    if op is aten.copy.default:
        # Its shape function asks whether the two overlap, which would add guards on their sizes.
        target, source, *_ = _thawed(args)
        expand = _signature(aten.expand.default, [source, target.shape], {})
        _, guards = _infer_with_guards(*expand)
        return target.resized(target.shape), guards
    arguments = [_thawed(args), dict(zip(names, _thawed(values), strict=True))]
    try:
        metas, guards = _with_symbols(op, arguments)
    except fake_tensors.VALUE_DEPENDENT:
        raise
    except Exception:  # many shape functions have never met a symbol, and fail in many ways
        if (metas := _fitted(op, arguments)) is None:
            raise
        return metas, ()
    fixes_a_size = any(cause.is_conversion for _, cause in guards)
    if fixes_a_size and (general := _fitted(op, arguments)) is not None:
        return general, ()
    return metas, guards


def _with_symbols(
    op: OpOverload, arguments: list[Any]
) -> tuple[Any, tuple[tuple[Guard, Cause], ...]]:
    """Runs an op's shape function on symbolic sizes, and returns its metas and its guards."""
    assumptions = Assumptions()
    with assumptions.recording():
        symbolic = substitute(arguments, Symbolic, to_torch)
        new_fake = partial(fake_tensors.new_fake, symbolic=True)
        positional, keywords = substitute(symbolic, Meta, new_fake)
        with fake_tensors.faking(symbolic=True):
            metas = _metas_of(_shape_function(op)(*positional, **keywords))
        # Where two sizes happen to be equal, a shape function may take a shortcut, but it finds the
        # same shape. So guards that say that sizes differ can go.
        if are_tensors(metas):
            assumptions.guards = {
                guard: cause
                for guard, cause in assumptions.guards.items()
                if guard.relation != "ne"
            }
        if schema_of(op).name == "squeeze":  # the one op whose shape does depend on those
            _decide_squeezed(*arguments[0])
    return metas, tuple(assumptions.guards.items())


def _fitted(op: OpOverload, arguments: list[Any]) -> Any:
    """Returns metas that are guessed from the results at fixed sizes, or None."""
    if schema_of(op).is_view:  # its strides say which elements it shows, so they cannot be guessed
        return None
    return fitted(lambda fixed: _infer(*_signature(op, *fixed)), arguments)


def _decide_squeezed(meta: Meta, dims: int | list[int] | None = None) -> None:
    """Guards on whether each dim that `squeeze` looks at has the size 1."""
    for dim in range(len(meta.shape)) if dims is None else flat(dims):
        decide(compare("eq", meta.shape[dim], 1))


def _with_example_scalars(op: OpOverload, values: dict[str, Any]) -> dict[str, Any]:
    """Replaces each symbolic number that an op only computes with by its example.

    Such a number has no say in the shapes, and few shape functions take a symbol for it.
    """
    for argument in schema_of(op).arguments:
        number = values[argument.name]
        if isinstance(number, Symbolic) and argument.type in ("number", "Tensor", "float"):
            if schema_of(op).name not in ("arange", "range"):
                values[argument.name] = estimate(number)
            elif isinstance(number, Real):
                values[argument.name] = fixed(number)
    return values


def _metas_of(results: Any) -> Any:
    if any(
        isinstance(x, torch.Tensor) and (x.layout != torch.strided or x.is_nested)
        for x in flat(results)
    ):
        raise error_here(
            "sparse and nested tensors are not supported; for an embedding, pass sparse=False"
        )
    return substitute(substitute(results, SYMBOLIC_TYPES, from_torch), torch.Tensor, Meta.of)


def _shape_function(op: OpOverload) -> Any:
    return _grouped_product if op is aten._grouped_mm.default else op


def _grouped_product(
    left: torch.Tensor, right: torch.Tensor, *others: Any, **options: Any
) -> torch.Tensor:
    """Infers `_grouped_mm` in the forms that experts use, for any dtype.

    torch's shape function admits only bf16, though its kernels take more.
    """
    offsets, *rest = [*others, *options.values(), None]
    has_only_offsets = offsets is not None and all(x is None for x in rest)
    if not has_only_offsets or left.ndim != 2 or left.dtype != right.dtype:
        return aten._grouped_mm.default(left, right, *others, **options)
    assert offsets is not None
    if right.ndim == 2:
        return left.new_empty(offsets.shape[0], left.shape[0], right.shape[1])
    fake_tensors.check(
        offsets.shape[0] == right.shape[0], "grouped_mm needs an offset for each matrix"
    )
    return left @ right[0]


def _on_zeros(op: OpOverload, arguments: list[Any]) -> Any:
    """Returns the real kernel's results on zeros, or None if it cannot safely be tried.

    Some shape functions admit only the dtypes that CUDA's kernel does.
    """
    schema = schema_of(op)
    is_custom = "." in schema.name
    if is_custom or schema.is_view or schema.is_random or torch.Tag.dynamic_output_shape in op.tags:
        return None
    metas: list[Meta] = []
    substitute(arguments, Meta, metas.append)
    if metas and sum(math.prod(meta.shape) for meta in metas) <= _MAX_TRIED:
        with suppress(RuntimeError, IndexError), internals.untraced():
            positional, keywords = substitute(arguments, Meta, lambda meta: meta.zeros("cpu"))
            return op(*positional, **keywords)
    return None


def frozen(item: Any) -> Any:
    """Returns an argument in hashable form, with a `Meta` for each tensor.

    A number goes with its type, since 1, 1.0 and True compare equal. A float also goes with its
    spelling, which alone tells 0.0 from -0.0.
    """
    kind = type(item)
    if kind is int or item is None:
        return item
    if kind is Value or kind is Meta:
        return item if kind is Meta else item.meta
    if isinstance(item, torch.Tensor):
        return Meta.of(item)
    if isinstance(item, list | tuple):
        return (list, *map(frozen, item))
    return (kind, item, repr(item)) if kind is float or kind is complex else (kind, item)


def _thawed(item: Any) -> Any:
    """Undoes `frozen`, but leaves tensors as metas."""
    if type(item) is tuple:
        return list(map(_thawed, item[1:])) if item[0] is list else item[1]
    return item
