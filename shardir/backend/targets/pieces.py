"""Cuts long runs of kernels at the borders of layers, so that like layers share compiled code."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import chain, groupby

import torch
from torch import fx
from torch.fx.node import map_arg

from shardir.passes.blocks.ownership import Ownership

MIN_PIECE = 32
"""Layers of fewer nodes stay together, since each cut costs a call and a chance to fuse."""

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.memory_format)

Nodes = list[fx.Node]


def cut_at_layers(runs: Sequence[Nodes], owners: Ownership) -> list[list[Nodes]]:
    """Returns each run in pieces. It is cut only where that sets apart a piece that comes again.

    A run that comes again as a whole, as those between a layer's collectives do, stays whole.
    """
    whole = Counter(map(_outline, runs))
    cut = [list(_layers(run, owners)) if whole[_outline(run)] == 1 else [run] for run in runs]
    counts = Counter(map(_outline, chain.from_iterable(cut)))

    def joined(pieces: list[Nodes]) -> Iterator[Nodes]:
        for is_unique, group in groupby(pieces, lambda piece: counts[_outline(piece)] == 1):
            neighbours = list(group)
            yield from [list(chain.from_iterable(neighbours))] if is_unique else neighbours

    return [list(joined(pieces)) for pieces in cut]


def code_key(graph: fx.Graph, constants: Mapping[str, object]) -> Hashable:
    """Returns a key that is equal only for graphs that do the same with the same inputs."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}

    def key(node: fx.Node) -> Hashable:
        if node.op == "get_attr":
            return _constant_key(constants[str(node.target)])
        arguments = map_arg((node.args, node.kwargs), lambda x: f"%{numbers[x]}")
        return node.op, None if node.op == "placeholder" else node.target, repr(arguments)

    return tuple(map(key, graph.nodes))


def _layers(run: Nodes, owners: Ownership) -> Iterator[Nodes]:
    """Yields the nodes of each block, or of a few small ones, and those outside any block."""
    blocks = owners.of_ops([node.meta["op"] for node in run])
    start = 0
    for index in range(1, len(run)):
        before, block = blocks[index - 1 : index + 1]
        if block != before and (index - start >= MIN_PIECE or None in (before, block)):
            yield run[start:index]
            start = index
    yield run[start:]


def _outline(nodes: Nodes) -> Hashable:
    """Returns what tells at a glance whether two pieces are alike. It only guides the cuts."""
    return tuple((node.meta["op"].name, node.target, node.meta.get("type")) for node in nodes)


def _constant_key(value: object) -> Hashable:
    """Returns a key that is equal for one object, and for immutable ones of the same parts."""
    kind = type(value)
    if isinstance(value, _PLAIN):
        return kind, repr(value)  # `==` takes 1 for 1.0, and 0.0 for -0.0
    if isinstance(value, tuple):
        return kind, *map(_constant_key, value)
    if isinstance(value, partial):
        return kind, _constant_key((value.func, value.args, *value.keywords.items()))
    if is_dataclass(value) and getattr(kind, "__dataclass_params__").frozen:  # noqa: B009
        return kind, *(_constant_key(getattr(value, field.name)) for field in fields(value))
    return _Same(value)


class _Same:
    """Compares by the identity of an object, and keeps it alive so that no other gets its id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value
