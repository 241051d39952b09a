"""Cuts a graph into segments for inductor to compile: the runs of kernels between collectives.

The other nodes stay in Python. `pieces.py` cuts a long run where layers repeat, and `segments.py`
compiles each segment at its first call.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import groupby
from typing import Any

from torch import fx
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.lowering.graphs import graph_module
from shardir.backend.lowering.symbol_values import SymbolValues
from shardir.backend.targets.pieces import code_key, cut_at_layers
from shardir.backend.targets.segments import DynamicSegment, StaticSegment, Variants
from shardir.dialects.annotations import RAGGED
from shardir.dialects.aten.op import AtenOp, CallOp
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.sizes import Expr, Real, bounds, symbols_in
from shardir.dialects.sizes.polynomials import terms_of
from shardir.passes.blocks.ownership import Ownership

MIN_NODES = 4
"""A compiled function costs more to enter than this many kernels cost to call."""


class SegmentCompiler:
    """Rewrites the graphs of one program. Segments of the same code share what is compiled."""

    def __init__(self, module: ModuleOp, symbols: SymbolValues) -> None:
        self._owners = Ownership(module)
        self._symbols = symbols
        self._static: defaultdict[Hashable, Variants] = defaultdict(dict)
        self._dynamic: dict[Hashable, DynamicSegment] = {}

    def __call__(self, graph: fx.Graph, constants: dict[str, object]) -> fx.Graph:
        """Returns a graph that calls compiled segments in place of runs of kernels.

        The segments are added to `constants`.
        """
        outer = fx.Graph()
        values = dict[fx.Node, fx.Node]()
        for node in graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                values[node] = outer.node_copy(node)
        for compilable, nodes in self._pieces(graph):
            if not compilable or len(nodes) < MIN_NODES:
                for node in nodes:
                    values[node] = outer.node_copy(node, values.__getitem__)
                continue
            name = f"segment{len(constants)}"
            segment, inputs, outputs = _extract(nodes)
            constants[name] = self._compiled(segment, _constants_of(segment, constants), inputs)
            arguments = [values[node] for node in inputs]
            results = outer.call_method("__call__", (outer.get_attr(name), *arguments))
            results.meta["ops"] = [node.meta["op"] for node in nodes]
            for index, node in enumerate(outputs):
                values[node] = outer.call_function(operator.getitem, (results, index))
        return outer

    def _pieces(self, graph: fx.Graph) -> Iterator[tuple[bool, list[fx.Node]]]:
        """Yields what `_runs` does, with the compilable runs cut where layers repeat."""
        runs = list(_runs(graph))
        cut = iter(cut_at_layers([nodes for compilable, nodes in runs if compilable], self._owners))
        for compilable, nodes in runs:
            yield from ((compilable, piece) for piece in (next(cut) if compilable else [nodes]))

    def _compiled(
        self, segment: fx.Graph, constants: dict[str, object], inputs: list[fx.Node]
    ) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            """Is called only to be traced, so most segments never generate their Python code."""
            return graph_module(segment, constants).forward(*arguments)

        code = code_key(segment, constants)
        described = tuple(map(_shape_or_size, inputs))
        # Only nodes that stand for a value of the program have a type. Others may be symbolic too.
        if not symbols_in(described) and not (self._symbols.in_python and None in described):
            return StaticSegment(run, self._static[code])
        if (code, described) not in self._dynamic:
            self._dynamic[code, described] = DynamicSegment(run, described, self._symbols)
        return self._dynamic[code, described]


def _shape_or_size(node: fx.Node) -> Shape | Expr | None:
    """Returns the shape of a node's tensor, or the size that it gives, or None if unknown."""
    return tensor_of(node.meta["type"]).shape if "type" in node.meta else node.meta.get("number")


def _runs(graph: fx.Graph) -> Iterator[tuple[bool, list[fx.Node]]]:
    """Yields the longest runs of nodes that can all be compiled, or all not, and which it is."""
    nodes = (node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    return ((compilable, list(run)) for compilable, run in groupby(nodes, _is_compilable))


def _is_compilable(node: fx.Node) -> bool:
    op = node.meta.get("op")
    if not isinstance(op, AtenOp) or node.meta.get("opaque"):
        return False
    if isinstance(op, CallOp):  # a custom op may have no fake kernel
        return False
    if RAGGED.is_on(op):  # its shapes differ from step to step
        return False
    if node.target == "copy_":  # a write to state must stay in its place among the reads
        return False
    return all(map(_can_be_input, node.all_input_nodes))


def _can_be_input(node: fx.Node) -> bool:
    """Whether a node gives a tensor or a size.

    Inductor takes sizes at run time, but would compile again for each value of any other number.
    """
    number = node.meta.get("number", 0)
    if isinstance(number, Real):
        return False
    return all(bounds(atom)[0] >= 0 for term in terms_of(number) for atom in term)


def _extract(nodes: list[fx.Node]) -> tuple[fx.Graph, list[fx.Node], list[fx.Node]]:
    """Returns some nodes as a graph of their own, with the nodes that it takes and gives."""
    inside = set(nodes)
    graph = fx.Graph()
    values = dict[fx.Node, fx.Node]()
    read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
    sources = [source for source in read if source not in inside]
    inputs = [source for source in sources if source.op != "get_attr"]
    values |= {source: graph.placeholder(source.name) for source in inputs}
    values |= {source: graph.node_copy(source) for source in sources if source.op == "get_attr"}
    for node in nodes:
        values[node] = graph.node_copy(node, values.__getitem__)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph.output([values[node] for node in outputs])
    return graph, inputs, outputs


def _constants_of(graph: fx.Graph, constants: dict[str, object]) -> dict[str, object]:
    names = (str(node.target) for node in graph.find_nodes(op="get_attr"))
    return {name: constants[name] for name in names}
