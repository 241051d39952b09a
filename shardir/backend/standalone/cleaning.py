"""Removes from a traced graph what only the back end's management of memory has put there."""

from typing import Any

import torch
from torch import fx

from shardir.interop.private.checks import ASYNC_ASSERTIONS

aten: Any = torch.ops.aten

_COPIES = {aten.copy.default: 1, aten.clone.default: 0, aten.alias.default: 0}
"""Ops that give the value of one argument, with its position."""


def clean(graph: fx.Graph) -> None:
    """Drops the copies that change nothing in a graph that never writes, and then unused ops."""
    for node in graph.nodes:
        if node.target in _COPIES or node.target is aten.view.default:
            _bypass(node, node.args[_COPIES.get(node.target, 0)])
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and not _has_effect(node):
            graph.erase_node(node)


def move_to(graph: fx.Graph, device: torch.device) -> None:
    """Has every op that makes a tensor on a given device make it on `device`."""
    for node in graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", device)


def _bypass(node: fx.Node, source: Any) -> None:
    if not isinstance(source, fx.Node) or "val" not in source.meta:
        return
    if _description(source.meta["val"]) == _description(node.meta["val"]):
        # A result stays a copy, so that the caller never gets its own input back.
        node.replace_all_uses_with(source, lambda user: user.op != "output" or _is_new(source))


def _is_new(node: fx.Node) -> bool:
    return node.op == "call_function" and not getattr(node.target, "is_view", True)


def _description(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _has_effect(node: fx.Node) -> bool:
    """Returns whether other ranks wait for an op, or it raises, or moves the random generator."""
    if node.target in ASYNC_ASSERTIONS:
        return True
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random or getattr(node.target, "namespace", None) == "_c10d_functional"
