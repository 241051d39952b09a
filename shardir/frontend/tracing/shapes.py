"""The shapes, strides and dtypes of an op's results, inferred once for each signature."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from shardir.frontend.tracing.sources import error_here
from shardir.frontend.tracing.tape import Value, flat, substitute
from shardir.interop.private import tracing as internals
from shardir.interop.private.tracing import Meta, OpOverload, schema_of

_MAX_TRIED = 1 << 26
"""The most elements on which a real kernel is run, just to see what it returns."""


def infer(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The results' metas, for arguments that are tensors or values. A repeated layer costs only look-ups."""
    return _infer(op, frozen(args), tuple(kwargs), frozen(tuple(kwargs.values())), torch.get_default_dtype())


@cache
def _infer(op: OpOverload, args: object, names: tuple[str, ...], values: object, _: torch.dtype) -> Any:
    arguments = [_thawed(args), dict(zip(names, _thawed(values), strict=True))]
    positional, keywords = substitute(arguments, Meta, internals.fake)
    try:
        with internals.faking():
            results = op(*positional, **keywords)
    except (*internals.VALUE_DEPENDENT, *internals.UNSUPPORTED):
        raise
    except RuntimeError:
        if (results := _on_zeros(op, arguments)) is None:
            raise
    if any(isinstance(x, torch.Tensor) and (x.layout != torch.strided or x.is_nested) for x in flat(results)):
        raise error_here("sparse and nested tensors are not supported; for an embedding, pass sparse=False")
    return substitute(results, torch.Tensor, Meta.of)


def _on_zeros(op: OpOverload, arguments: list[Any]) -> Any:
    """Runs the real kernel on zeros, since some shape functions admit only the dtypes that CUDA's kernel does."""
    schema, metas = schema_of(op), list[Meta]()
    substitute(arguments, Meta, metas.append)
    if "." in schema.name or schema.is_view or schema.is_random or torch.Tag.dynamic_output_shape in op.tags:
        return None
    if metas and sum(math.prod(meta.shape) for meta in metas) <= _MAX_TRIED:
        with suppress(RuntimeError, IndexError), internals.untraced():
            positional, keywords = substitute(arguments, Meta, lambda meta: meta.zeros("cpu"))
            return op(*positional, **keywords)
    return None


def frozen(item: Any) -> Any:
    """An argument in hashable form. A number goes with its type, since 1, 1.0 and True compare equal."""
    kind = type(item)
    if kind is int or item is None:
        return item
    if kind is Value:
        return item.meta
    if isinstance(item, torch.Tensor):
        return Meta.of(item)
    if isinstance(item, list | tuple):
        return (list, *map(frozen, item))
    return (kind, item)


def _thawed(item: Any) -> Any:
    if type(item) is tuple:
        return list(map(_thawed, item[1:])) if item[0] is list else item[1]
    return item
