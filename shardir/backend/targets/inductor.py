"""`backend="inductor"`: each run of nodes between two collectives is compiled, at its first call."""

import operator
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from torch import fx

from shardir.backend.lowering.graphs import graph_module
from shardir.backend.lowering.symbols import SymbolTable
from shardir.backend.targets.segments import DynamicSegment, StaticSegment
from shardir.dialects.annotations import RAGGED
from shardir.dialects.aten.op import AtenOp, CallOp
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.sizes import Expr, Real, bounds, symbols_in
from shardir.dialects.sizes.polynomials import terms_of

MIN_NODES = 4
"""A compiled function costs more to enter than this many kernels cost to call."""


def with_compiled_segments(symbols: SymbolTable, graph: fx.Graph, constants: dict[str, object]) -> fx.Graph:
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
        constants[name] = _compiled(graph_module(segment, _used(segment, constants)).forward, inputs, symbols)
        results = outer.call_method("__call__", (outer.get_attr(name), *map(values.__getitem__, inputs)))
        results.meta["ops"] = [node.meta["op"] for node in nodes]
        values |= {node: outer.call_function(operator.getitem, (results, i)) for i, node in enumerate(outputs)}
    return outer


def _compiled(function: Callable[..., Any], inputs: list[fx.Node], symbols: SymbolTable) -> Callable[..., Any]:
    described = [_description(node) for node in inputs]
    # Only the nodes that stand for a value of the program have a type, and the others may have symbolic shapes too.
    if symbols_in(described) or (symbols.in_python and None in described):
        return DynamicSegment(function, described, symbols)
    return StaticSegment(function)


def _description(node: fx.Node) -> Shape | Expr | None:
    return tensor_of(node.meta["type"]).shape if "type" in node.meta else node.meta.get("number")


def _runs(graph: fx.Graph) -> Iterator[tuple[bool, list[fx.Node]]]:
    nodes = (node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    return ((compilable, list(run)) for compilable, run in groupby(nodes, _is_compilable))


def _is_compilable(node: fx.Node) -> bool:
    """A custom op may have no fake kernel, and a write to state must stay in its place among the reads."""
    op = node.meta.get("op")
    if op is not None and RAGGED.is_on(op):  # its shapes differ from step to step
        return False
    is_kernel = isinstance(op, AtenOp) and not isinstance(op, CallOp) and not node.meta.get("opaque")
    return is_kernel and node.target != "copy_" and all(map(_can_be_input, node.all_input_nodes))


def _can_be_input(node: fx.Node) -> bool:
    """Inductor takes sizes at run time, but would compile again for each value of any other number."""
    number = node.meta.get("number", 0)
    return not isinstance(number, Real) and all(bounds(atom)[0] >= 0 for term in terms_of(number) for atom in term)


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
