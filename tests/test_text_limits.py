"""Short texts that stand for huge ones get a quick refusal, and ordinary uses of the same syntax still parse."""

import re

import pytest

from shardir import Program, ShardirError
from shardir.dialects.text.limits import check_limits

DOUBLINGS = {
    "array": ("#", "1", "[{0}, {0}]"),
    "dictionary": ("#", "1", "{{a = {0}, b = {0}}}"),
    "tuple": ("!", "f32", "tuple<{0}, {0}>"),
    "function": ("!", "f32", "({0}) -> ({0})"),
    "function over three lines": ("!", "f32", "// a comment\n ({0})\n ->\n ({0})"),
    "encoding": ("!", "f32", "tensor<1xf32, [{0}, {0}]>"),
    "fused location": ("#", "loc(unknown)", "loc(fused[{0}, {0}])"),
    "call site": ("#", "loc(unknown)", "loc(callsite({0} at {0}))"),
}


def aliased(sigil, first, pattern, count, separator="\n"):
    """A module whose attribute is the last of a chain of aliases."""
    values = [first, *(pattern.format(f"{sigil}a{i}") for i in range(count))]
    definitions = [f"{sigil}a{i} = {value}" for i, value in enumerate(values)]
    return separator.join([*definitions, f"builtin.module attributes {{a = {sigil}a{count}}} {{}}"])


@pytest.mark.parametrize("separator", ["\n", " "])
@pytest.mark.parametrize("kind", DOUBLINGS)
def test_aliases_that_double(kind, separator):
    assert "a = " in str(Program.parse(aliased(*DOUBLINGS[kind], 4, separator)))
    with pytest.raises(ShardirError, match="aliases stand for too much text") as raised:
        Program.parse(aliased(*DOUBLINGS[kind], 40, separator), "in.mlir")
    assert re.fullmatch(r"in\.mlir:\d+:\d+", raised.value.where)


@pytest.mark.parametrize(
    "chain", [("#", "1", "[{}]"), ("!", "f32", "tuple<{}>"), ("!", "f32", "() -> ({})")], ids=str
)
def test_aliases_that_nest(chain):
    assert "a = " in str(Program.parse(aliased(*chain, 120)))
    with pytest.raises(ShardirError, match="aliases nest too deeply"):
        Program.parse(aliased(*chain, 1000))


def test_many_uses_of_one_large_alias():
    text = aliased(*DOUBLINGS["array"], 15).replace(
        "{a = #a15}", "{a = [" + "#a15, " * 1000 + "1]}"
    )
    with pytest.raises(ShardirError, match="aliases stand for too much text"):
        Program.parse(text)


def test_aliases_as_people_and_printers_use_them():
    frames = "".join(f"#loc{i + 1} = loc(callsite(#loc{i} at #loc0))\n" for i in range(40))
    uses = "%0 = aten.neg(%x) : !t loc(#loc0)\n" * 100_000
    check_limits(
        f'#loc0 = loc("model.py":1:1)\n{frames}!t = !dist.tensor<4x8xf32, @m, [dp, _]>\n{uses}',
        "in.mlir",
    )
    check_limits('// [\n"(" ' * 100, "in.mlir")


@pytest.mark.parametrize(
    "value", ["1 : i99999999999", "dense<1> : tensor<2xui99999999999>", "array<i99999999999: 1>"]
)
def test_a_huge_integer_type(value):
    with pytest.raises(ShardirError, match="integer type is too wide"):
        Program.parse(f"builtin.module attributes {{a = {value}}} {{}}")
