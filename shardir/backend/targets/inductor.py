"""`backend="inductor"`: each run of nodes between two collectives is compiled, at its first call."""

import operator
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import fx

from shardir.backend.lowering.graphs import graph_module
from shardir.dialects.annotations import RAGGED
from shardir.dialects.aten.op import AtenOp, CallOp
from shardir.errors import ShardirError
from shardir.interop.private.kernels import inductor_compile, trace

MIN_NODES = 4
"""A compiled function costs more to enter than this many kernels cost to call."""

_compiled: WeakValueDictionary[object, Callable[..., Any]] = WeakValueDictionary()
"""By traced code and inputs, so that repeated layers and simulated ranks compile once."""


class _Segment:
    """Shapes are static, but the strides of the inputs are known only at run time, and may differ between calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.variants: dict[object, Callable[..., Any]] = {}

    def __call__(self, *inputs: torch.Tensor) -> Any:
        strides = tuple(map(torch.Tensor.stride, inputs))
        if (variant := self.variants.get(strides)) is None:
            variant = self.variants[strides] = self._compile(inputs)
        return variant(*inputs)

    def _compile(self, inputs: tuple[torch.Tensor, ...]) -> Callable[..., Any]:
        traced = trace(self.function, inputs)
        key = traced.code, tuple((x.shape, x.stride(), x.storage_offset(), x.dtype, x.device) for x in inputs)
        if (compiled := _compiled.get(key)) is None:
            try:
                compiled = _compiled[key] = inductor_compile(traced, inputs)
            except RuntimeError as error:
                raise ShardirError(f"inductor cannot compile this step; use backend='eager' ({error})") from error
        return compiled


def with_compiled_segments(graph: fx.Graph, constants: dict[str, object]) -> fx.Graph:
    """A graph that calls compiled segments, which are added to `constants`, and runs the other nodes itself."""
    outer, values = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            values[node] = outer.node_copy(node)
    for compilable, nodes in _runs(graph):
        if not compilable or len(nodes) < MIN_NODES:
            for node in nodes:
                values[node] = outer.node_copy(node, values.__getitem__)
            continue
        name = f"segment{len(constants)}"
        segment, inputs, outputs = _segment(nodes)
        constants[name] = _Segment(graph_module(segment, _used(segment, constants)).forward)
        results = outer.call_method("__call__", (outer.get_attr(name), *map(values.__getitem__, inputs)))
        results.meta["ops"] = [node.meta["op"] for node in nodes]
        values |= {node: outer.call_function(operator.getitem, (results, i)) for i, node in enumerate(outputs)}
    return outer


def _runs(graph: fx.Graph) -> Iterator[tuple[bool, list[fx.Node]]]:
    nodes = (node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    return ((compilable, list(run)) for compilable, run in groupby(nodes, _is_compilable))


def _is_compilable(node: fx.Node) -> bool:
    """A custom op may have no fake kernel, and a write to state must stay in its place among the reads."""
    op = node.meta.get("op")
    if op is not None and RAGGED.is_on(op):  # its shapes differ from step to step
        return False
    return (
        isinstance(op, AtenOp) and not isinstance(op, CallOp) and not node.meta.get("opaque") and node.target != "copy_"
    )


def _segment(nodes: list[fx.Node]) -> tuple[fx.Graph, list[fx.Node], list[fx.Node]]:
    inside, graph, values = set(nodes), fx.Graph(), dict[fx.Node, fx.Node]()
    sources = list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside))
    inputs = [source for source in sources if source.op != "get_attr"]
    values |= {source: graph.placeholder(source.name) for source in inputs}
    values |= {source: graph.node_copy(source) for source in sources if source.op == "get_attr"}
    for node in nodes:
        values[node] = graph.node_copy(node, values.__getitem__)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph.output([values[node] for node in outputs])
    return graph, inputs, outputs


def _used(graph: fx.Graph, constants: dict[str, object]) -> dict[str, object]:
    return {str(node.target): constants[str(node.target)] for node in graph.find_nodes(op="get_attr")}
