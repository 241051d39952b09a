"""Appending functional calls to a tape."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardir.dialects.dist.axes import Axis
from shardir.dialects.dist.origin import Origin
from shardir.frontend.tracing.shapes import infer
from shardir.frontend.tracing.sources import error_here
from shardir.frontend.tracing.tape import RecordedCall, Value, aten, flat
from shardir.interop.private.op_schemas import OpOverload, schema_of
from shardir.interop.private.tensor_meta import Meta
from shardir.support.errors import ShardirError

_NO_AXES = frozenset[Axis]()


class TapeBuilder:
    """Records calls on `Value`s. `origin` tells which module and source line is running."""

    def __init__(self, origin: Callable[[], Origin | None] = lambda: None) -> None:
        self.origin = origin
        self.next_draw_along = _NO_AXES
        """The manual axes along which the next random call gives each rank its own numbers."""
        self.frozen_before = -1
        """In a branch of `torch.cond`, the time at which it began. Older memory is read-only."""
        self.inexact: ShardirError | None = None
        """The error to raise if random numbers must be exactly those of one device."""

    def note_inexact(self, cause: str) -> None:
        """Notes that a program cannot draw the numbers that one device would."""
        message = f'{cause}, which cannot be those of one device; leave out rng="exact"'
        self.inexact = self.inexact or error_here(message)

    def record(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any]
    ) -> RecordedCall:
        """Records a call. `results` has a `Meta` for each result that is a tensor."""
        operands = [item for item in flat([*args, *kwargs.values()]) if type(item) is Value]
        call = RecordedCall(op, args, kwargs, operands, self.origin())
        varies = False
        last_draw = -1
        manual = _NO_AXES
        for operand in operands:
            varies = varies or operand.varies
            last_draw = max(last_draw, operand.last_draw)
            if operand.manual:
                manual |= operand.manual
        if schema_of(op).is_random:
            last_draw = call.time
            if self.next_draw_along:
                call.draws_along = manual = manual | self.next_draw_along
                self.next_draw_along = _NO_AXES
                self.note_inexact("each rank of a manual region draws its own random numbers")
        call.results = [
            Value(x, call, None, varies, last_draw, False, manual) if type(x) is Meta else None
            for x in results
        ]
        return call

    def emit(self, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        """Records a call with one result, and returns that."""
        return self.record(op, args, kwargs, [infer(op, args, kwargs)]).results[0]

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.meta.dtype == dtype:
            return value
        return self.emit(aten._to_copy.default, value, dtype=dtype)
