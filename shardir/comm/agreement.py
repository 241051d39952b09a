"""Keeping processes in step: they all carry on, or they all raise the same error."""

import hashlib
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

from xdsl.ir import Attribute, Operation, SSAValue

from shardir.comm.groups import PeerError
from shardir.comm.in_step.status import reason_of
from shardir.dialects.dist.origin import ORIGIN
from shardir.support.errors import ShardirError

T = TypeVar("T")

Exchange = Callable[[Any], list[Any]]
"""An all-gather of Python objects, with one item for each process."""


def together(
    exchange: Exchange, work: Callable[[], T], share: Callable[[T], Any] | None = None
) -> tuple[T, list[Any]]:
    """Does `work` in every process, and returns this one's result and what each `share`s of its own.

    If it fails anywhere it raises everywhere, so that no process is left waiting in a later collective.
    """
    try:
        result = work()
        shared = share(result) if share else None
    except Exception as error:
        # If the exchange fails too, it explains a lost peer. Any other error says more than it does.
        with nullcontext() if isinstance(error, PeerError) else suppress(ShardirError):
            exchange((reason_of(error), None))
        raise
    outcomes = exchange((None, shared))
    for rank, (message, _) in enumerate(outcomes):
        if message is not None:
            raise ShardirError(f"{message} (on rank {rank})")
    return result, [shared for _, shared in outcomes]


def gather(exchange: Exchange, work: Callable[[], T]) -> list[T]:
    """Every process's result of `work`."""
    return together(exchange, work, lambda result: result)[1]


def fingerprint(module: Operation) -> str:
    """A digest of what a program computes. It leaves out source paths, which differ between machines."""
    digest = hashlib.sha256()
    numbers: dict[SSAValue, int] = {}
    spellings: dict[int, str] = {}

    def spell(attr: Attribute) -> str:
        if id(attr) not in spellings:
            spellings[id(attr)] = str(attr)
        return spellings[id(attr)]

    for op in module.walk():
        defined = [
            *op.results,
            *(arg for region in op.regions for block in region.blocks for arg in block.args),
        ]
        numbers |= {value: len(numbers) + i for i, value in enumerate(defined)}
        attrs = sorted(
            (key, spell(attr))
            for key, attr in (op.attributes | op.properties).items()
            if key != ORIGIN
        )
        operands, types = (
            [numbers[value] for value in op.operands],
            [spell(value.type) for value in defined],
        )
        digest.update(repr((op.name, operands, attrs, types)).encode())
    return digest.hexdigest()


def require_same_program(fingerprints: list[str]) -> None:
    if others := [rank for rank, digest in enumerate(fingerprints) if digest != fingerprints[0]]:
        raise ShardirError(
            f"rank 0 and rank {others[0]} compiled different programs; every rank must pass the same model, batch "
            "shapes, mesh, optimizer and options. If the order of a set decides what the model computes, sort the set, "
            "or give all ranks one PYTHONHASHSEED"
        )
