"""Work that the processes do together: they all carry on, or they all raise the same error."""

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
    """Does `work` in every process, and raises in all of them if it fails in any.

    So no process is left waiting in a later collective. Returns this process's result, and what
    `share` makes of each process's result, in the order of the ranks.
    """
    try:
        result = work()
        shared = share(result) if share else None
    except Exception as error:
        # After a lost peer, the exchange's own error may give the cause, so it is let through. Any
        # other error says more than a failed exchange would.
        with nullcontext() if isinstance(error, PeerError) else suppress(ShardirError):
            exchange((reason_of(error), None))
        raise
    outcomes = exchange((None, shared))
    for rank, (message, _) in enumerate(outcomes):
        if message is not None:
            raise ShardirError(f"{message} (on rank {rank})")
    return result, [shared for _, shared in outcomes]


def gather(exchange: Exchange, work: Callable[[], T]) -> list[T]:
    """Returns every process's result of `work`. See `together`."""
    return together(exchange, work, lambda result: result)[1]


def fingerprint(module: Operation) -> str:
    """Returns a digest of what a program computes.

    It leaves out source paths, which differ between machines.
    """
    digest = hashlib.sha256()
    numbers: dict[SSAValue, int] = {}
    spellings: dict[int, str] = {}

    def spell(attr: Attribute) -> str:
        if id(attr) not in spellings:
            spellings[id(attr)] = str(attr)
        return spellings[id(attr)]

    for op in module.walk():
        arguments = (arg for region in op.regions for block in region.blocks for arg in block.args)
        defined = [*op.results, *arguments]
        numbers |= {value: len(numbers) + i for i, value in enumerate(defined)}
        named = (op.attributes | op.properties).items()
        attrs = sorted((key, spell(attr)) for key, attr in named if key != ORIGIN)
        operands = [numbers[value] for value in op.operands]
        types = [spell(value.type) for value in defined]
        digest.update(repr((op.name, operands, attrs, types)).encode())
    return digest.hexdigest()


def require_same_program(fingerprints: list[str]) -> None:
    """Raises unless all ranks' fingerprints are equal."""
    if others := [rank for rank, digest in enumerate(fingerprints) if digest != fingerprints[0]]:
        raise ShardirError(
            f"rank 0 and rank {others[0]} compiled different programs; every rank must pass the "
            "same model, batch shapes, mesh, optimizer and options. If the order of a set "
            "decides what the model computes, sort the set, or give all ranks one PYTHONHASHSEED"
        )
