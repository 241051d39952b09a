"""The tape: a graph of functional ATen calls and their values, and helpers for their arguments.

No object holds a whole tape. Each value points to the call that made it, and `needed` collects
them.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from types import UnionType
from typing import Any

import torch

from shardir.dialects import sizes
from shardir.dialects.dist.axes import Axis
from shardir.dialects.dist.origin import Origin
from shardir.dialects.sizes import Number, Symbol, Symbolic, Values
from shardir.interop.private import tracing as internals
from shardir.interop.private.op_schemas import OpOverload, schema_of
from shardir.interop.private.tensor_meta import Meta

aten: Any = torch.ops.aten
_clock = count()


@dataclass(eq=False, slots=True)
class Value:
    """A tensor's contents at one moment: an input, captured `data`, or the result of a `call`."""

    meta: Meta
    call: RecordedCall | None = None
    data: torch.Tensor | None = None
    varies: bool = False
    """Whether it depends on an input."""
    last_draw: int = -1
    """The time of the latest random call that it depends on, or -1."""
    was_read: bool = False
    """Whether Python has seen its `data` or a result of it. The trace then depends on that data."""
    manual: frozenset[Axis] = frozenset()
    """In a manual region, the axes along which ranks have different values."""


@dataclass(eq=False, slots=True)
class RecordedCall:
    """One call of an op. Its arguments have a `Value` for each tensor, and `operands`
    lists those.
    """

    op: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]
    operands: list[Value]
    origin: Origin | None
    results: list[Value | None] = field(default_factory=list)
    after: RecordedCall | bytes | None = None
    """For a random call: the draw before it on its generator, or else the generator's state."""
    time: int = field(default_factory=_clock.__next__)
    """Orders all calls by when they were recorded."""
    draws_along: frozenset[Axis] = frozenset()
    """For a random call in a manual region, the axes along which ranks draw different numbers."""


def now() -> int:
    """Returns a time that is later than that of every call so far."""
    return next(_clock)


def substitute(
    item: Any, kind: type | UnionType | tuple[type, ...], replace: Callable[[Any], Any]
) -> Any:
    """Returns an argument, or a list or dict of them, with each instance of `kind` replaced.

    Tuples become lists.
    """
    if isinstance(item, kind):
        return replace(item)
    if type(item) in (list, tuple):
        return [substitute(part, kind, replace) for part in item]
    if type(item) is dict:
        return {name: substitute(part, kind, replace) for name, part in item.items()}
    return item


def needed(
    values: Iterable[Value], done: Container[RecordedCall] = (), *, draws: bool = False
) -> list[RecordedCall]:
    """Returns the calls that `values` depend on, in order. The search stops at those in `done`.

    With `draws`, it includes the calls that only advance the generator of a needed one.
    """
    found: set[RecordedCall] = set()
    pending = [value.call for value in values]
    while pending:
        call = pending.pop()
        if call is not None and call not in found and call not in done:
            found.add(call)
            pending += (operand.call for operand in call.operands)
            if draws and isinstance(call.after, RecordedCall):
                pending.append(call.after)
    return sorted(found, key=lambda call: call.time)


def with_rewinds(
    calls: Iterable[RecordedCall], latest: RecordedCall | None = None
) -> Iterator[RecordedCall]:
    """Yields `calls`, and repeats earlier draws wherever the generator would be in a wrong state.

    `latest` is the draw that the generator has made last.
    """
    for call in calls:
        if isinstance(call.after, RecordedCall) and call.after is not latest:
            chain = [call.after]
            while isinstance(earlier := chain[-1].after, RecordedCall):
                chain.append(earlier)
            yield from reversed(chain)
        latest = latest if call.after is None else call
        yield call


def symbols_behind(values: Sequence[Value]) -> list[Symbol | Number]:
    """Returns the symbols in the arguments of the calls that make `values`."""
    calls = needed(values, draws=True)
    return sizes.symbols_in([[call.args, *call.kwargs.values()] for call in calls])


def evaluate(
    values: Sequence[Value], symbols: Values | None = None, device: torch.device | None = None
) -> list[torch.Tensor]:
    """Computes values that depend on no input, and leaves torch's generator as it was.

    Symbols take their values from `symbols`, or else their examples. The ops run on the host, unless
    a `device` is given, which none that draws random numbers may have.
    """
    calls = list(with_rewinds(needed(values, draws=True)))
    wanted = {*values, *(operand for call in calls for operand in call.operands)}
    known: dict[Value, torch.Tensor] = {}

    def tensor(value: Value) -> torch.Tensor:
        if value.data is None:
            return known[value]
        value.was_read = True
        return internals.ordinary(value.data).to(device)

    number = sizes.estimate if symbols is None else partial(sizes.evaluate, values=symbols)
    with internals.untraced(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        for call in calls:
            if isinstance(call.after, bytes):
                torch.set_rng_state(torch.frombuffer(bytearray(call.after), dtype=torch.uint8))
            # The real operand may have other strides than the traced one, and allow no view.
            is_view = call.op in (aten.view.default, aten._unsafe_view.default)
            op = aten.reshape.default if is_view else call.op
            arguments = substitute([call.args, call.kwargs], Symbolic, number)
            if device is not None:
                arguments = substitute(arguments, torch.device, lambda _: device)
            args, kwargs = substitute(arguments, Value, tensor)
            results = flat(op(*args, **kwargs))
            known |= {
                value: got
                for value, got in zip(call.results, results, strict=True)
                if value and value in wanted
            }
        return [tensor(value) for value in values]


def flat(results: Any) -> list[Any]:
    """Returns an op's arguments or results as one list: `(a, [b, c])` gives `[a, b, c]`."""
    if type(results) in (list, tuple):
        return [
            leaf
            for result in results
            for leaf in (result if type(result) in (list, tuple) else [result])
        ]
    return [results]


def named(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns every argument of a call, with defaults, by name and in the schema's order."""
    arguments = schema_of(op).arguments
    return {
        a.name: args[i] if i < len(args) else kwargs.get(a.name, a.default)
        for i, a in enumerate(arguments)
    }


def unnamed(op: OpOverload, values: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Returns the positional and the keyword arguments for what `named` gave."""
    arguments = schema_of(op).arguments
    keywords = {
        a.name: values[a.name]
        for a in arguments
        if a.keyword and (a.required or values[a.name] is not None)
    }
    return [values[a.name] for a in arguments if not a.keyword], keywords
