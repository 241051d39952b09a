"""The IR's symbolic values, inside torch's `SymInt`, `SymFloat` and `SymBool`.

Those three hand all their work to a node. Torch's own node computes with SymPy, which makes a trace several times
slower, and its results would have to be translated. This one computes with the IR's sizes.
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
    """A plain number stays as it is."""
    if isinstance(value, Symbolic):
        node: Any = node_of(
            value
        )  # torch takes any object with a node's methods, but its types list only its own
        return torch.SymInt(node) if isinstance(value, Expr) else torch.SymFloat(node)
    return value


def from_torch(value: Any) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, torch.SymBool):
        return bool(value)
    return value.node.value if isinstance(value, SYMBOLIC_TYPES) else value  # pyright: ignore[reportAttributeAccessIssue]


def _lifted(function: Callable[..., Any]) -> Callable[..., Node]:
    return lambda *nodes: node_of(function(*[node.value for node in nodes]))


def _on_plain_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what the IR has no expression of that rounds as Python does."""
    return lambda *values: function(*map(fixed, values))


def _divided(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: (
        function(fixed(a), fixed(b)) if _is_float(a) or _is_float(b) else function(a, b)
    )


def _is_float(value: Any) -> bool:
    return isinstance(value, float | Real)


def _power(base: Any, exponent: Any) -> Any:
    return math.prod([base] * fixed(exponent))


def _truncated(value: Any) -> Any:
    return floor(value) if is_at_most(0, value) else -floor(-value)


class _ShapeEnv:
    """What torch's shape functions ask of a node's environment."""

    def evaluate_sym_node(self, node: Node, size_oblivious: bool, fallback_value: bool) -> bool:
        return node.guard_or(fallback_value)

    def _maybe_evaluate_static(self, value: Condition) -> bool | None:
        return value if isinstance(value, bool) else None


class Node:
    """Holds a size, a float or a condition. The names of its methods are those that torch calls."""

    __slots__ = ("pytype", "value")
    shape_env = _ShapeEnv()

    def __init__(self, value: Any) -> None:
        self.value = value
        self.pytype = (
            bool
            if isinstance(value, bool | Guard | Junction)
            else float
            if _is_float(value)
            else int
        )

    add, sub, mul, neg, pos = map(
        _lifted, (operator.add, operator.sub, operator.mul, operator.neg, lambda a: a)
    )
    truediv = int_truediv = float_truediv = _lifted(operator.truediv)
    floordiv = int_floordiv = _lifted(_divided(operator.floordiv))
    mod = _lifted(_divided(operator.mod))
    pow = float_pow = _lifted(lambda a, b: real("pow", a, b))
    pow_by_natural = _lifted(_power)
    abs = _lifted(lambda a: a if is_at_most(0, a) else -a)
    floor, ceil, trunc = _lifted(floor), _lifted(lambda a: -floor(-a)), _lifted(_truncated)
    sym_float = _lifted(
        lambda a: a if _is_float(a) else real("float", a if isinstance(a, Expr) else int(decide(a)))
    )
    # Deciding these keeps sizes simple. Torch uses them mostly to say that a size is not 0.
    sym_max = _lifted(lambda a, b: a if is_at_most(b, a) else b)
    sym_min = _lifted(lambda a, b: a if is_at_most(a, b) else b)
    is_integer = _lifted(_on_plain_numbers(float.is_integer))
    bitwise_and, bitwise_or, lshift, rshift = (
        _lifted(_on_plain_numbers(function))
        for function in (operator.and_, operator.or_, operator.lshift, operator.rshift)
    )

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

    def sym_sum(self, nodes: Sequence[Node]) -> Node:
        return node_of(sum(node.value for node in nodes))

    def sym_sqrt(self) -> Node:
        return node_of(real("sqrt", self.value))

    def round(self, digits: int | None = None) -> Node:
        return node_of(round(fixed(self.value), digits))

    def wrap_int(self, number: float) -> Node:
        return node_of(number)

    wrap_float = wrap_bool = wrap_int

    def clone(self) -> Node:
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
        """Torch asks this before it takes a SymPy expression apart."""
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
        """Only torch's C++ names a file. It tests for a size of 1 to save a copy or a sum, which changes no value."""
        is_shortcut = bool(file) and isinstance(self.value, Guard) and self.value.relation != "ge"
        return self.guard_or(at_examples(self.value)) if is_shortcut else self.bool_()

    def statically_known_true(self, *where: object) -> bool:
        return self.value is True

    def guard_or_false(self, *where: object) -> bool:
        return self.guard_or(False)

    def guard_or_true(self, *where: object) -> bool:
        return self.guard_or(True)

    def guard_or(self, general: bool) -> bool:
        """Torch asks so where the outcome `general` is right in either case, and the other only a shortcut.

        We take its word where the shortcut is for a dim of size 1, so that a last batch of one row needs no program
        of its own.
        """
        wanted = self.value if general else negated(self.value)
        return general if at_examples(wanted) and _unless_size_1(wanted) else decide(self.value)

    def _graph_repr(self) -> Any:
        return repr(self.value)

    str = _graph_repr


@lru_cache(maxsize=1 << 14, typed=True)
def node_of(value: Any) -> Node:
    return Node(value)


def _equal(a: Any, b: Any) -> Condition:
    if isinstance(a, Guard | Junction) or isinstance(b, Guard | Junction):
        return decide(a) == decide(b)
    return compare("eq", a, b)


@lru_cache(maxsize=1 << 12)
def _unless_size_1(condition: Condition) -> bool:
    """Whether a condition holds wherever no symbol is 1."""
    if isinstance(condition, Junction):
        return (all if condition.needs_all else any)(map(_unless_size_1, condition.parts))
    if isinstance(condition, bool):
        return condition
    try:
        size = evaluate(
            condition.size,
            {symbol.name: Symbol(symbol.name, 2, 2) for symbol in symbols_in(condition)},
        )
    except SymbolicError:
        return False
    if condition.relation == "ge":
        return compare("ge", size, 0) is True
    return condition.relation == "ne" and compare("eq", size, 0) is False
