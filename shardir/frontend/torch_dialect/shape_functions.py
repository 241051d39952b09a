"""Finds the types of an op's results with torch's shape function, for as many sizes as it can.

A shape function decides conditions on symbolic sizes by their example values. A trace may assume
all that it so finds, since other sizes get another trace. But a file is read once for all sizes,
and each assumption would become a guard that refuses some. So each is tested here at sizes that
break it, and kept only if the shapes depend on it.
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
from shardir.frontend.importer.importer import meta_of, type_of
from shardir.frontend.importer.rewrites import Args
from shardir.frontend.tracing.tape import flat, substitute, unnamed
from shardir.interop.assumptions import Assumptions, assume
from shardir.interop.private import fake_tensors
from shardir.interop.private.op_schemas import OpOverload, schema_of
from shardir.interop.private.sym_nodes import to_torch
from shardir.interop.private.tensor_meta import Meta
from shardir.support.errors import ShardirError

Types = list[Tensor | None]


def inferred(op: OpOverload, args: Args) -> Types:
    """Returns the types of a call's results, and assumes the conditions that they depend on."""
    metas = substitute(args, SSAValue, meta_of)
    made = Assumptions()
    results: Types = []
    failure = None
    with made.recording():
        try:
            results = _shape_function(op, metas)
        except fake_tensors.VALUE_DEPENDENT:
            message = f"the shape that {op} gives depends on its operands' values"
            raise ShardirError(message) from None
        except Exception as error:  # shape functions reject their operands in many ways
            failure = str(error).partition("\n")[0]
    # After a failure all assumptions are passed on, since the search for sizes needs them.
    for guard, cause in made.guards.items():
        general = _without_guard(guard, results, op, metas) if failure is None else None
        assume([] if general else [guard], is_conversion=cause.is_conversion)
        results = general or results
    if failure is not None:
        raise ShardirError(f"the operands do not fit {op}: {failure:.200}")
    return results


def _shape_function(op: OpOverload, args: Args) -> Types:
    """Runs an op on fake tensors. `args` has a `Meta` in place of each tensor."""
    symbolic = bool(symbols_in(list(args.values())))
    schema = schema_of(op)
    values: Args = {}
    for argument in schema.arguments:
        # A number that an op only computes with has no say in the shapes, and few shape functions
        # take a symbol for it.
        is_operand = argument.type in ("number", "Tensor") and schema.name != "arange"
        convert = estimate if is_operand else to_torch
        values[argument.name] = substitute(args[argument.name], Symbolic, convert)
    fakes = substitute(values, Meta, partial(fake_tensors.new_fake, symbolic=symbolic))
    positional, keywords = unnamed(op, fakes)
    with fake_tensors.faking(symbolic=symbolic):
        results = flat(op(*positional, **keywords))
        return [type_of(Meta.of(x)) if isinstance(x, torch.Tensor) else None for x in results]


def _without_guard(guard: Guard, results: Types, op: OpOverload, args: Args) -> Types | None:
    """Returns the results in a form that also holds where `guard` does not, or None.

    Most decisions of a shape function only concern strides, and many others take the smaller of
    two sizes. The form is checked against the shape function at some sizes that break the guard.
    """
    if guard.relation == "ne":  # a shape that is right for all sizes but a few is right for those
        return results
    if guard.relation != "ge":
        return None
    points = list(_violations(guard, symbols_in(list(args.values()))))
    actual: list[Any] = [_types_at(point, op, args) for point in points]
    if not points or any(found is None or len(found) != len(results) for found in actual):
        return None
    general: Types = []
    for result, *samples in zip(results, *actual, strict=True):
        shape = result and _general_shape(result, guard, points, samples)
        if result and shape is None:
            return None
        general.append(result and result._replace(shape=shape))
    return general


def _general_shape(
    result: Tensor, guard: Guard, points: list[Values], samples: list[Tensor]
) -> tuple[Size, ...] | None:
    """Returns a shape that is `result`'s under the guard, and each sample's at its point."""
    if any(len(sample.shape) != len(result.shape) for sample in samples):
        return None
    dims = zip(result.shape, *(sample.shape for sample in samples), strict=True)
    shape = tuple(_general_size(size, guard.size, points, values) for size, *values in dims)
    return None if None in shape else shape


def _general_size(size: Size, slack: Size, points: list[Values], values: list[int]) -> Any:
    """Returns an expression that is `size` while `slack >= 0`, and has `values` at `points`.

    It tries `size` itself, and minima and maxima with it. Returns None if none fits.
    """
    forms = [size]
    for margin in (slack, slack + 1):
        forms += [minimum(size, size + margin), maximum(size, size - margin)]
    fitting = (form for form in forms if [evaluate(form, point) for point in points] == values)
    return next(fitting, None)


def _violations(guard: Guard, symbols: list[Any]) -> Iterator[Values]:
    """Yields values for `symbols` at which a guard fails.

    They lie just beyond it and well beyond it along each symbol, and where all its symbols are
    least.
    """
    examples = {symbol.name: symbol.example for symbol in symbols}
    own: list[Any] = symbols_in(guard.size)
    if not set(own) <= set(symbols):
        return
    for symbol in own:
        downwards = range(symbol.example, symbol.min - 1, -1)
        upwards = range(symbol.example, 4 * symbol.example)
        for values in (downwards, upwards):
            points = ({**examples, symbol.name: value} for value in values)
            failing = (point for point in points if not guard.holds(point))
            yield from islice(failing, 0, 8, 7)  # the first and the eighth
    least = examples | {symbol.name: symbol.min for symbol in own}
    if not guard.holds(least):
        yield least


def _types_at(point: Values, op: OpOverload, args: Args) -> list[Tensor | None] | None:
    """Returns the types of a call's results at fixed sizes, or None if the op rejects those."""
    args = substitute(args, Meta, lambda meta: Meta.dense(evaluate(meta.shape, point), meta.dtype))
    try:
        return _shape_function(op, substitute(args, Symbolic, lambda value: evaluate(value, point)))
    except Exception:
        return None
