"""Schemas of ops, and the binding of an op's operands and attributes to a schema's parameters.

Reading the IR needs no torch, so `schemas.txt` holds the schemas of the ATen ops that have rules. A
test writes it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from shardir.dialects.annotations import ANNOTATIONS
from shardir.dialects.dist.origin import ORIGIN
from shardir.dialects.dist.types import ITEM_SIZES
from shardir.dialects.sizes import estimate
from shardir.support.errors import ShardirError, did_you_mean

COMPILER_ATTRIBUTES = frozenset({ORIGIN, *ANNOTATIONS, "target", "rule", "random"})
"""Attributes that speak to the compiler, and are no arguments."""

_LINE = re.compile(r"([\w.]+)\((.*)\) -> (\d+|many)")
_TAKE_NUMBERS_FOR_TENSORS = frozenset({"add", "sub", "rsub", "mul", "div", "floor_divide"})
_SET_BY_THE_BACK_END = frozenset({"Device", "Layout", "MemoryFormat", "Generator"})
_PYTHON_TYPES = {
    "bool": (bool,),
    "int": (int,),
    "float": (int, float),
    "number": (bool, int, float),
    "str": (str,),
}
_IN_WORDS = {
    "bool": "true or false",
    "int": "an integer",
    "float": "a number",
    "number": "a number",
    "str": "a string",
    "ScalarType": "a dtype",
}


@cache
def attribute_for(parameter: str) -> str:
    """Returns the name of a parameter in the IR.

    One that the compiler uses itself takes an underscore.
    """
    return f"{parameter}_" if parameter.rstrip("_") in COMPILER_ATTRIBUTES else parameter


class Parameter(NamedTuple):
    """A parameter of a schema, spelled as in `dim: Optional[List[int]] = ...`.

    The types are those of torch's schemas.
    """

    name: str
    type: str
    has_default: bool

    @staticmethod
    def parse(text: str) -> Parameter:
        declaration, _, default = text.partition(" = ")
        name, _, type_ = declaration.partition(": ")
        return Parameter(name, type_, bool(default))

    def __str__(self) -> str:
        return f"{self.name}: {self.type}{' = ...' if self.has_default else ''}"

    @property
    def kind(self) -> str:
        """The type without its `Optional[...]`."""
        return _inside("Optional", self.type) or self.type

    @property
    def takes_none(self) -> bool:
        return self.kind != self.type

    @property
    def is_tensor_list(self) -> bool:
        return self.kind in ("List[Tensor]", "List[Optional[Tensor]]")


class Schema(NamedTuple):
    """One overload of an op: `gelu.default(self: Tensor, approximate: str = ...) -> 1`."""

    name: str
    parameters: tuple[Parameter, ...]
    results: int | None
    """None if the op returns a list, of any length."""

    @staticmethod
    def parse(line: str) -> Schema:
        match = _LINE.fullmatch(line)
        assert match is not None, f"malformed schema: {line}"
        name, parameters, results = match.groups()
        parsed = tuple(map(Parameter.parse, parameters.split(", "))) if parameters else ()
        return Schema(name, parsed, None if results == "many" else int(results))

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))}) -> {self.results or 'many'}"


@cache
def torch_schemas() -> dict[str, Schema]:
    """Returns the schemas of the ATen ops that have rules, by names such as `add.Tensor`."""
    lines = Path(__file__).with_name("schemas.txt").read_text("ascii").splitlines()
    schemas = (Schema.parse(line) for line in lines if not line.startswith("#"))
    return {schema.name: schema for schema in schemas}


class SchemaMatch(NamedTuple):
    """An op's operands and attributes, matched to the parameters of one overload."""

    schema: Schema
    arguments: dict[str, Any]
    """By parameter: an operand, a list of operands, or an attribute's value.

    What the op leaves out is not here.
    """
    faults: list[str]
    """Why the op does not fit this overload. Empty if it does."""


def bind(
    schemas: Sequence[Schema],
    operands: Sequence[SSAValue],
    attributes: Mapping[str, Any],
    results: int,
) -> SchemaMatch:
    """Binds an op to the overload that fits best. If none fits, the error is about the nearest."""
    known = {attribute_for(parameter.name) for schema in schemas for parameter in schema.parameters}
    for name in attributes:
        if name not in known:
            advice = did_you_mean(name, sorted(known))
            advice = advice or f"; an attribute of your own needs a dot, as in 'my.{name}'"
            raise ShardirError(f"unknown attribute {name!r}{advice}")
    best = min((_bind(schema, operands, attributes, results) for schema in schemas), key=_distance)
    if best.faults:
        raise ShardirError(f"{best.faults[0]}; the schema is {best.schema}")
    return best


def _distance(binding: SchemaMatch) -> tuple[int, int]:
    """Ranks an overload by its faults, and then by the numbers that stand in for its tensors."""
    parameters = binding.schema.parameters
    values = [binding.arguments.get(each.name) for each in parameters if each.kind == "Tensor"]
    numbers = sum(not isinstance(value, SSAValue | None) for value in values)
    return len(binding.faults), numbers


def _bind(
    schema: Schema, operands: Sequence[SSAValue], attributes: Mapping[str, Any], results: int
) -> SchemaMatch:
    """Binds an op to one overload, and records what does not fit as faults."""
    binding = SchemaMatch(schema, {}, [])
    operands_left = list(operands)
    attributes_left = dict(attributes)
    for parameter in schema.parameters:
        attribute = attribute_for(parameter.name)
        try:
            if attribute in attributes:
                given = attributes_left.pop(attribute)
                value = _from_attribute(schema, parameter, given, operands_left)
                binding.arguments[parameter.name] = value
            elif (value := _from_operands(parameter, operands_left)) is not None:
                binding.arguments[parameter.name] = value
        except ShardirError as error:
            binding.faults.append(error.message)
    if operands_left:
        binding.faults.append(
            f"too many operands: it takes {len(operands) - len(operands_left)}, not {len(operands)}"
        )
    binding.faults.extend(f"{name!r} does not go with these arguments" for name in attributes_left)
    if schema.results is not None and results > schema.results:
        binding.faults.append(f"too many results: it gives {schema.results}, not {results}")
    return binding


def _from_operands(
    parameter: Parameter, operands: list[SSAValue]
) -> SSAValue | list[SSAValue] | None:
    """Takes the argument for a parameter that has no attribute from the front of `operands`.

    It returns None if the op leaves the argument out.
    """
    if parameter.is_tensor_list:
        return [operands.pop(0) for _ in range(len(operands))]
    if parameter.kind == "Tensor" and operands:
        return operands.pop(0)
    is_implied = parameter.kind == "ScalarType" or parameter.kind in _SET_BY_THE_BACK_END
    if not (parameter.has_default or parameter.takes_none or is_implied):
        what = "operand" if parameter.kind == "Tensor" else "attribute"
        raise ShardirError(f"the {what} {parameter.name!r} is missing")
    return None


def _from_attribute(
    schema: Schema, parameter: Parameter, value: Any, operands: list[SSAValue]
) -> Any:
    """Returns the argument that an attribute stands for.

    A list of tensors takes them from the front of `operands`.
    """
    name = attribute_for(parameter.name)
    kind = parameter.kind
    if value is None and (parameter.takes_none or kind in _SET_BY_THE_BACK_END):
        return None
    if parameter.is_tensor_list:
        is_list_of_flags = _fits("List[bool]", value)
        if not isinstance(value, tuple) or not is_list_of_flags or sum(value) > len(operands):
            raise ShardirError(
                f"{name!r} takes a list with true for each of its operands, and false for each gap"
            )
        return [operands.pop(0) if is_present else None for is_present in value]
    if kind == "Tensor":
        takes_numbers = schema.name.partition(".")[0] in _TAKE_NUMBERS_FOR_TENSORS
        if not takes_numbers or not _fits("number", value):
            raise ShardirError(f"{name!r} is a tensor, so it must be an operand")
    elif not _fits(kind, value):
        raise ShardirError(f"{name!r} takes {_in_words(kind)}, not {value!r:.40}")
    return value


def _fits(kind: str, value: object) -> bool:
    """Returns whether an attribute's value is of a schema's type `kind`."""
    if optional := _inside("Optional", kind):
        return value is None or _fits(optional, value)
    if item := _inside("List", kind):  # torch repeats a single number as often as the list needs
        return all(_fits(item, each) for each in (value if isinstance(value, tuple) else [value]))
    if kind == "ScalarType":
        return str(value) in ITEM_SIZES
    if kind in _PYTHON_TYPES:
        return not isinstance(value, tuple) and type(estimate(value)) in _PYTHON_TYPES[kind]
    return kind not in _SET_BY_THE_BACK_END  # a custom op's kernel checks its other types itself


def _in_words(kind: str) -> str:
    if item := _inside("List", kind):
        return f"a list, each entry {_in_words(item)}"
    return _IN_WORDS.get(kind, "no value in a program")


@cache
def _inside(wrapper: str, type_: str) -> str | None:
    """Returns `int` for `List[int]`, given the wrapper `List`. Returns None for any other type."""
    return type_[len(wrapper) + 1 : -1] if type_.startswith(f"{wrapper}[") else None
