"""The text of a pipeline: `propagate,master-weights{zero=1 master-grad},recompute{modules=layers.*}`."""

import re
from collections.abc import Mapping
from dataclasses import fields
from functools import reduce
from operator import or_
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from xdsl.passes import ModulePass

from shardir.options.kinds import parse_quantity
from shardir.support.errors import ShardirError, did_you_mean

_PASS = re.compile(r'\s*+([\w-]++)\s*+(?:\{((?:[^{}"]++|"[^"]*+")*+)\})?\s*+(?:,|$)')
_ITEM = r'"[^"]*+"|[^\s,"=]++'
_OPTION = re.compile(
    rf"\s*+([\w-]++)(?:\s*+=\s*+((?:{_ITEM})(?:,(?:{_ITEM})(?!\s*=))*+))?\s*+,?\s*+"
)


def parse_passes(text: str, known: Mapping[str, type[ModulePass]]) -> list[ModulePass]:
    if not isinstance(text, str):
        raise ShardirError(f"a pipeline is text such as 'auto-parallel{{zero=1}}', not {text!r}")
    if wrapped := re.fullmatch(
        r"\s*builtin\.module\((.*)\)\s*", text, re.DOTALL
    ):  # as mlir-opt spells it
        text = wrapped[1]
    passes = []
    for name, options in _scan(_PASS, text, "pipeline", "propagate,master-weights{zero=1}"):
        if name not in known:
            raise ShardirError(
                f"unknown pass {name!r}{did_you_mean(name, known) or _choices(known)}"
            )
        passes.append(_configured(known[name], options or ""))
    return passes


def options_of(cls: type[ModulePass]) -> dict[str, Any]:
    """Each option's name, with its type when it is set."""
    hints = get_type_hints(cls)
    return {
        field.name: _when_set(hints[field.name])
        for field in fields(cls)
        if field.init and field.name != "name"
    }


def describe(type_: Any) -> str:
    if get_origin(type_) is Literal:
        return " or ".join(map(str, get_args(type_)))
    if get_origin(type_) is tuple:
        return "a list"
    return {
        bool: "true or false",
        int: "an integer",
        float: "a number",
        int | str: "an integer or auto",
    }.get(type_, "text")


def _configured(cls: type[ModulePass], text: str) -> ModulePass:
    types, values = options_of(cls), {}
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
    return cls(**dict.fromkeys(name for name in types if not hasattr(cls, name)) | values)


def _scan(
    pattern: re.Pattern[str], text: str, what: str, example: str
) -> list[tuple[str, str | None]]:
    found, position, text = [], 0, text.rstrip()
    while position < len(text):
        if (match := pattern.match(text, position)) is None:
            raise ShardirError(
                f"bad {what} at {text[position:]!r}; expected text such as {example!r}"
            )
        found.append((match[1], match[2]))
        position = match.end()
    return found


def _when_set(type_: Any) -> Any:
    if get_origin(type_) not in (Union, UnionType):
        return type_
    return reduce(or_, (option for option in get_args(type_) if option is not NoneType))


def _converted(items: list[str], type_: Any) -> Any:
    if get_origin(type_) is tuple:
        return tuple(_converted([item], _when_set(get_args(type_)[0])) for item in items)
    (item,) = items or (["true"] if type_ is bool else [])
    if type_ == int | str:
        return parse_quantity(item) if item[:1].isdigit() else item
    if type_ is bool:
        return bool(["false", "true", "0", "1"].index(item.lower()) % 2)
    if get_origin(type_) is Literal:
        return get_args(type_)[list(map(str, get_args(type_))).index(item)]
    return parse_quantity(item) if type_ is int else float(item) if type_ is float else item


def _choices(names: Mapping[str, object]) -> str:
    return f"; the choices are {', '.join(names)}"
