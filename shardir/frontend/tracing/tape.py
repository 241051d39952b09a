"""A recording of functional ATen calls."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from types import UnionType
from typing import Any

import torch

from shardir.dialects import sizes
from shardir.dialects.dist.origin import Origin
from shardir.dialects.sizes import Number, Symbol, Symbolic, Values
from shardir.interop.private import tracing as internals
from shardir.interop.private.tracing import Meta, OpOverload, schema_of

aten: Any = torch.ops.aten
_clock = count()


@dataclass(eq=False, slots=True)
class Value:
    """A tensor's contents at one moment: an input, a captured tensor's `data`, or the result of a `call`."""

    meta: Meta
    call: RecordedCall | None = None
    data: torch.Tensor | None = None
    varies: bool = False
    """It depends on an input."""
    last_draw: int = -1
    """The time of the latest random call that it depends on."""
    was_read: bool = False
    """Python has seen its `data`, or something computed from that, so the trace holds only for those values."""


@dataclass(eq=False, slots=True)
class RecordedCall:
    op: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]
    operands: list[Value]
    origin: Origin | None
    results: list[Value | None] = field(default_factory=list)
    after: RecordedCall | bytes | None = None
    """For a random call: the draw before it on its generator, or else the generator's state."""
    time: int = field(default_factory=_clock.__next__)


def now() -> int:
    """A time that is later than that of every call so far."""
    return next(_clock)


def substitute(
    item: Any, kind: type | UnionType | tuple[type, ...], replace: Callable[[Any], Any]
) -> Any:
    """An argument, or a list or dict of them, with each instance of `kind` replaced."""
    if isinstance(item, kind):
        return replace(item)
    if type(item) in (list, tuple):
        return [substitute(part, kind, replace) for part in item]
    return (
        {name: substitute(part, kind, replace) for name, part in item.items()}
        if type(item) is dict
        else item
    )


def needed(
    values: Iterable[Value], done: Container[RecordedCall] = (), *, draws: bool = False
) -> list[RecordedCall]:
    """The calls that `values` depend on, in order. With `draws`, also those that only advance their generator."""
    found: set[RecordedCall] = set()
    pending = [value.call for value in values]
    while pending:
        if (call := pending.pop()) is not None and call not in found and call not in done:
            found.add(call)
            pending += (operand.call for operand in call.operands)
            if draws and isinstance(call.after, RecordedCall):
                pending.append(call.after)
    return sorted(found, key=lambda call: call.time)


def with_rewinds(
    calls: Iterable[RecordedCall], latest: RecordedCall | None = None
) -> Iterator[RecordedCall]:
    """`calls`, with earlier draws repeated wherever one generator would else be in the wrong state."""
    for call in calls:
        if isinstance(call.after, RecordedCall) and call.after is not latest:
            chain = [call.after]
            while isinstance(earlier := chain[-1].after, RecordedCall):
                chain.append(earlier)
            yield from reversed(chain)
        latest = latest if call.after is None else call
        yield call


def symbols_behind(values: Sequence[Value]) -> list[Symbol | Number]:
    """The symbols in the arguments of the calls that make `values`."""
    return sizes.symbols_in(
        [[call.args, *call.kwargs.values()] for call in needed(values, draws=True)]
    )


def evaluate(values: Sequence[Value], symbols: Values | None = None) -> list[torch.Tensor]:
    """Computes values that depend on no input, and leaves torch's generator as it was.

    Symbols take their values from `symbols`, or else their examples.
    """
    calls = list(with_rewinds(needed(values, draws=True)))
    wanted = {*values, *(operand for call in calls for operand in call.operands)}
    known: dict[Value, torch.Tensor] = {}

    def tensor(value: Value) -> torch.Tensor:
        if value.data is None:
            return known[value]
        value.was_read = True
        return internals.ordinary(value.data)

    number = sizes.estimate if symbols is None else partial(sizes.evaluate, values=symbols)
    with internals.untraced(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        for call in calls:
            if isinstance(call.after, bytes):
                torch.set_rng_state(torch.frombuffer(bytearray(call.after), dtype=torch.uint8))
            op = (
                aten.reshape.default
                if call.op in (aten.view.default, aten._unsafe_view.default)
                else call.op
            )
            args, kwargs = substitute(
                substitute([call.args, call.kwargs], Symbolic, number), Value, tensor
            )
            results = flat(op(*args, **kwargs))
            known |= {
                value: got
                for value, got in zip(call.results, results, strict=True)
                if value and value in wanted
            }
        return [tensor(value) for value in values]


def flat(results: Any) -> list[Any]:
    if type(results) in (list, tuple):
        return [
            leaf
            for result in results
            for leaf in (result if type(result) in (list, tuple) else [result])
        ]
    return [results]


def named(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call, by name and in the schema's order."""
    arguments = schema_of(op).arguments
    return {
        a.name: args[i] if i < len(args) else kwargs.get(a.name, a.default)
        for i, a in enumerate(arguments)
    }


def unnamed(op: OpOverload, values: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `named`."""
    arguments = schema_of(op).arguments
    keywords = {
        a.name: values[a.name]
        for a in arguments
        if a.keyword and (a.required or values[a.name] is not None)
    }
    return [values[a.name] for a in arguments if not a.keyword], keywords
