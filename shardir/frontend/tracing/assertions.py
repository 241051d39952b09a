"""Records the model's checks of tensors' values as assertions, which its program then makes.

A trace cannot branch on a value. But where one branch only raises, it can take the other, and leave
the check to each step.
"""

import sys
from types import FrameType
from typing import Any

import torch

from shardir.dialects.aten.assertions import error_named
from shardir.frontend.tracing.builder import TapeBuilder
from shardir.frontend.tracing.raising import may_catch, raise_after
from shardir.frontend.tracing.sources import frames_of_model
from shardir.frontend.tracing.tape import Value, aten
from shardir.interop.private import tracing as internals

_LIBRARY = torch.library.Library("shardir", "FRAGMENT")
_LIBRARY.define("assertion(Tensor self, str error, str message) -> Tensor")
_LIBRARY.impl("assertion", lambda self, error, message: self.new_empty(()), "Meta")
_OPS: Any = torch.ops.shardir

_NO_MESSAGE = "a check of the model has failed"


class Assertions:
    """The assertions of one recording, in order."""

    def __init__(self, builder: TapeBuilder) -> None:
        self._builder = builder
        self.values: list[Value] = []
        self.excuses: list[Value] = []
        """Inside `torch.cond`, the booleans that say that the running branch is not taken."""
        self.is_caught = False
        """Whether Python outside the trace may catch a failure, and go on with the model's call."""

    def add(self, condition: Value, error: str = "RuntimeError", message: str = "") -> None:
        """Has each step raise `error` unless all elements of `condition` are true."""
        emit = self._builder.emit
        with internals.untraced():
            holds = self._builder.cast(condition, torch.bool)
            if holds.meta.shape:
                holds = emit(aten.all.default, holds)
            for excuse in self.excuses:
                holds = emit(aten.logical_or.default, holds, excuse)
            error = error if error_named(error) else "RuntimeError"
            self.values.append(emit(_OPS.assertion.default, holds, error, message or _NO_MESSAGE))

    def truth_of(self, value: Value, frame: FrameType, in_call: bool = False) -> bool | None:
        """Returns the truth with which `frame` goes on from testing `value`, and asserts it.

        Returns None unless the other would only raise.
        """
        branch = raise_after(frame, in_call)
        if branch is None or not self.can_assert(value, frame):
            return None
        if branch.when:
            with internals.untraced():
                value = self._builder.emit(aten.logical_not.default, value)
        self.add(value, branch.error, branch.source and f"{_NO_MESSAGE}: {branch.source}")
        return not branch.when

    def add_for_factorization(self, codes: Value, name: str) -> bool:
        """Asserts that a `torch.linalg` op's error codes are zero, and returns whether it could."""
        if is_possible := self.can_assert(codes, sys._getframe(1)):
            with internals.untraced():
                succeeded = self._builder.emit(aten.eq.Scalar, codes, 0)
            self.add(
                succeeded, message=f"{name}: a matrix is singular, or else cannot be factorized"
            )
        return is_possible

    def can_assert(self, condition: Value, frame: FrameType | None) -> bool:
        """Returns whether a failure in `frame` would end the model's call, and on all ranks."""
        is_caught = self.is_caught or any(map(may_catch, frames_of_model(frame)))
        return not condition.manual and not is_caught
