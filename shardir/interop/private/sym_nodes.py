"""The IR's symbolic values, inside torch's `SymInt`, `SymFloat` and `SymBool`.

Those three hand all their work to a node. Torch's own node computes with SymPy, which makes a trace
several times slower, and its results would have to be translated. This one computes with the IR's
sizes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from shardir.dialects.sizes import (
    Expr,
    Guard,
    Real,
    Symbol,
    Symbolic,
    SymbolicError,
    estimate,
    evaluate,
    floor,
    real,
    symbols_in,
)
from shardir.interop.assumptions import (
    Condition,
    Junction,
    at_examples,
    compare,
    decide,
    fixed,
    is_at_most,
    joined,
    negated,
)

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


def to_torch(value: Any) -> Any:
    """Returns a `SymInt` for a symbolic size, a `SymFloat` for such a float, or else `value`."""
    if isinstance(value, Symbolic):
        # Torch takes any object with a node's methods, but its types list only its own.
        node: Any = node_of(value)
        return torch.SymInt(node) if isinstance(value, Expr) else torch.SymFloat(node)
    return value


def from_torch(value: Any) -> Any:
    """Returns the IR's value for a `SymInt` or a `SymFloat`. A `SymBool` is decided."""
    if type(value) is int:
        return value
    if isinstance(value, torch.SymBool):
        return bool(value)
    if isinstance(value, SYMBOLIC_TYPES):
        return value.node.value  # pyright: ignore[reportAttributeAccessIssue]
    return value


def _lifted(function: Callable[..., Any]) -> Callable[..., SymbolNode]:
    """Returns a method of nodes that applies `function` to their values."""
    return lambda *nodes: node_of(function(*[node.value for node in nodes]))


def _on_plain_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` with its arguments fixed, for what the IR has no exact expression of."""
    return lambda *values: function(*map(fixed, values))


def _symbolic_for_integers(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Returns `//` or `%` such that floats are fixed, since the IR has them only for integers."""

    def divide(a: Any, b: Any) -> Any:
        if _is_float(a) or _is_float(b):
            return function(fixed(a), fixed(b))
        return function(a, b)

    return divide


def _is_float(value: Any) -> bool:
    return isinstance(value, float | Real)


def _power(base: Any, exponent: Any) -> Any:
    return math.prod([base] * fixed(exponent))


def _truncated(value: Any) -> Any:
    return floor(value) if is_at_most(0, value) else -floor(-value)


def _as_float(value: Any) -> Any:
    if _is_float(value):
        return value
    return real("float", value if isinstance(value, Expr) else int(decide(value)))


def _python_type(value: Any) -> type:
    if isinstance(value, bool | Guard | Junction):
        return bool
    return float if _is_float(value) else int


class _ShapeEnv:
    """What torch's shape functions ask of a node's environment."""

    def evaluate_sym_node(
        self, node: SymbolNode, size_oblivious: bool, fallback_value: bool
    ) -> bool:
        return node.guard_or(fallback_value)

    def _maybe_evaluate_static(self, value: Condition) -> bool | None:
        return value if isinstance(value, bool) else None


class SymbolNode:
    """Holds a size, a float or a condition. The names of its methods are those that torch calls."""

    __slots__ = ("pytype", "value")
    shape_env = _ShapeEnv()

    def __init__(self, value: Any) -> None:
        self.value = value
        self.pytype = _python_type(value)

    add = _lifted(operator.add)
    sub = _lifted(operator.sub)
    mul = _lifted(operator.mul)
    neg = _lifted(operator.neg)
    pos = _lifted(lambda a: a)
    truediv = int_truediv = float_truediv = _lifted(operator.truediv)
    floordiv = int_floordiv = _lifted(_symbolic_for_integers(operator.floordiv))
    mod = _lifted(_symbolic_for_integers(operator.mod))
    pow = float_pow = _lifted(lambda a, b: real("pow", a, b))
    pow_by_natural = _lifted(_power)
    abs = _lifted(lambda a: a if is_at_most(0, a) else -a)
    floor = _lifted(floor)
    ceil = _lifted(lambda a: -floor(-a))
    trunc = _lifted(_truncated)
    sym_float = _lifted(_as_float)
    # Deciding these keeps sizes simple. Torch uses them mostly to say that a size is not 0.
    sym_max = _lifted(lambda a, b: a if is_at_most(b, a) else b)
    sym_min = _lifted(lambda a, b: a if is_at_most(a, b) else b)
    is_integer = _lifted(_on_plain_numbers(float.is_integer))
    bitwise_and = _lifted(_on_plain_numbers(operator.and_))
    bitwise_or = _lifted(_on_plain_numbers(operator.or_))
    lshift = _lifted(_on_plain_numbers(operator.lshift))
    rshift = _lifted(_on_plain_numbers(operator.rshift))

    eq = _lifted(lambda a, b: _equal(a, b))
    ne = _lifted(lambda a, b: negated(_equal(a, b)))
    ge = _lifted(lambda a, b: compare("ge", a, b))
    le = _lifted(lambda a, b: compare("ge", b, a))
    gt = _lifted(lambda a, b: negated(compare("ge", b, a)))
    lt = _lifted(lambda a, b: negated(compare("ge", a, b)))
    sym_and = _lifted(lambda a, b: joined(a, b, needs_all=True))
    sym_or = _lifted(lambda a, b: joined(a, b, needs_all=False))
    sym_not = _lifted(negated)
    sym_ite = _lifted(lambda condition, a, b: a if decide(condition) else b)

    def sym_sum(self, nodes: Sequence[SymbolNode]) -> SymbolNode:
        return node_of(sum(node.value for node in nodes))

    def sym_sqrt(self) -> SymbolNode:
        return node_of(real("sqrt", self.value))

    def round(self, digits: int | None = None) -> SymbolNode:
        return node_of(round(fixed(self.value), digits))

    def wrap_int(self, number: float) -> SymbolNode:
        return node_of(number)

    wrap_float = wrap_bool = wrap_int

    def clone(self) -> SymbolNode:
        return self

    def is_int(self) -> bool:
        return self.pytype is int

    def is_float(self) -> bool:
        return self.pytype is float

    def is_bool(self) -> bool:
        return self.pytype is bool

    def is_constant(self) -> bool:
        return isinstance(self.value, int | float)

    def is_symbolic(self) -> bool:
        """Returns False, since torch would otherwise take `expr` apart as a SymPy expression."""
        return False

    is_nested_int = is_symbolic

    def has_hint(self) -> bool:
        return True

    @property
    def hint(self) -> Any:
        return at_examples(self.value) if self.pytype is bool else estimate(self.value)

    _hint = hint
    expr = property(lambda self: self.value)

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def guard_int(self, *where: object) -> Any:
        return fixed(self.value)

    int_ = guard_float = guard_int

    def bool_(self, *where: object) -> bool:
        return decide(self.value if self.pytype is bool else negated(compare("eq", self.value, 0)))

    expect_true = guard_size_oblivious = bool_

    def guard_bool(self, file: object = "", line: int = 0) -> bool:
        """Decides the condition, but where it can with no guard for a shortcut of torch's C++.

        Only the C++ names a file. It tests for a size of 1 to save a copy or a sum, which changes
        no value.
        """
        is_shortcut = bool(file) and isinstance(self.value, Guard) and self.value.relation != "ge"
        return self.guard_or(at_examples(self.value)) if is_shortcut else self.bool_()

    def statically_known_true(self, *where: object) -> bool:
        return self.value is True

    def guard_or_false(self, *where: object) -> bool:
        return self.guard_or(False)

    def guard_or_true(self, *where: object) -> bool:
        return self.guard_or(True)

    def guard_or(self, general: bool) -> bool:
        """Returns `general` with no guard if that is safe, or else decides the condition.

        Torch asks in this way where the outcome `general` is right in either case, and the other is
        only a shortcut. We take its word where the shortcut is for a dim of size 1, so that a last
        batch of one row needs no program of its own.
        """
        wanted = self.value if general else negated(self.value)
        return general if at_examples(wanted) and _unless_size_1(wanted) else decide(self.value)

    def _graph_repr(self) -> Any:
        return repr(self.value)

    str = _graph_repr


@lru_cache(maxsize=1 << 14, typed=True)
def node_of(value: Any) -> SymbolNode:
    """Returns the node that holds a size, a float or a condition."""
    return SymbolNode(value)


def _equal(a: Any, b: Any) -> Condition:
    if isinstance(a, Guard | Junction) or isinstance(b, Guard | Junction):
        return decide(a) == decide(b)
    return compare("eq", a, b)


@lru_cache(maxsize=1 << 12)
def _unless_size_1(condition: Condition) -> bool:
    """Returns whether a condition holds wherever no symbol is 1."""
    if isinstance(condition, Junction):
        return (all if condition.needs_all else any)(map(_unless_size_1, condition.parts))
    if isinstance(condition, bool):
        return condition
    try:
        from_2_up = {symbol.name: Symbol(symbol.name, 2, 2) for symbol in symbols_in(condition)}
        size = evaluate(condition.size, from_2_up)
    except SymbolicError:
        return False
    if condition.relation == "ge":
        return compare("ge", size, 0) is True
    return condition.relation == "ne" and compare("eq", size, 0) is False
