"""Buckets of collectives, and how large they may be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from shardir.dialects.dist.collectives import AllReduceOp, CommunicationOp
from shardir.dialects.dist.types import is_tensor, tensor_of

MAX_BUCKET = 32 << 20
MIN_BUCKET = 1 << 10
MIN_ALL_REDUCE_BUCKET = 1 << 20
"""An all-reduce works in place, so a large bucket costs it no memory."""


@dataclass(eq=False)
class Bucket:
    """Collectives that start together. In a schedule, it stands where they start."""

    members: list[CommunicationOp] = field(default_factory=list)
    bytes: int = 0

    def add(self, op: CommunicationOp) -> None:
        self.members.append(op)
        self.bytes += bytes_of(op)


class Finish(NamedTuple):
    """Where a schedule waits for a bucket."""

    bucket: Bucket


class Limits:
    """Sizes in bytes. By default they follow the program, so a small model still overlaps and a large one fits."""

    def __init__(self, ops: Sequence[Operation], bucket: int | None, in_flight: int | None, share: float) -> None:
        sizes: dict[type, list[int]] = {}
        for op in ops:
            if isinstance(op, CommunicationOp):
                sizes.setdefault(type(op), []).append(bytes_of(op))
        self.bucket, self.in_flight = dict[type, int](), dict[type, int]()
        for kind, carried in sizes.items():
            # A layer is about four typical weights, and no more than a layer or two should be gathered at once.
            eighth, typical = sum(carried) // 8, _weighted_median(carried)
            wanted = max(eighth, MIN_ALL_REDUCE_BUCKET) if kind is AllReduceOp else min(eighth, 5 * typical // 2)
            size = min(max(wanted, MIN_BUCKET), MAX_BUCKET) if bucket is None else bucket
            bound = max(size, min(eighth, 4 * typical)) if in_flight is None else in_flight
            self.in_flight[kind] = int(share * bound)
            self.bucket[kind] = min(size, self.in_flight[kind])
        largest = max((tensor_of(v).bytes for op in ops for v in op.results if is_tensor(v)), default=0)
        self._small = max(largest // 64, 8)

    def has_room(self, bucket: Bucket, op: CommunicationOp) -> bool:
        return bucket.bytes + bytes_of(op) <= self.bucket[type(op)]

    def are_small(self, values: Sequence[SSAValue]) -> bool:
        """Whether it makes no difference to memory when these values are made and freed."""
        return all(not is_tensor(value) or tensor_of(value).bytes <= self._small for value in values)


def _weighted_median(sizes: list[int]) -> int:
    """The size of the tensor that the middle byte belongs to."""
    sizes, total = sorted(sizes), sum(sizes)
    return next(size for size, so_far in zip(sizes, accumulate(sizes), strict=True) if 2 * so_far >= total)


def bytes_of(op: CommunicationOp) -> int:
    return max(tensor_of(op.operands[0]).bytes, tensor_of(op.results[0]).bytes)


def key_of(op: CommunicationOp) -> tuple[object, ...]:
    return op.bucket_key(*op.layouts[0], tensor_of(op.results[0]).dtype)
