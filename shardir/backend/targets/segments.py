"""A run of nodes as a function that Inductor compiles at its first call, with fixed shapes or with symbols."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from shardir.backend.lowering.symbols import SymbolTable
from shardir.dialects.dist.layout import Shape
from shardir.dialects.sizes import Expr, Size, evaluate
from shardir.dialects.sizes.polynomials import terms_of
from shardir.errors import ShardirError
from shardir.interop.private.kernels import SymbolicTrace, inductor_compile, trace

_compiled: WeakValueDictionary[object, Callable[..., Any]] = WeakValueDictionary()
"""By traced code and inputs, so that repeated layers and simulated ranks compile once."""

_MAX_CALLS = 1024
"""For how many shapes a segment remembers which of its variants fits."""


class StaticSegment:
    """The strides of the inputs are known only at run time, and may differ between calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.variants: dict[object, Callable[..., Any]] = {}

    def __call__(self, *inputs: torch.Tensor) -> Any:
        strides = tuple(map(torch.Tensor.stride, inputs))
        if (variant := self.variants.get(strides)) is None:
            variant = self.variants[strides] = self._compile(inputs)
        return variant(*inputs)

    def _compile(self, inputs: tuple[torch.Tensor, ...]) -> Callable[..., Any]:
        traced = trace(self.function, inputs)
        key = traced.code, tuple((x.shape, x.stride(), x.storage_offset(), x.dtype, x.device) for x in inputs)
        return _compile_once(key, lambda: inductor_compile(traced, inputs))


class _Form(NamedTuple):
    """One input tensor, in terms of the segment's unknowns."""

    shape: Shape
    strides: tuple[int | tuple[int] | None, ...]
    """A number; `(dim,)` for the stride of that dim times its size; or None for one more unknown."""
    dtype: torch.dtype
    device: torch.device


class DynamicSegment:
    """Inductor's unknowns are the symbols and calls that the sizes are polynomials of, and any irregular strides.

    Another variant is compiled only if an unknown is 0 or 1, if the inputs lie otherwise in memory, or if one of
    Inductor's own guards fails, as when an index no longer fits 32 bits.
    """

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Shape | Expr | None], table: SymbolTable) -> None:
        """`inputs` has each tensor's shape, or None if that is not known, and each size that is passed as a number."""
        self._function, self._inputs = function, inputs
        sizes = (size for item in inputs if item is not None for size in (item if isinstance(item, tuple) else [item]))
        self._atoms = tuple(dict.fromkeys(atom for size in sizes for product in terms_of(size) for atom in product))
        self._atom_values = table.entry(lambda values: evaluate(self._atoms, values), self._atoms)
        self._variants: dict[Hashable, list[Any]] = {}
        self._select = lru_cache(_MAX_CALLS)(self._variant)

    def __call__(self, *inputs: Any) -> Any:
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        layouts = tuple((x.shape, x.stride(), x.dtype, x.device) for x in tensors)
        variant, unknowns = self._select(self._atom_values(), layouts)
        return variant(*unknowns, *tensors)

    def _variant(self, atoms: tuple[int, ...], layouts: tuple[Any, ...]) -> tuple[Callable[..., Any], list[int]]:
        shapes = [item for item in self._inputs if not isinstance(item, Expr)]
        forms, unknowns = list[_Form](), list(atoms)
        for declared, (shape, strides, *rest) in zip(shapes, layouts, strict=True):
            is_as_declared = declared is not None and [self._value(size, atoms) for size in declared] == list(shape)
            forms.append(
                _Form(declared if declared and is_as_declared else tuple(shape), _strides(shape, strides), *rest)
            )
            unknowns += (stride for stride, form in zip(strides, forms[-1].strides, strict=True) if form is None)
        variants = self._variants.setdefault((*forms, *(min(unknown, 2) for unknown in unknowns)), [])
        if (found := next((variant for variant in variants if variant.accepts(unknowns)), None)) is None:
            variants.append(found := self._compile(forms, unknowns))
        return found, unknowns

    def _compile(self, forms: Sequence[_Form], unknowns: Sequence[int]) -> Any:
        def run(*arguments: Any) -> Any:
            atoms, tensors = arguments[: len(self._atoms)], iter(arguments[len(unknowns) :])
            return self._function(
                *(self._value(x, atoms) if isinstance(x, Expr) else next(tensors) for x in self._inputs)
            )

        traced = SymbolicTrace(unknowns)
        atoms, irregular = traced.numbers[: len(self._atoms)], iter(traced.numbers[len(self._atoms) :])
        for form in forms:
            shape = [self._value(size, atoms) for size in form.shape]
            given = [next(irregular) if stride is None else stride for stride in form.strides]
            traced.add_tensor(shape, [_stride(dim, shape, given) for dim in range(len(shape))], form.dtype, form.device)
        key = traced.trace(run)
        if (known := _compiled.get(key)) is not None and not known.accepts(unknowns):  # pyright: ignore[reportFunctionMemberAccess]
            del _compiled[key]
        return _compile_once(key, traced.compile)

    def _value(self, size: Size, atoms: Sequence[Any]) -> Any:
        total: Any = 0
        for product, term in terms_of(size).items():
            for atom in product:
                term = term * atoms[self._atoms.index(atom)]
            total = total + term
        return total


def _strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int | tuple[int] | None, ...]:
    after = {size * stride: (dim,) for dim, (size, stride) in enumerate(zip(shape, strides, strict=True)) if size > 1}
    return tuple(
        1 if size <= 1 else stride if stride <= 1 else after.get(stride)
        for size, stride in zip(shape, strides, strict=True)
    )


def _stride(dim: int, shape: Sequence[Any], given: Sequence[Any]) -> Any:
    if isinstance(inner := given[dim], tuple):
        return shape[inner[0]] * _stride(inner[0], shape, given)
    return inner


def _compile_once(key: object, compile_: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    if (compiled := _compiled.get(key)) is None:
        try:
            compiled = _compiled[key] = compile_()
        except RuntimeError as error:
            raise ShardirError(f"inductor cannot compile this step; use backend='eager' ({error})") from error
    return compiled
