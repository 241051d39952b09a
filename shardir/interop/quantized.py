"""Takes a quantized weight apart into the plain tensors that hold it: packed data and scales.

bitsandbytes keeps the packed data in the parameter itself, and the scales in its attributes.
torchao's weights are wrappers, which name their inner tensors by `__tensor_flatten__`. Neither
library is imported here.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.nn.utils.parametrize import ParametrizationList

from shardir.interop.private.subclasses import inner_names, is_from
from shardir.support.errors import ShardirError

HOLDERS = ("quant_state", "state2", "state")
"""The attributes that lead from a weight or its layer to the objects that hold its parts."""

CODE_BOOK = ".quant_map"
"""The suffix of a 4-bit weight's table of values. The kernels go by `quant_type`, and ignore it."""

_UNPACKS = "Bnb4bitParametrization"
"""Holds the scales of a parameter of any layer, such as fused experts, in `replace_parameter_4bit`."""

_SMALL = 256
"""A part of up to so many elements, such as a code book, is not worth splitting."""


class Part(NamedTuple):
    """One of a quantized weight's plain tensors, which is `table[key]`."""

    suffix: str
    """What its name adds to the weight's. The packed data has the weight's own name."""
    table: dict[str, Any]
    key: str
    shape: tuple[int, ...]
    """The shape that it is sharded in, which for flat data is a matrix with the weight's rows."""
    is_large: bool


def parts_of(module: torch.nn.Module, table: dict[str, Any], key: str, name: str) -> list[Part]:
    """Returns the parts of the module's tensor `table[key]`, or none if it is not quantized."""
    weight = table[key]
    if is_from(weight, "torchao", "WeightWithDynamicFloat8CastTensor"):
        raise ShardirError(
            f"{name!r} is wrapped for FSDP; convert the model with "
            "enable_fsdp_float8_all_gather=False, since zero=3 gathers in fp8 by itself"
        )
    if is_from(weight, "bitsandbytes", "Params4bit"):
        return _parts_of_4bit(weight.quant_state, table, key, name)
    if isinstance(module, ParametrizationList) and is_from(module[0], "bitsandbytes", _UNPACKS):
        return _parts_of_4bit(module[0].quant_state, table, key, name)
    if is_from(weight, "bitsandbytes", "Int8Params"):
        return _parts_of_8bit(module, table, key, name)
    return list(_inner_parts(weight, "", is_first=True))


def saved_name(name: str) -> str:
    """Returns a quantized weight's key in a state dict, where bitsandbytes hides its parametrization."""
    return re.sub(r"\bparametrizations\.([^.]+)\.original$", r"\1", name)


def parts_in(state_dict: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Returns what a state dict has for the quantized weight `name`, by its key there.

    Each value is the parts that the entry holds, by name.
    """
    found: dict[str, Any] = {}
    if inner_names(weight := state_dict.get(name)):
        parts = _inner_parts(cast(torch.Tensor, weight), "", is_first=True)
        found[name] = {name + part.suffix: part.table[part.key] for part in parts}
    layer = name[: name.rfind(".") + 1]
    if f"{layer}SCB" in state_dict:
        found[f"{layer}SCB"] = {f"{name}.SCB": state_dict[f"{layer}SCB"]}
        found[f"{layer}weight_format"] = {}
    for key in (f"{name}.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")):
        if key in state_dict:
            offset = json.loads(bytes(state_dict[key].tolist())).get("nested_offset")
            found[key] = {} if offset is None else {f"{name}.nested_offset": torch.tensor(offset)}
    return found


def quant_type_of(code_book: torch.Tensor) -> str:
    """Returns the 4-bit type that has this table of values. FP4's begins with 0, and NF4's with -1."""
    return "nf4" if code_book[0] else "fp4"


def rows_of_blocks(shape: Sequence[int], blocksize: int) -> int | None:
    """Returns the most rows into which a weight can be cut between both its rows and its blocks.

    That is its own number of rows if each consists of whole blocks. It is None if the last block is
    short.
    """
    if not shape or not all(shape):
        return None
    together = blocksize // math.gcd(blocksize, math.prod(shape[1:]))
    return None if shape[0] % together else shape[0] // together


def _part(suffix: str, table: dict[str, Any], key: str, rows: int | None = None) -> Part:
    tensor = table[key]
    shape = (rows, tensor.numel() // rows) if rows else tuple(tensor.shape)
    return Part(suffix, table, key, shape, bool(rows) or not suffix or tensor.numel() > _SMALL)


def _inner_parts(wrapper: torch.Tensor, prefix: str, is_first: bool) -> Iterator[Part]:
    for position, key in enumerate(inner_names(wrapper)):
        inner = vars(wrapper)[key]
        is_data = is_first and position == 0
        if inner_names(inner):
            yield from _inner_parts(inner, f"{prefix}.{key}", is_data)
        else:
            yield _part("" if is_data else f"{prefix}.{key}", vars(wrapper), key)


def _parts_of_4bit(state: Any, table: dict[str, Any], key: str, name: str) -> list[Part]:
    if state is None:
        raise _not_quantized_yet(name)
    if getattr(state, "packing_format_for_cpu", False):
        raise ShardirError(
            f"bitsandbytes has repacked {name!r} for inference on the CPU; call "
            "model.state_dict() once, which undoes that"
        )
    rows = rows_of_blocks(state.shape, state.blocksize)
    parts = [
        _part("", table, key, rows),
        _part(".absmax", vars(state), "absmax", None if state.nested else rows),
        _part(CODE_BOOK, vars(state), "code"),
    ]
    if state.nested:
        parts += [
            _part(".nested_absmax", vars(state.state2), "absmax")._replace(is_large=False),
            _part(".nested_quant_map", vars(state.state2), "code"),
            _part(".nested_offset", vars(state), "offset"),
        ]
    return parts


def _parts_of_8bit(module: Any, table: dict[str, Any], key: str, name: str) -> list[Part]:
    """The scales start in the weight, and the layer's first call moves them to its `state`."""
    weight = table[key]
    if weight.has_fp16_weights:
        raise ShardirError(
            f"{name!r} has has_fp16_weights=True, with which bitsandbytes keeps a cache between "
            "calls; set it to False, and train adapters"
        )
    holders = (weight, getattr(module, "state", None))
    holder = next((each for each in holders if getattr(each, "SCB", None) is not None), None)
    if holder is None:
        raise _not_quantized_yet(name)
    return [_part("", table, key), _part(".SCB", vars(holder), "SCB")]


def _not_quantized_yet(name: str) -> ShardirError:
    return ShardirError(
        f"{name!r} is not quantized yet, which bitsandbytes does in model.to(device); call that first"
    )
