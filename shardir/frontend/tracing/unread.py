"""Lazy tensors whose values come from files, as after `from_pretrained` under `lazy_init`.

Such a value starts from an `Unread` tensor in place of data. It has no initializer in `@startup`:
it is given.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardir.frontend.tracing.recorder import Traced, value_of
from shardir.frontend.tracing.tape import RecordedCall, Value, aten, flat, needed, substitute
from shardir.interop.private import tracing as internals
from shardir.interop.private.op_schemas import schema_of

_COPIES = frozenset({"alias", "clone", "detach"})
_MOVES = frozenset({"_to_copy", "cat", "split", "split_with_sizes", "stack", "transpose"})
"""The ops that an `Unread` tensor does slice by slice."""


class Unread(torch.Tensor):
    """A meta tensor that can read its values from a file. `_MOVES` give another such tensor."""

    def identity(self) -> object:
        """Returns a value that is equal in two processes if both would read the same numbers."""
        raise NotImplementedError

    def full_tensor(self) -> torch.Tensor:
        """Reads the whole tensor."""
        raise NotImplementedError

    def fill_blocks(self, blocks: Sequence[tuple[tuple[int, ...], torch.Tensor]]) -> None:
        """Reads into each block the part of this tensor that starts at the block's offsets."""
        raise NotImplementedError


def comes_from_files(tensor: object) -> bool:
    """Returns whether this is a lazy tensor that is read from a file, or computed from such."""
    if not isinstance(tensor, Traced):
        return False
    value = value_of(tensor)
    return any(isinstance(leaf.data, Unread) for leaf in _leaves(value, needed([value])))


def quantized_together(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """Returns the names of the lazy tensors that one weight of a file is quantized into, by weight.

    They are those that are computed from the same stored tensors, if one of them is packed.
    """
    by_source = defaultdict[frozenset[Value], list[str]](list)
    for name, tensor in tensors.items():
        if isinstance(tensor, Traced) and (value := value_of(tensor)).last_draw < 0:
            leaves = _leaves(value, needed([value]))
            by_source[frozenset(x for x in leaves if isinstance(x.data, Unread))].append(name)
    by_source.pop(frozenset(), None)
    groups = (names for names in by_source.values() if len(names) > 1)
    return [names for names in groups if any(_is_packed(tensors[name]) for name in names)]


def _is_packed(tensor: Any) -> bool:
    """bitsandbytes can keep its 4-bit data in any dtype, so then only its kernel tells."""
    kernels = (schema_of(call.op).name for call in needed([value_of(tensor)]))
    return tensor.itemsize == 1 or any(name.endswith("quantize_4bit") for name in kernels)


def as_unread(tensor: object) -> Unread | None:
    """Returns a lazy tensor as one that can be read in slices, or None if it must be computed."""
    if not isinstance(tensor, Traced):
        return None
    value = value_of(tensor)
    calls = needed([value])
    if not all(map(_is_move, calls)):
        return None
    known: dict[Value | None, Any] = {leaf: leaf.data for leaf in _leaves(value, calls)}
    if not all(isinstance(data, Unread) for data in known.values()):
        return None
    with internals.untraced():
        for call in calls:
            known.update(zip(call.results, flat(_moved(call, known)), strict=True))
    return known[value]


def _is_move(call: RecordedCall) -> bool:
    """Returns whether an `Unread` tensor can do a call slice by slice."""
    if call.op is aten.view.default:  # which gives packed data its rows
        return is_flat(call.operands[0].meta.shape)
    return schema_of(call.op).name in _COPIES | _MOVES


def is_flat(shape: Sequence[int]) -> bool:
    """Returns whether a shape is that of a vector or of one column."""
    return bool(shape) and math.prod(shape[1:]) == 1


def _leaves(value: Value, calls: Sequence[RecordedCall]) -> list[Value]:
    """Returns the values that no call makes, among `value` and the operands of `calls`."""
    operands = (operand for call in calls for operand in call.operands)
    return [each for each in (value, *operands) if each.call is None]


def _moved(call: RecordedCall, known: dict[Value | None, Any]) -> Any:
    """Returns the results of a call on the `Unread` tensors in `known`."""
    args, kwargs = substitute([call.args, call.kwargs], Value, known.__getitem__)
    if schema_of(call.op).name in _COPIES:
        return args[0]
    if call.op is aten._to_copy.default:
        return args[0].to(kwargs.get("dtype") or args[0].dtype)
    return call.op(*args, **kwargs)
