"""Parsing the text of a pipeline.

An example is `propagate,master-weights{zero=1 master-grad},recompute{modules=layers.*}`.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from functools import reduce
from operator import or_
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from xdsl.passes import ModulePass

from shardir.options.kinds import parse_quantity
from shardir.support.errors import ShardirError, did_you_mean

# The quantifiers are possessive, so that no text makes a match backtrack for long.
_PASS = re.compile(r'\s*+([\w-]++)\s*+(?:\{((?:[^{}"]++|"[^"]*+")*+)\})?\s*+(?:,|$)')
_ITEM = r'"[^"]*+"|[^\s,"=]++'
_OPTION = re.compile(
    rf"\s*+([\w-]++)(?:\s*+=\s*+((?:{_ITEM})(?:,(?:{_ITEM})(?!\s*=))*+))?\s*+,?\s*+"
)
_AS_IN_MLIR_OPT = re.compile(r"\s*builtin\.module\((.*)\)\s*", re.DOTALL)

NO_TEXT = "{...}"
"""Stands for the options of a pass, if they are Python objects that no text can hold."""

_BOOLEANS = {"false": False, "true": True, "0": False, "1": True}
_DESCRIPTIONS: dict[object, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    int | str: "an integer or auto",
}


def parse_passes(text: str, known: Mapping[str, type[ModulePass]]) -> list[ModulePass]:
    """Returns the passes that `text` names among the `known` ones, with their options set."""
    if not isinstance(text, str):
        raise ShardirError(f"a pipeline is text such as 'auto-parallel{{zero=1}}', not {text!r}")
    if wrapped := _AS_IN_MLIR_OPT.fullmatch(text):
        text = wrapped[1]
    passes = []
    for name, options in _scan(_PASS, text, "pipeline", "propagate,master-weights{zero=1}"):
        if name not in known:
            raise ShardirError(
                f"unknown pass {name!r}{did_you_mean(name, known) or _choices(known)}"
            )
        passes.append(_configured(known[name], options or ""))
    return passes


def name_of(pass_: ModulePass) -> str:
    """Returns the name of a pass, or that of its class if it has none."""
    return getattr(pass_, "name", type(pass_).__name__)


def text_of(pass_: ModulePass) -> str:
    """Returns text that parses to an equal pass, or if there is none, its name and `NO_TEXT`."""
    name = name_of(pass_)
    cls = type(pass_)
    with suppress(Exception):  # the class is the user's, and so are its values' comparisons
        given = {
            option: value
            for option in options_of(cls)
            if (value := getattr(pass_, option)) != getattr(cls, option, None)
        }
        options = " ".join(f"{option}={_spelled(value)}" for option, value in given.items())
        text = f"{name}{{{options}}}" if options else name
        if text.isprintable() and vars(parse_passes(text, {name: cls})[0]) == vars(pass_):
            return text
    return name + NO_TEXT


def _spelled(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_spelled, value))
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if re.fullmatch(r"[\w.*+-]+", str(value)) else f'"{value}"'


def options_of(cls: type[ModulePass]) -> dict[str, Any]:
    """Returns the name of each option of a pass, with the type that it has when it is set."""
    hints = get_type_hints(cls)
    return {
        field.name: _when_set(hints[field.name])
        for field in fields(cls)
        if field.init and field.name != "name"
    }


def describe(type_: Any) -> str:
    """Returns what an option of this type takes, in words for an error or for the reference."""
    if get_origin(type_) is Literal:
        return " or ".join(map(str, get_args(type_)))
    if get_origin(type_) is tuple:
        return "a list"
    return _DESCRIPTIONS.get(type_, "text")


def _configured(cls: type[ModulePass], text: str) -> ModulePass:
    """Returns the pass with the options in `text`, which stood between its braces."""
    types = options_of(cls)
    values = {}
    for spelled, value in _scan(_OPTION, text, f"options for {cls.name}", "name=value name=a,b"):
        name = spelled.replace("-", "_")
        if name not in types:
            advice = did_you_mean(name, types) or (_choices(types) if types else "; it takes none")
            raise ShardirError(f"{cls.name} has no option {spelled!r}{advice}")
        items = [item.strip('"') for item in re.findall(_ITEM, value or "")]
        try:
            values[name] = _converted(items, types[name])
        except ValueError:
            raise ShardirError(
                f"{cls.name}: {spelled} takes {describe(types[name])}, not {value or ''!r}"
            ) from None
    if missing := sorted(cls.required_fields() - values.keys()):
        raise ShardirError(
            f"{cls.name} needs the option {missing[0]!r}, as in {cls.name}{{{missing[0]}=...}}"
        )
    # xDSL lets a field that admits None go without a default.
    unset = dict.fromkeys(name for name in types if not hasattr(cls, name))
    return cls(**(unset | values))


def _scan(
    pattern: re.Pattern[str], text: str, what: str, example: str
) -> list[tuple[str, str | None]]:
    """Returns the two groups of each match, and raises unless the matches cover all of `text`."""
    text = text.rstrip()
    found = []
    position = 0
    while position < len(text):
        if (match := pattern.match(text, position)) is None:
            raise ShardirError(
                f"bad {what} at {text[position:]!r}; expected text such as {example!r}"
            )
        found.append((match[1], match[2]))
        position = match.end()
    return found


def _when_set(type_: Any) -> Any:
    """Returns `T` for `T | None`."""
    if get_origin(type_) not in (Union, UnionType):
        return type_
    return reduce(or_, (option for option in get_args(type_) if option is not NoneType))


def _converted(items: list[str], type_: Any) -> Any:
    """Returns an option's comma-separated items as a value of `type_`, or raises a `ValueError`."""
    if get_origin(type_) is tuple:
        return tuple(_converted([item], _when_set(get_args(type_)[0])) for item in items)
    if type_ is bool and not items:
        return True  # a bare name turns a switch on
    (item,) = items
    if type_ == int | str:
        return parse_quantity(item) if item[:1].isdigit() else item
    if type_ is bool:
        return _looked_up(item.lower(), _BOOLEANS)
    if get_origin(type_) is Literal:
        return _looked_up(item, {str(choice): choice for choice in get_args(type_)})
    if type_ is int:
        return parse_quantity(item)
    return float(item) if type_ is float else item


def _looked_up(item: str, values: Mapping[str, Any]) -> Any:
    if item not in values:
        raise ValueError(item)
    return values[item]


def _choices(names: Mapping[str, object]) -> str:
    return f"; the choices are {', '.join(names)}"
