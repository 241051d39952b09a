"""Sizes, and other numbers, that are known only when a step runs.

Every function here also takes plain numbers.
"""

from shardir.dialects.sizes import operators as operators
from shardir.dialects.sizes.calls import (
    ceildiv,
    chunk,
    chunk_start,
    floor,
    maximum,
    minimum,
    real,
    substitute,
)
from shardir.dialects.sizes.division import divides, divisors, gcd
from shardir.dialects.sizes.evaluation import (
    FUNCTIONS,
    Values,
    estimate,
    evaluate,
    symbols_in,
    upper_bound,
)
from shardir.dialects.sizes.expr import (
    Expr,
    Number,
    Real,
    Size,
    Symbol,
    Symbolic,
    SymbolicError,
    is_static,
)
from shardir.dialects.sizes.guards import Guard, GuardedSizes
from shardir.dialects.sizes.intervals import always_at_most, bounds

__all__ = [
    "FUNCTIONS",
    "Expr",
    "Guard",
    "GuardedSizes",
    "Number",
    "Real",
    "Size",
    "Symbol",
    "Symbolic",
    "SymbolicError",
    "Values",
    "always_at_most",
    "bounds",
    "ceildiv",
    "chunk",
    "chunk_start",
    "divides",
    "divisors",
    "estimate",
    "evaluate",
    "floor",
    "gcd",
    "is_static",
    "maximum",
    "minimum",
    "real",
    "substitute",
    "symbols_in",
    "upper_bound",
]
