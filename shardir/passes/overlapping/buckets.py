"""Buckets of collectives, and how large they may be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from shardir.dialects.blocks.repetition import Repetition
from shardir.dialects.dist.collectives import AllReduceOp, CommunicationOp
from shardir.dialects.dist.types import is_tensor, tensor_of

MAX_BUCKET = 32 << 20
MIN_BUCKET = 1 << 10
MIN_ALL_REDUCE_BUCKET = 1 << 20
"""An all-reduce works in place, so a large bucket costs it no memory."""


@dataclass(eq=False)
class Bucket:
    """Collectives that are merged into one. In an order of ops, it marks where they start."""

    members: list[CommunicationOp] = field(default_factory=list)
    bytes: int = 0

    def add(self, op: CommunicationOp) -> None:
        self.members.append(op)
        self.bytes += bytes_of(op)


class Wait(NamedTuple):
    """Marks, in an order of ops, where a bucket is waited for."""

    bucket: Bucket


class Limits:
    """How many bytes each kind of collective may put in a bucket, and have in flight.

    `bucket` bounds one bucket, and `in_flight` the buckets that have started and not been waited
    for. By default they follow the program's sizes, so that a small model still overlaps and a
    large one fits. `share` scales them down.
    """

    def __init__(
        self,
        ops: Sequence[Operation],
        repetition: Repetition,
        bucket: int | None,
        in_flight: int | None,
        share: float,
    ) -> None:
        self.repetition = repetition
        self.bucket: dict[type, int] = {}
        self.in_flight: dict[type, int] = {}
        for kind, sizes in _sizes_by_kind(ops, repetition).items():
            size = _default_bucket(kind, sizes) if bucket is None else bucket
            bound = max(size, default_in_flight(sizes)) if in_flight is None else in_flight
            self.in_flight[kind] = int(share * bound)
            self.bucket[kind] = min(size, self.in_flight[kind])
        tensors = (value for op in ops for value in op.results if is_tensor(value))
        largest = max((tensor_of(value).bytes for value in tensors), default=0)
        self._small = max(largest // 64, 8)

    def key_of(self, op: CommunicationOp) -> tuple[object, ...]:
        """Returns a key that is equal for collectives which can share a bucket."""
        kind = op.bucket_key(*op.layouts[0], tensor_of(op.results[0]).dtype)
        return *kind, self.repetition.stack_of.get(op)

    def has_room(self, bucket: Bucket, op: CommunicationOp) -> bool:
        return bucket.bytes + bytes_of(op) <= self.bucket[type(op)]

    def are_small(self, values: Sequence[SSAValue]) -> bool:
        """Returns whether it makes no difference to memory when these values are made and freed."""
        return all(
            not is_tensor(value) or tensor_of(value).bytes <= self._small for value in values
        )


def _sizes_by_kind(ops: Sequence[Operation], repetition: Repetition) -> dict[type, list[int]]:
    sizes: dict[type, list[int]] = {}
    for op in ops:
        if isinstance(op, CommunicationOp):
            sizes.setdefault(type(op), []).extend([bytes_of(op)] * repetition.count(op))
    return sizes


def _default_bucket(kind: type, sizes: list[int]) -> int:
    """Returns an eighth of all the bytes, so that several buckets can overlap.

    A bucket that needs a buffer holds only a few typical tensors.
    """
    eighth = sum(sizes) // 8
    if kind is AllReduceOp:
        wanted = max(eighth, MIN_ALL_REDUCE_BUCKET)
    else:
        wanted = min(eighth, 5 * _weighted_median(sizes) // 2)
    return min(max(wanted, MIN_BUCKET), MAX_BUCKET)


def default_in_flight(sizes: list[int]) -> int:
    """Returns the bytes of about one layer, which has about four typical weights."""
    return min(sum(sizes) // 8, 4 * _weighted_median(sizes))


def _weighted_median(sizes: list[int]) -> int:
    """Returns the size of the tensor that the middle byte belongs to, with the tensors sorted."""
    ordered = sorted(sizes)
    total = sum(sizes)
    running = zip(ordered, accumulate(ordered), strict=True)
    return next(size for size, so_far in running if 2 * so_far >= total)


def bytes_of(op: CommunicationOp) -> int:
    """Returns the size of a collective's operand or of its result, whichever is larger."""
    return max(tensor_of(op.operands[0]).bytes, tensor_of(op.results[0]).bytes)
