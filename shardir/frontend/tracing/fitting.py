"""Symbolic shapes for an op whose shape function takes only fixed sizes, from its results at a few of those."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from shardir.dialects.sizes import Expr, Size, Symbolic, Values, evaluate, symbols_in
from shardir.frontend.tracing.tape import flat, substitute
from shardir.interop.private.tracing import Meta

_PROBES = ((24, 40, 56, 88, 104, 136), (7, 3, 13, 5, 17, 11))
"""Values for the symbols. Some kernels take only sizes that are aligned."""


def fitted(infer_fixed: Callable[[Any], Any], arguments: Any) -> Any:
    """The results' metas, if each dim is a constant or one of the arguments' sizes at every probe, and else None.

    A wrong guess, as for `min(rows, 1000)`, cannot go unnoticed: the back end checks the shapes that such an op gives.
    """
    sizes: list[Size] = []
    substitute(substitute(arguments, Meta, lambda meta: list(meta.shape)), Expr, sizes.append)
    symbols = symbols_in(sizes)
    examples = {symbol.name: symbol.example for symbol in symbols}
    first = infer_fixed(_at(arguments, examples))
    probes = [(examples, flat(first))]
    for numbers in _PROBES:
        with suppress(RuntimeError, IndexError, ValueError):
            values = dict(zip(examples, numbers[: len(examples)], strict=True))
            probes.append((values, flat(infer_fixed(_at(arguments, values)))))
    outlines = [substitute(results, Meta, lambda meta: len(meta.shape)) for _, results in probes]
    if (
        len(probes) == 1
        or not are_tensors(first)
        or any(outline != outlines[0] for outline in outlines)
    ):
        return None
    metas = [
        _fitted(meta, [(values, results[index]) for values, results in probes], sizes)
        for index, meta in enumerate(flat(first))
        if type(meta) is Meta
    ]
    return None if None in metas else substitute(first, Meta, lambda _: metas.pop(0))


def are_tensors(results: Any) -> bool:
    """False for an op that tells Python of a tensor, as `size` and `is_same_size` do."""
    return all(result is None or type(result) is Meta for result in flat(results))


def _fitted(
    meta: Meta, probes: Sequence[tuple[Values, Meta]], sizes: Sequence[Size]
) -> Meta | None:
    shape = []
    for dim, constant in enumerate(meta.shape):
        fits = [
            size
            for size in (constant, *sizes)
            if all(evaluate(size, v) == m.shape[dim] for v, m in probes)
        ]
        if not fits:
            return None
        shape.append(fits[0])
    return meta.resized(tuple(shape))


def _at(arguments: Any, values: Values) -> Any:
    def fixed(meta: Meta) -> Meta:
        return Meta._make(evaluate(meta, values))

    return substitute(
        substitute(arguments, Meta, fixed), Symbolic, lambda size: evaluate(size, values)
    )
