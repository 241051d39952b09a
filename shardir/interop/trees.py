"""Batches and outputs, taken apart into a flat list of tensors and a tree that puts them back.

Unlike torch's pytrees, such a tree is plain data, so a program's text can hold it.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import repeat
from typing import Any, TypeVar

import torch

from shardir.dialects.sizes import Symbolic, Values, evaluate
from shardir.interop.private.row_lists import RowList
from shardir.interop.private.sym_nodes import SYMBOLIC_TYPES, from_torch
from shardir.support.errors import ShardirError

T = TypeVar("T")

Tree = dict[str, Any]
"""A node is `{kind = "tensor"[, host]}`, `{kind = "value", value}`, or `{kind = "tuple" | "list" |
"dict", items[, keys][, type]}`.

With `host`, a tensor is put on the CPU.
"""

Path = tuple[str | int, ...]
"""The keys and positions that lead from the root to a leaf."""

_PLAIN = (type(None), bool, int, float, str)
_PLAIN_TYPES = frozenset(_PLAIN)
_SEQUENCES = (tuple, list)

_types: dict[str, type] = {}
"""The record types that this process has flattened. A name in a program leads to no other."""


class Record(dict[Any, Any]):
    """Stands in for an output type that this process has not met.

    Fields go by key, attribute or position.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: object) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]


def flatten(
    value: object, *, lossy: bool = False, marks_host: bool = False
) -> tuple[list[torch.Tensor], Tree]:
    """Returns the tensors in `value`, and the tree that puts them back.

    With `lossy`, an object that a program cannot hold (such as a KV cache) becomes None rather than
    an error. With `marks_host`, the tree says which tensors are on the CPU.
    """
    tensors: list[torch.Tensor] = []

    def visit(item: Any) -> Tree:
        if type(item) in _PLAIN_TYPES:
            return {"kind": "value", "value": item}
        if isinstance(item, torch.Tensor):
            tensors.append(item)
            if marks_host and item.is_cpu:
                return {"kind": "tensor", "host": True}
            return {"kind": "tensor"}
        if (fields := fields_of(item)) is not None:
            return {
                "kind": "dict",
                "keys": tuple(fields),
                "items": tuple(map(visit, fields.values())),
                **_named(item),
            }
        if isinstance(item, tuple | list):
            return {
                "kind": "list" if isinstance(item, list) else "tuple",
                "items": tuple(map(visit, item)),
            }
        # A trace's outputs may hold a size, or a number that changes.
        if isinstance(item, SYMBOLIC_TYPES):
            return {"kind": "value", "value": from_torch(item)}
        if not isinstance(item, _PLAIN) and not lossy:
            raise ShardirError(
                f"a batch holds tensors, numbers and strings in tuples, lists and dicts, "
                f"not a {type(item).__name__}"
            )
        return {"kind": "value", "value": item if isinstance(item, _PLAIN) else None}

    return tensors, visit(value)


def unflatten(tree: Tree, tensors: Iterable[Any]) -> Any:
    """Returns the value that `flatten` took apart, with `tensors` as its leaves."""
    return _build(tree, iter(tensors))


def map_values(tree: Tree, function: Callable[[Path, Any], Any], path: Path = ()) -> Tree:
    """Returns the tree with each leaf that is no tensor replaced by `function(path, leaf)`."""
    if "items" not in tree:
        return {**tree, "value": function(path, tree["value"])} if tree["kind"] == "value" else tree
    items = zip(tree.get("keys", range(len(tree["items"]))), tree["items"], strict=True)
    return {**tree, "items": tuple(map_values(item, function, (*path, key)) for key, item in items)}


def values_in(tree: Tree) -> list[Any]:
    """Returns the leaves that are no tensors."""
    if tree["kind"] == "value":
        return [tree["value"]]
    return [value for item in tree.get("items", ()) for value in values_in(item)]


def evaluated(tree: Tree, symbols: Values) -> Tree:
    """Returns the tree as it is in a step that gives the symbols these values."""
    return map_values(tree, lambda _, value: evaluate(value, symbols))


def match(
    tree: Tree, value: Any, numbers: list[tuple[Symbolic, Any]] | None = None
) -> list[torch.Tensor] | None:
    """Returns the tensors of `value` in the tree's order, or None if anything else differs.

    Each symbolic value of the tree is added to `numbers`, with what stands in its place.
    """
    tensors: list[torch.Tensor] = []
    return tensors if _matches(tree, value, tensors, numbers) else None


def _matches(
    tree: Tree, value: Any, tensors: list[torch.Tensor], numbers: list[tuple[Symbolic, Any]] | None
) -> bool:
    """Does `match`, and adds what it finds to `tensors` and `numbers`."""
    kind = tree["kind"]
    if kind == "tensor":
        tensors.append(value)
        return isinstance(value, torch.Tensor)
    if kind == "value":
        expected = tree["value"]
        if numbers is not None and isinstance(expected, Symbolic):
            numbers.append((expected, value))
            return True
        return type(value) is type(expected) and value == expected
    if kind == "dict":
        fields = fields_of(value)
        if fields is None or set(fields) != set(tree["keys"]):
            return False
        value = [fields[key] for key in tree["keys"]]
    if not isinstance(value, _SEQUENCES) or len(value) != len(tree["items"]):
        return False
    return all(map(_matches, tree["items"], value, repeat(tensors), repeat(numbers)))


def paths(tree: Tree) -> list[Path]:
    """Returns the path to each tensor."""
    if tree["kind"] == "tensor":
        return [()]
    items = tree.get("items", ())
    keys = tree.get("keys", range(len(items)))
    return [(key, *rest) for key, item in zip(keys, items, strict=True) for rest in paths(item)]


def in_same_order(tree: Tree, value: Any) -> bool:
    """Returns whether a value that matches the tree also has its keys in the tree's order."""
    if "items" not in tree:
        return True
    if tree["kind"] != "dict":
        return not isinstance(value, _SEQUENCES) or all(map(in_same_order, tree["items"], value))
    fields = fields_of(value) or {}
    return tuple(fields) == tree["keys"] and all(map(in_same_order, tree["items"], fields.values()))


def with_sorted_keys(tree: Tree) -> Tree:
    """Returns a tree that is equal for batches which differ only in the order of their keys."""
    if "items" not in tree:
        return tree
    items = tuple(map(with_sorted_keys, tree["items"]))
    if "keys" not in tree:
        return {**tree, "items": items}
    keys = tuple(sorted(tree["keys"], key=repr))
    return {**tree, "keys": keys, "items": tuple(items[tree["keys"].index(key)] for key in keys)}


def reordered(leaves: Sequence[T], source: Tree, target: Tree) -> list[T]:
    """Returns the leaves of `source` in the order of `target`, whose keys are in another order."""
    if source == target:
        return list(leaves)
    by_path = dict(zip(paths(source), leaves, strict=True))
    return [by_path[path] for path in paths(target)]


def call(model: torch.nn.Module, batch: Any) -> Any:
    """Returns `model(batch)`, `model(*batch)` or `model(**batch)`, as suits the batch's type."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def map_tensors(
    value: Any, function: Callable[[Path, torch.Tensor], torch.Tensor], path: Path = ()
) -> Any:
    """Returns `value` with each tensor replaced by `function(path, tensor)`.

    A part in which no tensor changes stays the same object.
    """
    if isinstance(value, torch.Tensor):
        return function(path, value)
    if isinstance(value, RowList) and value.whole is not None:  # a loop would fix its length
        rows = function(path, value.whole)
        return value if rows is value.whole else type(value)(rows)
    if isinstance(value, Mapping):
        parts = dict(value)
    elif isinstance(value, tuple | list):
        parts = dict(enumerate(value))
    else:
        parts = fields_of(value) or {}
    mapped = {key: map_tensors(part, function, (*path, key)) for key, part in parts.items()}
    if all(mapped[key] is part for key, part in parts.items()):
        return value
    if type(value) in (tuple, list):
        return list(mapped.values()) if type(value) is list else tuple(mapped.values())
    if isinstance(value, tuple) or is_dataclass_instance(value):
        return _construct(type(value), mapped)
    duplicate: Any = copy.copy(value) if isinstance(value, MutableMapping | list) else {}
    for key, part in mapped.items():
        duplicate[key] = part
    return duplicate


def tensors_in(value: object) -> list[torch.Tensor]:
    """Returns the tensors that `map_tensors` visits.

    Unlike `flatten`, it passes over any other object.
    """
    found: list[torch.Tensor] = []
    map_tensors(value, lambda _, tensor: found.append(tensor) or tensor)
    return found


def is_dataclass_instance(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _is_mapping(value: object) -> bool:
    if isinstance(value, dict):
        return True
    return isinstance(value, Mapping) and not is_dataclass_instance(value)


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Returns the entries of a mapping, a named tuple or a dataclass, or None for anything else."""
    kind: type = type(value)
    if kind in _PLAIN_TYPES:
        return None
    if kind is dict and _PLAIN_TYPES.issuperset(map(type, value)):
        return value
    if _is_mapping(value):
        if odd := [key for key in value if not isinstance(key, _PLAIN)]:
            raise ShardirError(
                f"the keys of a batch or an output must be strings or numbers, not {odd[0]!r}"
            )
        return value
    if hasattr(type(value), "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if is_dataclass_instance(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        # `__post_init__` may have added attributes that are no fields.
        return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})
    return None


def _named(value: object) -> Tree:
    """Returns the `type` entry for a value's node, and remembers the class for `unflatten`."""
    cls = type(value)
    if isinstance(value, Mapping) and not dataclasses.is_dataclass(value):
        return {} if cls is dict else {"type": "record"}
    name = f"{cls.__module__}.{cls.__qualname__}"
    _types[name] = cls
    return {"type": name}


def _build(tree: Tree, tensors: Iterator[Any]) -> Any:
    if tree["kind"] == "tensor":
        leaf = next(tensors)
        return leaf.cpu() if "host" in tree and isinstance(leaf, torch.Tensor) else leaf
    if tree["kind"] == "value":
        return tree["value"]
    items = [_build(item, tensors) for item in tree["items"]]
    if tree["kind"] != "dict":
        return items if tree["kind"] == "list" else tuple(items)
    fields = dict(zip(tree["keys"], items, strict=True))
    if "type" not in tree:
        return fields
    return _construct(_types[tree["type"]], fields) if tree["type"] in _types else Record(fields)


def _construct(cls: Any, fields: Mapping[Any, Any]) -> Any:
    """Returns a named tuple or a dataclass with these fields.

    Its constructor does not run, since it has already done its work on them.
    """
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    instance = cls.__new__(cls)
    for name, value in fields.items():
        if isinstance(instance, dict):
            instance[name] = value
        object.__setattr__(instance, name, value)
    return instance
