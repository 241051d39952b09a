"""Which of Python's numbers a symbol can stand for."""

import math
from typing import Any, cast

import numpy as np

LARGEST = 1 << 53
"""Up to here, a float holds every integer exactly."""


def kind_of(value: Any) -> type | None:
    """Returns `int` or `float` if a symbol of that kind can stand for the value.

    Returns None for anything that must stay as it is, such as a bool, an enum or an infinity.
    """
    if type(value) is int:
        return int if abs(value) <= LARGEST else None
    # A schedule that uses NumPy gives a `np.float64`.
    is_float = type(value) is float or type(value) is np.float64
    return float if is_float and math.isfinite(cast(float, value)) else None
