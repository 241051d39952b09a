"""Where a tensor's NaN or infinity came from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Literal, NamedTuple

import torch
from xdsl.ir import Operation, SSAValue

from shardir.dialects.base import Op
from shardir.dialects.dist.collectives import CommunicationOp, WaitOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.origin import Phase, origin_of, position_of
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.optim import FusedUpdateOp

Reached = Literal["the loss", "a gradient", "the state", "the output", "another rank"]


class Severity(IntEnum):
    """The worst element of a tensor."""

    FINITE = 0
    MINUS_INF = 1
    INF = 2
    NAN = 3

    def __str__(self) -> str:
        return ("finite", "-inf", "inf", "NaN")[self]


def kind_of(tensor: torch.Tensor) -> Severity:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() or not tensor.numel():
        return Severity.FINITE
    low, high = map(float, (tensor if tensor.element_size() > 1 else tensor.float()).aminmax())
    if math.isnan(high):
        return Severity.NAN
    return Severity.INF if high == math.inf else Severity.MINUS_INF if low == -math.inf else Severity.FINITE


class Finding(NamedTuple):
    """A source and what it has reached, as plain data for other processes. The least is the likeliest cause."""

    is_received: bool
    may_be_harmless: bool
    phase: int
    time: int
    reached: Reached
    description: str
    position: str | None


class Source(NamedTuple):
    """The first value that was not finite."""

    value: SSAValue
    kind: Severity
    time: int

    @property
    def is_received(self) -> bool:
        """Another rank knows the real source."""
        return isinstance(self.value.owner, CommunicationOp | ExchangeOp | WaitOp)

    @property
    def is_deliberate(self) -> bool:
        """An infinity that the model spells out, or a -inf in the batch, the state or a constant."""
        op = self.value.owner
        if self.kind is Severity.NAN or self.is_received:
            return False
        if isinstance(op, Op) and any(isinstance(arg, float) and math.isinf(arg) for arg in op.args.values()):
            return True
        return self.kind is Severity.MINUS_INF and not (isinstance(op, Operation) and op.operands)

    def __str__(self) -> str:
        op = self.value.owner
        if not isinstance(op, Operation):
            return f"the batch holds {self.kind}" + (f" in {name!r}" if (name := self.value.name_hint) else "")
        if isinstance(op, LoadOp):
            return f"{op.symbol!r} holds {self.kind} from before this step"
        phase, module, *_ = origin_of(op)
        if isinstance(op, FusedUpdateOp):
            return f"the optimizer gives {self.kind} in the update phase"
        name = (isinstance(op, Op) and op.arg("target")) or op.name
        inside = f" of module {module!r}" if module and phase != Phase.UPDATE else ""
        return f"{name} gives {self.kind} in the {phase} phase{inside}"


class Taint(NamedTuple):
    """What a value that is not finite carries along."""

    kind: Severity
    source: Source

    @property
    def may_be_mask(self) -> bool:
        return self.kind is Severity.MINUS_INF or (self.kind is Severity.INF and self.source.is_deliberate)

    def finding(self, reached: Reached) -> Finding:
        source, op = self.source, self.source.value.owner
        phase = list(Phase).index(origin_of(op).phase) if isinstance(op, Operation) else 0
        position = position_of(op) if isinstance(op, Operation) else None
        may_be_harmless = reached == "another rank" and self.may_be_mask
        return Finding(source.is_received, may_be_harmless, phase, source.time, reached, str(source), position)


def taint_of(value: SSAValue, kind: Severity, inherited: Sequence[Taint], time: int) -> Taint:
    """A value takes the source of its worst operand. An op that makes NaN of a mask is a source itself."""
    own = Source(value, kind, time)
    causes = [taint for taint in inherited if kind is not Severity.NAN or not taint.source.is_deliberate]
    worst = min(causes, key=lambda taint: (taint.source.is_deliberate, -taint.kind, taint.source.time), default=None)
    if worst is None or (own.is_received and worst.kind < kind):
        return Taint(kind, own)
    return Taint(kind, worst.source)
