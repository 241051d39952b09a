"""Torch's type promotion, on the IR's names for dtypes."""

from collections.abc import Iterable
from functools import reduce

from shardir.dialects.dist.types import ITEM_SIZES, Tensor, is_float

DEFAULT_FLOAT = "float"
"""Stands for torch's default dtype, which may be any float.

Python's floats take it, and so do the quotients of integers.
"""

_OF_NUMBERS = {bool: "i1", int: "i64", float: DEFAULT_FLOAT}
_BOOL, _INTEGER, _FLOAT, _COMPLEX = range(4)


def promoted(tensors: Iterable[Tensor], numbers: Iterable[bool | int | float] = ()) -> str:
    """Returns the dtype in which torch computes with these operands.

    Tensors with dims decide. Those without, and then numbers, count only if they are of a higher
    category: bf16 times an f32 scalar is bf16, but i64 times an f32 scalar is f32.
    """
    tensors = list(tensors)
    tiers = (
        [tensor.dtype for tensor in tensors if tensor.shape],
        [tensor.dtype for tensor in tensors if not tensor.shape],
        [_OF_NUMBERS[type(number)] for number in numbers],
    )
    return reduce(_across_tiers, (reduce(_within_tier, tier) for tier in tiers if tier))


def is_integral(dtype: str) -> bool:
    return _category(dtype) <= _INTEGER


def real_part(dtype: str) -> str:
    return dtype.removeprefix("complex<").removesuffix(">")


def complex_of(dtype: str) -> str:
    name = f"complex<{real_part(dtype)}>"
    return name if name in ITEM_SIZES else "complex<f32>"


def _category(dtype: str) -> int:
    if dtype.startswith("complex"):
        return _COMPLEX
    if is_float(dtype):
        return _FLOAT
    return _BOOL if dtype == "i1" else _INTEGER


def _across_tiers(decisive: str, weaker: str) -> str:
    """Promotes two dtypes, of which `weaker` counts only if it is of a higher category."""
    if _category(weaker) <= _category(decisive):
        return decisive
    return complex_of(decisive) if _category(decisive) == _FLOAT else weaker


def _within_tier(one: str, other: str) -> str:
    """Promotes two dtypes that count equally, as `torch.promote_types` does."""
    low, high = sorted((one, other), key=_category)
    if _category(high) == _COMPLEX and _category(low) >= _FLOAT:
        return complex_of(_within_tier(real_part(low), real_part(high)))
    if low == high or _category(low) < _category(high):
        return high
    narrow, wide = sorted((one, other), key=ITEM_SIZES.__getitem__)
    if ITEM_SIZES[narrow] < ITEM_SIZES[wide]:
        return wide
    # This is f16 with bf16, or i8 with ui8, of which neither holds the other.
    return "f32" if is_float(wide) else "i16"
