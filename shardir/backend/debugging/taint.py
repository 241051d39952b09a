"""Describes where a tensor's NaN or infinity came from, and decides which operand is to blame."""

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
    """What the worst element of a tensor is."""

    FINITE = 0
    MINUS_INF = 1
    INF = 2
    NAN = 3

    def __str__(self) -> str:
        return ("finite", "-inf", "inf", "NaN")[self]


def severity_of(tensor: torch.Tensor) -> Severity:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() or not tensor.numel():
        return Severity.FINITE
    if tensor.element_size() == 1:  # `aminmax` takes no fp8
        tensor = tensor.float()
    low, high = map(float, tensor.aminmax())
    if math.isnan(high):
        return Severity.NAN
    if high == math.inf:
        return Severity.INF
    return Severity.MINUS_INF if low == -math.inf else Severity.FINITE


class Finding(NamedTuple):
    """A cause and what it has reached, as plain data that other processes can be sent.

    The fields are ordered so that the least finding is the likeliest root of the trouble.
    """

    is_received: bool
    may_be_harmless: bool
    phase: int
    time: int
    reached: Reached
    description: str
    position: str | None


class FirstFault(NamedTuple):
    """The value at which a NaN or an infinity first appeared."""

    value: SSAValue
    severity: Severity
    time: int

    @property
    def is_received(self) -> bool:
        """Whether it came from another rank, which then knows the real cause."""
        return isinstance(self.value.owner, CommunicationOp | ExchangeOp | WaitOp)

    @property
    def is_deliberate(self) -> bool:
        """Whether it is an infinity that the model spells out, or a -inf that no op computed.

        The latter lies in the batch, the state or a constant.
        """
        op = self.value.owner
        if self.severity is Severity.NAN or self.is_received:
            return False
        args = op.args.values() if isinstance(op, Op) else ()
        if any(isinstance(arg, float) and math.isinf(arg) for arg in args):
            return True
        is_computed = isinstance(op, Operation) and op.operands
        return self.severity is Severity.MINUS_INF and not is_computed

    def __str__(self) -> str:
        op = self.value.owner
        if not isinstance(op, Operation):
            inside = f" in {self.value.name_hint!r}" if self.value.name_hint else ""
            return f"the batch holds {self.severity}{inside}"
        if isinstance(op, LoadOp):
            return f"{op.symbol!r} holds {self.severity} from before this step"
        phase, module, *_ = origin_of(op)
        if isinstance(op, FusedUpdateOp):
            return f"the optimizer gives {self.severity} in the update phase"
        name = (isinstance(op, Op) and op.arg("target")) or op.name
        inside = f" of module {module!r}" if module and phase != Phase.UPDATE else ""
        return f"{name} gives {self.severity} in the {phase} phase{inside}"


class Taint(NamedTuple):
    """What a value that is not finite carries along: how bad it is, and what caused that."""

    severity: Severity
    cause: FirstFault

    @property
    def may_be_mask(self) -> bool:
        if self.severity is Severity.INF:
            return self.cause.is_deliberate
        return self.severity is Severity.MINUS_INF

    def finding(self, reached: Reached) -> Finding:
        cause = self.cause
        op = self.cause.value.owner
        phase = list(Phase).index(origin_of(op).phase) if isinstance(op, Operation) else 0
        position = position_of(op) if isinstance(op, Operation) else None
        may_be_harmless = reached == "another rank" and self.may_be_mask
        return Finding(
            cause.is_received, may_be_harmless, phase, cause.time, reached, str(cause), position
        )


def taint_of(value: SSAValue, severity: Severity, inherited: Sequence[Taint], time: int) -> Taint:
    """Returns the taint of a value that is not finite, given those of its operands.

    It takes the cause of its worst operand, or is a cause itself if none is to blame.
    """
    own = FirstFault(value, severity, time)
    if severity is Severity.NAN:  # if an op makes NaN of a mask, the op is to blame
        inherited = [taint for taint in inherited if not taint.cause.is_deliberate]
    worst = min(inherited, key=_order_of_blame, default=None)
    if worst is None or (own.is_received and worst.severity < severity):
        return Taint(severity, own)
    return Taint(severity, worst.cause)


def _order_of_blame(taint: Taint) -> tuple[bool, int, int]:
    """Puts accidents before deliberate infinities, then worse before better, then earlier first."""
    return taint.cause.is_deliberate, -taint.severity, taint.cause.time
