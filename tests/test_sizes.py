"""Symbolic sizes, against plain integers at every small value of the symbols."""

import itertools
import operator
import pickle
import random

import pytest
from xdsl.context import Context
from xdsl.parser import Parser

from shardir.dialects import sizes
from shardir.dialects.dist.symbols import Binder
from shardir.dialects.sizes import Number, Symbol, SymbolicError, evaluate
from shardir.dialects.sizes.syntax import declare, read_value
from shardir.dialects.text.parser import parse_module
from shardir.support.errors import ShardirError

B, S = Symbol("B", 4, max=7), Symbol("S", 5, min=2)
POINTS = [{"B": b, "S": s} for b, s in itertools.product(range(1, 8), range(2, 12))]


def random_size(rng, depth):
    """A function of `B` and `S`, which takes symbols and ints alike."""
    constant, n = rng.randint(-3, 6), rng.randint(2, 5)
    index = rng.randrange(n)
    if depth == 0:
        return rng.choice([lambda b, s: b, lambda b, s: s, lambda b, s: constant])
    left, right = random_size(rng, depth - 1), random_size(rng, rng.randrange(depth))
    combine = rng.choice(
        [
            *(operator.add, operator.sub, operator.mul, sizes.minimum, sizes.maximum),
            lambda x, y: x // n + y,
            lambda x, y: x % n,
            lambda x, y: x // sizes.maximum(y, 1),
            lambda x, y: sizes.chunk(sizes.maximum(x, 0), n, index),
            lambda x, y: sizes.chunk_start(sizes.maximum(x, 0), n, index),
        ]
    )
    return lambda b, s: combine(left(b, s), right(b, s))


def reread(value):
    parser = Parser(Context(), str(value))
    for symbol in sizes.symbols_in(value):
        declare(parser, symbol)
    return read_value(parser)


def test_expressions_have_the_values_and_bounds_of_plain_arithmetic():
    rng = random.Random(0)
    for _ in range(300):
        function = random_size(rng, 3)
        size = function(B, S)
        low, high = sizes.bounds(size)
        for point in POINTS:
            assert low <= evaluate(size, point) == function(point["B"], point["S"]) <= high, size
        assert reread(size) == size == pickle.loads(pickle.dumps(size))


def test_equal_sizes_have_one_spelling():
    assert (S + 1) * B - B == S * B
    assert (S - 1) // 2 + 1 == (S + 1) // 2
    assert S // 2 // 2 == S // 4 == 2 * S // 8
    assert (B * S + B) // (S + 1) == B
    assert sizes.chunk(8 * S, 4, 3) == 2 * S
    assert sizes.gcd(4 * B * (S - 1), 6 * (S - 1)) == 2 * S - 2


def test_bounds_settle_comparisons():
    assert 0 < B < 8
    assert B * S > B
    assert S // 2 < S
    assert sizes.minimum(S, 4) <= S


@pytest.mark.parametrize(
    "ask", [lambda: B < S, lambda: bool(S % 2), lambda: range(S), lambda: int(B), lambda: [0] * B]
)
def test_nothing_takes_a_value_silently(ask):
    with pytest.raises(SymbolicError, match="known only when the step runs"):
        ask()


def test_floats_round_as_written():
    value = (1e-8 + Number("T", 0.5) / (B * S)) ** -0.5
    assert evaluate(reread(value), {"T": 0.3, "B": 3, "S": 7}) == (1e-8 + 0.3 / 21) ** -0.5


def test_inputs_give_the_symbols_their_values():
    module = parse_module(
        "dist.symbol B {example = 4, max = 7}\ndist.symbol S {example = 5, min = 2}\ndist.guard S ne 9"
    )
    bind = Binder(module, [(B + S, 3), (B, 2 * B)])
    assert bind([(8, 3), (2, 4)]) == {"B": 2, "S": 6}
    for shapes, message in [
        ([(8, 3), (2, 5)], "takes inputs of the shapes"),
        ([(12, 3), (8, 16)], "B to be from 1 to 7"),
        ([(11, 3), (2, 4)], "needs S - 9 != 0, but here S = 9"),
    ]:
        with pytest.raises(ShardirError, match=message):
            bind(shapes)


def test_an_estimate_keeps_ints_apart_from_equal_floats():
    """The bounds of `arange(0.0, 4.0)` must not come back as those of a later slice."""
    assert list(map(type, sizes.estimate((0.0, 4.0, S)))) == [float, float, int]
    assert list(map(type, sizes.estimate((0, 4, S)))) == [int, int, int]
