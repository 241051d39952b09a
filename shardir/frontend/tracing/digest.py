"""A digest of what a tape computes. Two traces with one digest can share a program."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from shardir.frontend.tracing.tape import RecordedCall, Value, aten, needed, substitute
from shardir.support.order_free import Edge, Node, order_free_digest


class Digest(NamedTuple):
    """Two hashes of a tape: one of what it computes, and one of the order in which it does."""

    meaning: str
    """Equal on ranks that run the same ops in different orders."""
    order: str
    """Tells apart the tapes that have one meaning."""


def digest_of(
    inputs: Sequence[Value], results: Iterable[Value], about: object, draws: Sequence[Value] = ()
) -> Digest:
    """Returns the digest of the calls that compute `results` from `inputs`.

    `about` is whatever else the program depends on, and its `repr` must be the same on every rank.
    `draws` are random values that the program must make even if no result needs them.
    """
    results = list(results)
    graph = _Graph(inputs)
    calls = needed([*results, *draws])
    for call in calls:
        graph.add(call)
    input_types = [(value.meta.shape, value.meta.dtype) for value in inputs]
    edges = [graph.leaf(repr((about, input_types))), *map(graph.edge_of, results)]
    modules = [call.origin and call.origin.module for call in calls]
    operands = [edge.node for node in graph.nodes for edge in node.operands]
    order = repr(([node.signature for node in graph.nodes], operands, modules))
    return Digest(
        order_free_digest(graph.nodes, edges),
        hashlib.blake2b(order.encode(), digest_size=12).hexdigest(),
    )


class _Graph:
    """A tape in the form that `order_free_digest` takes."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self.nodes = [Node(f"input {position}") for position in range(len(inputs))]
        self._edges = {value: Edge(position) for position, value in enumerate(inputs)}

    def add(self, call: RecordedCall) -> None:
        node = self._sum(call) if _is_sum(call) else self._op(call)
        for index, value in enumerate(call.results):
            if value:
                self._edges[value] = Edge(len(self.nodes), index)
        self.nodes.append(node)

    def edge_of(self, value: Value) -> Edge:
        """Returns the edge for a value. A captured tensor becomes a leaf, known by its data."""
        if value not in self._edges:
            contents = (
                "" if value.data is None else hashlib.blake2b(_bytes_of(value.data)).hexdigest()
            )
            self._edges[value] = self.leaf(f"{value.meta} {contents}")
        return self._edges[value]

    def _op(self, call: RecordedCall) -> Node:
        operands: list[Edge] = []

        def take_out(value: Value) -> tuple[()]:
            operands.append(self.edge_of(value))
            return ()

        arguments = substitute([call.args, call.kwargs], Value, take_out)
        made = [value and (value.meta.shape, value.meta.dtype) for value in call.results]
        signature = repr((call.op.name(), arguments, made, *sorted(call.draws_along)))
        return Node(signature, operands, is_random=call.after is not None)

    def _sum(self, call: RecordedCall) -> Node:
        """Returns a node whose terms may come in any order, as those of a gradient do."""
        terms = [
            self.edge_of(term) if isinstance(term, Value) else self.leaf(repr(term))
            for term in call.args
        ]
        dtypes = [value and value.meta.dtype for value in call.results]
        return Node(f"sum {dtypes}", terms, is_sum=True)

    def leaf(self, signature: str) -> Edge:
        self.nodes.append(Node(signature))
        return Edge(len(self.nodes) - 1)


def _is_sum(call: RecordedCall) -> bool:
    return call.op is aten.add.Tensor and len(call.args) == 2 and call.kwargs.get("alpha", 1) == 1


def _bytes_of(tensor: torch.Tensor) -> bytes:
    flat = tensor.resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
