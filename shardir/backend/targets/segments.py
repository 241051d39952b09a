"""Compiles a segment of a graph with inductor at its first call, for fixed shapes or symbols."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from shardir.backend.lowering.symbol_values import SymbolValues
from shardir.dialects.dist.layout import Shape
from shardir.dialects.sizes import Expr, Size, evaluate
from shardir.dialects.sizes.polynomials import terms_of
from shardir.interop.private.kernels import SymbolicTrace, inductor_compile, trace
from shardir.support.errors import ShardirError

_compiled: WeakValueDictionary[object, Callable[..., Any]] = WeakValueDictionary()
"""By traced code and inputs, so that programs and simulated ranks share what is compiled."""

_MAX_REMEMBERED = 1024
"""For how many shapes a segment remembers which of its variants fits."""


Variants = dict[Hashable, Callable[..., Any]]
"""The compiled forms of one function, by how its inputs lie in memory."""


class StaticSegment:
    """A segment whose inputs have fixed shapes. It is compiled once for each set of strides.

    Those are known only at run time, and may differ between calls.
    """

    def __init__(self, function: Callable[..., Any], shared: Variants) -> None:
        """The segments of like layers have the same `shared`, so only one of them is traced."""
        self.function = function
        self.shared = shared
        self.variants: dict[object, Callable[..., Any]] = {}

    def __call__(self, *inputs: torch.Tensor) -> Any:
        strides = tuple(map(torch.Tensor.stride, inputs))
        if (variant := self.variants.get(strides)) is None:
            variant = self.variants[strides] = self._compile(inputs)
        return variant(*inputs)

    def _compile(self, inputs: tuple[torch.Tensor, ...]) -> Callable[..., Any]:
        layouts = tuple(
            (x.shape, x.stride(), x.storage_offset(), x.dtype, x.device) for x in inputs
        )
        if layouts not in self.shared:
            traced = trace(self.function, inputs)
            compile_ = partial(inductor_compile, traced, inputs)
            self.shared[layouts] = _compile_once((traced.code, layouts), compile_)
        return self.shared[layouts]


class _TensorForm(NamedTuple):
    """The shape and strides of an input tensor, in terms of the segment's unknowns."""

    shape: Shape
    strides: tuple[int | tuple[int] | None, ...]
    """Each is a number, or `(dim,)` for that dim's stride times its size, or None if irregular."""
    dtype: torch.dtype
    device: torch.device


class DynamicSegment:
    """A segment that is compiled once for many shapes.

    Its sizes are polynomials of atoms: symbols, and calls such as `ceildiv`. The compiled code
    takes its unknowns as arguments, which are those atoms and then any irregular strides.

    Another variant is compiled only if an unknown is 0 or 1, if the inputs lie otherwise in memory,
    or if one of inductor's own guards fails, as when an index no longer fits 32 bits.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Shape | Expr | None],
        symbols: SymbolValues,
    ) -> None:
        """`inputs` has each tensor's shape, or None if that is unknown, and each plain size."""
        self._function = function
        self._inputs = inputs
        sizes: list[Size] = []
        for item in inputs:
            if item is not None:
                sizes += item if isinstance(item, tuple) else [item]
        atoms = (atom for size in sizes for product in terms_of(size) for atom in product)
        self._atoms = tuple(dict.fromkeys(atoms))
        self._atom_values = symbols.derived(
            lambda values: evaluate(self._atoms, values), self._atoms
        )
        self._variants: dict[Hashable, list[Any]] = {}
        self._select = lru_cache(_MAX_REMEMBERED)(self._variant)

    def __call__(self, *inputs: Any) -> Any:
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        layouts = tuple((x.shape, x.stride(), x.dtype, x.device) for x in tensors)
        variant, unknowns = self._select(self._atom_values(), layouts)
        return variant(*unknowns, *tensors)

    def _variant(
        self, atoms: tuple[int, ...], layouts: tuple[Any, ...]
    ) -> tuple[Callable[..., Any], list[int]]:
        """Returns the compiled code for inputs of these layouts, and the values of its unknowns."""
        declared_shapes = [item for item in self._inputs if not isinstance(item, Expr)]
        forms: list[_TensorForm] = []
        unknowns = list(atoms)
        for declared, (shape, strides, dtype, device) in zip(declared_shapes, layouts, strict=True):
            stride_forms = _stride_forms(shape, strides)
            if declared and [self._value(size, atoms) for size in declared] == list(shape):
                shape = declared
            forms.append(_TensorForm(tuple(shape), stride_forms, dtype, device))
            unknowns += (s for s, form in zip(strides, stride_forms, strict=True) if form is None)
        # Inductor specializes on unknowns that are 0 or 1.
        key = (*forms, *(min(unknown, 2) for unknown in unknowns))
        variants = self._variants.setdefault(key, [])
        for variant in variants:
            if variant.accepts(unknowns):
                return variant, unknowns
        variant = self._compile(forms, unknowns)
        variants.append(variant)
        return variant, unknowns

    def _compile(self, forms: Sequence[_TensorForm], unknowns: Sequence[int]) -> Any:
        def run(*arguments: Any) -> Any:
            atoms = arguments[: len(self._atoms)]
            tensors = iter(arguments[len(unknowns) :])
            return self._function(
                *(
                    self._value(x, atoms) if isinstance(x, Expr) else next(tensors)
                    for x in self._inputs
                )
            )

        traced = SymbolicTrace(unknowns)
        atoms = traced.numbers[: len(self._atoms)]
        irregular = iter(traced.numbers[len(self._atoms) :])
        for form in forms:
            shape = [self._value(size, atoms) for size in form.shape]
            given = [next(irregular) if stride is None else stride for stride in form.strides]
            strides = [_stride(dim, shape, given) for dim in range(len(shape))]
            traced.add_tensor(shape, strides, form.dtype, form.device)
        key = traced.trace(run)
        known: Any = _compiled.get(key)
        if known is not None and not known.accepts(unknowns):
            del _compiled[key]
        return _compile_once(key, traced.compile)

    def _value(self, size: Size, atoms: Sequence[Any]) -> Any:
        """Returns `size` for these values of the atoms, which may be torch's symbolic integers."""
        total: Any = 0
        for product, term in terms_of(size).items():
            for atom in product:
                term = term * atoms[self._atoms.index(atom)]
            total = total + term
        return total


def _stride_forms(
    shape: Sequence[int], strides: Sequence[int]
) -> tuple[int | tuple[int] | None, ...]:
    """Returns a tensor's strides as `_TensorForm` has them.

    For a contiguous matrix that is `((1,), 1)`: a row's stride is dim 1's size times its stride.
    """
    dims = list(zip(shape, strides, strict=True))
    outside = {size * stride: (dim,) for dim, (size, stride) in enumerate(dims) if size > 1}

    def form(size: int, stride: int) -> int | tuple[int] | None:
        if size <= 1:
            return 1  # no index ever multiplies this stride
        return stride if stride <= 1 else outside.get(stride)

    return tuple(form(size, stride) for size, stride in dims)


def _stride(dim: int, shape: Sequence[Any], given: Sequence[Any]) -> Any:
    """Returns the stride of `dim`, following the references to other dims in `given`."""
    if isinstance(inner := given[dim], tuple):
        return shape[inner[0]] * _stride(inner[0], shape, given)
    return inner


def _compile_once(key: object, compile_: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    if (compiled := _compiled.get(key)) is None:
        try:
            compiled = _compiled[key] = compile_()
        except RuntimeError as error:
            message = f"inductor cannot compile this step; use backend='eager' ({error})"
            raise ShardirError(message) from error
    return compiled
