"""Cutting back what is in flight, until a program meets its memory limit."""

from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from shardir.passes.cost import estimate


def order_within(
    module: ModuleOp, functions: Sequence[FuncOp], limit: int | None, order: Callable[[float], None]
) -> None:
    """Orders the functions so that the predicted peak stays within `limit`, if it can.

    `order` takes the share of the usual bytes that may be in flight. While the peak is too high,
    this starts again with less, and at last with nothing.
    """
    originals = [function.body.clone() for function in functions] if limit else []
    order(1)
    for share in (1 / 4, 0):
        if not limit or not functions or estimate(module).peak_bytes <= limit:
            break
        for function, original in zip(functions, originals, strict=True):
            function.detach_region(function.body)
            function.add_region(original.clone())
        order(share)
