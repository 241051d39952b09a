"""Guesses symbolic shapes for an op whose shape function takes only fixed sizes.

It runs that function at a few sizes, and looks for an argument's size that each dim always equals.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from shardir.dialects.sizes import Expr, Size, Symbolic, Values, evaluate, symbols_in
from shardir.frontend.tracing.tape import flat, substitute
from shardir.interop.private.tensor_meta import Meta

_PROBES = ((24, 40, 56, 88, 104, 136), (7, 3, 13, 5, 17, 11))
"""Values for the symbols. Some kernels take only sizes that are aligned."""


def fitted(infer_fixed: Callable[[Any], Any], arguments: Any) -> Any:
    """Returns the results' metas, or None unless each dim fits a constant or an argument's size.

    A wrong guess, as for `min(rows, 1000)`, cannot go unnoticed: the back end checks the shapes
    that such an op gives.
    """
    sizes: list[Size] = []
    with_shapes = substitute(arguments, Meta, lambda meta: list(meta.shape))
    substitute(with_shapes, Expr, sizes.append)
    symbols = symbols_in(sizes)
    examples = {symbol.name: symbol.example for symbol in symbols}
    first = infer_fixed(_at(arguments, examples))
    probes = [(examples, flat(first))]
    for numbers in _PROBES:
        with suppress(RuntimeError, IndexError, ValueError):
            values = dict(zip(examples, numbers[: len(examples)], strict=True))
            probes.append((values, flat(infer_fixed(_at(arguments, values)))))
    outlines = [substitute(results, Meta, lambda meta: len(meta.shape)) for _, results in probes]
    have_same_ranks = all(outline == outlines[0] for outline in outlines)
    if len(probes) == 1 or not are_tensors(first) or not have_same_ranks:
        return None
    metas = [
        _fitted(meta, [(values, results[index]) for values, results in probes], sizes)
        for index, meta in enumerate(flat(first))
        if type(meta) is Meta
    ]
    return None if None in metas else substitute(first, Meta, lambda _: metas.pop(0))


def are_tensors(results: Any) -> bool:
    """Returns whether an op gives only tensors, unlike `size` and `is_same_size`."""
    return all(result is None or type(result) is Meta for result in flat(results))


def _fitted(
    meta: Meta, probes: Sequence[tuple[Values, Meta]], sizes: Sequence[Size]
) -> Meta | None:
    shape = []
    for dim, constant in enumerate(meta.shape):
        fits = [
            size
            for size in (constant, *sizes)
            if all(evaluate(size, values) == seen.shape[dim] for values, seen in probes)
        ]
        if not fits:
            return None
        shape.append(fits[0])
    return meta.resized(tuple(shape))


def _at(arguments: Any, values: Values) -> Any:
    """Returns the arguments with these values in place of their symbols."""
    arguments = substitute(arguments, Meta, lambda meta: Meta._make(evaluate(meta, values)))
    return substitute(arguments, Symbolic, lambda size: evaluate(size, values))
