"""The ops that declare a program's symbols and guards, and the symbols' values in a step.

`dialects/sizes` has the arithmetic on symbols.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Self

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Attribute
from xdsl.irdl import attr_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent

from shardir.dialects.attributes import from_attr, print_attrs, to_attrs
from shardir.dialects.base import DeclaredOp, declared_op
from shardir.dialects.constraints import instance_of, text
from shardir.dialects.dist.axes import MICROBATCH_AXIS
from shardir.dialects.dist.layout import Shape, format_shapes
from shardir.dialects.dist.notation import located
from shardir.dialects.dist.types import is_tensor, tensor_of, tensor_type
from shardir.dialects.sizes import (
    Expr,
    Number,
    Size,
    Symbol,
    Values,
    evaluate,
    is_static,
    substitute,
    symbols_in,
)
from shardir.dialects.sizes.guards import RELATIONS, Guard
from shardir.dialects.sizes.polynomials import terms_of
from shardir.dialects.sizes.syntax import ExprAttr, declare, is_symbol_name, read_size
from shardir.support.errors import ShardirError


@declared_op
class SymbolOp(DeclaredOp):
    """Declares a symbol, which is an integer unless its example is a float.

    dist.symbol S {example = 128, min = 2, max = 512}
    dist.symbol T {example = 0.5}
    """

    name = "dist.symbol"

    value = attr_def(instance_of(ExprAttr, "a #dist.expr for 'value'"))

    traits = traits_def(HasParent(ModuleOp))

    @classmethod
    def of(cls, symbol: Symbol | Number) -> Self:
        return cls.create(attributes={"value": ExprAttr(symbol)})

    @property
    def symbol(self) -> Symbol | Number:
        return from_attr(self.value)

    def check(self) -> None:
        if not isinstance(self.symbol, Symbol | Number) or not is_symbol_name(self.symbol.name):
            raise ShardirError(
                f"{self.symbol} cannot name a symbol; "
                "use a word that is no function and starts with no x"
            )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        with located(parser):
            name = parser.parse_identifier()
            fields = {
                key: from_attr(attr) for key, attr in parser.parse_optional_attr_dict().items()
            }
            match fields:
                case {"example": float(example), **rest} if not rest:
                    symbol = Number(name, example)
                case {"example": int(example), **rest} if _are_bounds(rest):
                    symbol = Symbol(name, example, **rest)
                case _:
                    raise ShardirError(
                        "a symbol has an 'example', and an integer one may have a 'min' and a 'max'"
                    )
        declare(parser, symbol)
        return cls.of(symbol)

    def print(self, printer: Printer) -> None:
        fields = {key: getattr(self.symbol, key, None) for key in ("example", "min", "max")}
        printer.print_string(f" {self.symbol.name}")
        present = {key: value for key, value in fields.items() if value is not None}
        print_attrs(printer, to_attrs(present))


def _are_bounds(fields: dict[str, object]) -> bool:
    return all(key in ("min", "max") and type(value) is int for key, value in fields.items())


@declared_op
class GuardOp(DeclaredOp):
    """States a condition on the symbols, without which the program is not right.

    dist.guard S - 2*floordiv(S, 2) eq 0
    """

    name = "dist.guard"

    size = attr_def(instance_of(ExprAttr, "a #dist.expr for 'size'"))
    relation = attr_def(text("relation"))

    traits = traits_def(HasParent(ModuleOp))

    @classmethod
    def of(cls, guard: Guard) -> Self:
        return cls.create(
            attributes={"size": ExprAttr(guard.size), "relation": StringAttr(guard.relation)}
        )

    @property
    def guard(self) -> Guard:
        return Guard(from_attr(self.size), self.relation.data)

    def check(self) -> None:
        if self.relation.data not in RELATIONS:
            raise ShardirError(
                f"unknown relation {self.relation.data!r}; the choices are {', '.join(RELATIONS)}"
            )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        left = read_size(parser)
        relation = parser.parse_identifier()
        size = left - read_size(parser)
        if not isinstance(size, Expr):
            parser.raise_error("a guard must depend on a symbol", start)
        return cls.of(Guard(size, relation))

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.guard.size} {self.guard.relation} 0")


def microbatch_symbol(microbatches: int) -> Symbol:
    """Returns the symbol `mb`, with which all microbatches share a rank's functions.

    No input gives it a value. It is the `microbatch` of the call that runs the function.
    """
    return Symbol(MICROBATCH_AXIS, 0, min=0, max=microbatches - 1)


def type_in_microbatch(type_: Attribute, microbatch: int) -> Attribute:
    """Returns a type of a rank's function with the symbol `mb` replaced, as its caller sees it."""
    if not is_tensor(type_):
        return type_
    shape, dtype, _ = tensor_of(type_)
    if is_static(shape):
        return type_
    return tensor_type(substitute(shape, {MICROBATCH_AXIS: microbatch}), dtype)


def symbols_of(module: ModuleOp) -> list[Symbol | Number]:
    """Returns the symbols that a module declares."""
    return [op.symbol for op in module.ops if isinstance(op, SymbolOp)]


def guards_of(module: ModuleOp) -> list[Guard]:
    return [op.guard for op in module.ops if isinstance(op, GuardOp)]


def declare_symbols(
    module: ModuleOp, symbols: Iterable[Symbol | Number], guards: Iterable[Guard] = ()
) -> None:
    """Puts the declarations first in the module, before any type that uses them."""
    block = module.body.block
    ops = [*map(SymbolOp.of, symbols), *map(GuardOp.of, guards)]
    if block.first_op is None:
        block.add_ops(ops)
    else:
        block.insert_ops_before(ops, block.first_op)


class Binder:
    """Finds the symbols' values for one step, from the global shapes of its inputs."""

    def __init__(self, module: ModuleOp, shapes: Sequence[Shape], but: Iterable[str] = ()) -> None:
        """Takes the shapes that the program declares for its inputs.

        `but` names the symbols that get their values elsewhere.
        """
        others = {MICROBATCH_AXIS, *but}
        self.symbols = [symbol for symbol in symbols_of(module) if symbol.name not in others]
        self.guards = guards_of(module)
        self.shapes = shapes

    def __call__(
        self, shapes: Sequence[Sequence[int]], numbers: Values | None = None
    ) -> dict[str, int | float]:
        """Returns each symbol's value, and refuses inputs that the program is not for.

        `numbers` has the values of the symbols that are no input's dim.
        """
        if list(map(len, shapes)) != list(map(len, self.shapes)):
            raise self._misfit(shapes)
        dims = [
            (size, actual)
            for declared, given in zip(self.shapes, shapes, strict=True)
            for size, actual in zip(declared, given, strict=True)
        ]
        values = dict(numbers or {})
        for _ in self.symbols:  # a symbol that one dim gives may settle another dim
            for size, actual in dims:
                if isinstance(size, Expr) and len(values) < len(self.symbols):
                    values |= _solved(size, actual, values)
        for symbol in self.symbols:
            _check_value(symbol, values)
        if any(evaluate(size, values) != actual for size, actual in dims):
            raise self._misfit(shapes)
        for guard in self.guards:
            if not guard.holds(values):
                symbols = symbols_in(guard.size)
                known = ", ".join(f"{symbol} = {values[symbol.name]}" for symbol in symbols)
                raise ShardirError(f"the program needs {guard}, but here {known}")
        return values

    def _misfit(self, shapes: Sequence[Sequence[int]]) -> ShardirError:
        expected = format_shapes(self.shapes)
        given = format_shapes(shapes)
        return ShardirError(
            f"the program takes inputs of the shapes {expected}, but these are {given}"
        )


def _solved(size: Size, actual: int, values: Values) -> dict[str, int]:
    """Solves a dim such as `S`, `2*S + 1` or `S + T` for its one unknown symbol.

    It returns nothing if several are unknown, or if the dim is not linear in the symbol.
    """
    unknown = [symbol for symbol in symbols_in(size) if symbol.name not in values]
    if len(unknown) != 1 or not isinstance(unknown[0], Symbol):
        return {}
    symbol = unknown[0]
    slope = terms_of(size).get((symbol,), 0)
    rest = size - slope * symbol
    if symbol in symbols_in(rest):
        return {}
    return {symbol.name: (actual - evaluate(rest, values)) // slope}


def _check_value(symbol: Symbol | Number, values: Values) -> None:
    if symbol.name not in values:
        raise ShardirError(
            f"the symbol {symbol} has no value: no input has it as a dim, and it was not given"
        )
    if not isinstance(symbol, Symbol):
        return
    value = values[symbol.name]
    if value < symbol.min or (symbol.max is not None and value > symbol.max):
        allowed = (
            f"at least {symbol.min}" if symbol.max is None else f"from {symbol.min} to {symbol.max}"
        )
        raise ShardirError(f"the program needs {symbol} to be {allowed}, but here it is {value}")
