"""The types of an op's results, from torch's shape function, for as many sizes as possible.

A trace may assume whatever holds at its sizes, since other sizes get another trace. A file is read once for all.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from xdsl.ir import SSAValue

from shardir.dialects.dist.types import Tensor
from shardir.dialects.sizes import (
    Guard,
    Size,
    Symbolic,
    Values,
    estimate,
    evaluate,
    maximum,
    minimum,
    symbols_in,
)
from shardir.errors import ShardirError
from shardir.frontend.importer.importer import meta_of, type_of
from shardir.frontend.importer.rewrites import Args
from shardir.frontend.tracing.tape import flat, substitute, unnamed
from shardir.interop.assumptions import Assumptions, assume
from shardir.interop.private import tracing as internals
from shardir.interop.private.sym_nodes import to_torch
from shardir.interop.private.tracing import Meta, OpOverload, schema_of


def inferred(op: OpOverload, args: Args) -> list[Tensor | None]:
    """The types of the results. What they depend on, of all that the shape function assumed, becomes guards."""
    metas = substitute(args, SSAValue, meta_of)
    with (made := Assumptions()).recording():
        try:
            results, failure = _shape_function(op, metas), None
        except internals.VALUE_DEPENDENT:
            raise ShardirError(f"the shape that {op} gives depends on its operands' values") from None
        except Exception as error:  # shape functions reject their operands in many ways
            results, failure = [], str(error).partition("\n")[0]
    for guard, cause in made.guards.items():
        widened = None if failure is not None else _beyond(guard, results, op, metas)
        assume([] if widened else [guard], is_conversion=cause.is_conversion)
        results = widened or results
    if failure is not None:
        raise ShardirError(f"the operands do not fit {op}: {failure:.200}")
    return results


def _shape_function(op: OpOverload, args: Args) -> list[Tensor | None]:
    symbolic, values = bool(symbols_in(list(args.values()))), dict[str, Any]()
    for argument in schema_of(op).arguments:
        # A number that an op only computes with has no say in the shapes, and few shape functions take a symbol for it.
        is_operand = argument.type in ("number", "Tensor") and schema_of(op).name != "arange"
        values[argument.name] = substitute(args[argument.name], Symbolic, estimate if is_operand else to_torch)
    positional, keywords = unnamed(op, substitute(values, Meta, partial(internals.new_fake, symbolic=symbolic)))
    with internals.faking(symbolic=symbolic):
        results = flat(op(*positional, **keywords))
        return [type_of(Meta.of(result)) if isinstance(result, torch.Tensor) else None for result in results]


def _beyond(guard: Guard, results: list[Tensor | None], op: OpOverload, args: Args) -> list[Tensor | None] | None:
    """The results in a form that also holds where `guard` does not, as tried at such sizes. None if there is none.

    Most decisions of a shape function only concern strides, and many others take the smaller of two sizes.
    """
    if guard.relation == "ne":  # a shape that is right for all sizes but a few is right for those too
        return results
    points = list(_violations(guard, symbols_in(list(args.values())))) if guard.relation == "ge" else []
    actual = [_at(point, op, args) for point in points]
    if not points or any(found is None or len(found) != len(results) for found in actual):
        return None
    widened: list[Tensor | None] = []
    for result, *others in zip(results, *actual, strict=True):  # pyright: ignore[reportArgumentType]
        if result and any(len(other.shape) != len(result.shape) for other in others):
            return None
        dims = zip(result.shape, *(other.shape for other in others), strict=True) if result else ()
        shape = tuple(_continued(size, guard.size, points, values) for size, *values in dims)
        if None in shape:
            return None
        widened.append(result and result._replace(shape=shape))
    return widened


def _continued(size: Size, slack: Size, points: list[Values], values: list[int]) -> Any:
    """`size`, or else a minimum or maximum that it is while `slack >= 0`, which has these values at these points."""
    forms = (form for s in (slack, slack + 1) for form in (minimum(size, size + s), maximum(size, size - s)))
    return next((form for form in (size, *forms) if [evaluate(form, point) for point in points] == values), None)


def _violations(guard: Guard, symbols: list[Any]) -> Iterator[Values]:
    """Sizes at which a guard fails: just and well beyond it along each symbol, and with all its symbols least."""
    examples = {symbol.name: symbol.example for symbol in symbols}
    own: list[Any] = symbols_in(guard.size)
    if not set(own) <= set(symbols):
        return
    for symbol in own:
        for values in (range(symbol.example, symbol.min - 1, -1), range(symbol.example, 4 * symbol.example)):
            points = ({**examples, symbol.name: value} for value in values)
            yield from islice((point for point in points if not guard.holds(point)), 0, 8, 7)
    if not guard.holds(least := examples | {symbol.name: symbol.min for symbol in own}):
        yield least


def _at(point: Values, op: OpOverload, args: Args) -> list[Tensor | None] | None:
    args = substitute(args, Meta, lambda meta: Meta.dense(evaluate(meta.shape, point), meta.dtype))
    try:
        return _shape_function(op, substitute(args, Symbolic, lambda value: evaluate(value, point)))
    except Exception:
        return None
