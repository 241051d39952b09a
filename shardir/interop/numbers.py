"""Python's numbers, as far as a symbol can stand for them."""

import math
from typing import Any, cast

import numpy as np

LARGEST = 1 << 53


def kind_of(value: Any) -> type | None:
    """`int` or `float`, or None for anything that must stay as it is: a bool, an enum, an infinity."""
    if type(value) is int:
        return int if abs(value) <= LARGEST else None
    is_float = (
        type(value) is float or type(value) is np.float64
    )  # which a schedule that uses NumPy gives
    return float if is_float and math.isfinite(cast(float, value)) else None
