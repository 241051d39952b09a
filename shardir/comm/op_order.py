"""Telling whether ranks have the same program with its ops in different orders.

That happens when a model loops over a set, whose order differs between processes.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.annotations import SITE
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.origin import ORIGIN
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.fingerprint import fingerprint
from shardir.dialects.module import return_of, steps_of
from shardir.interop import trees
from shardir.support.order_free import Edge, Node, order_free_digest

_TREES = ("inputs", "outputs", "metrics")


def order_free_fingerprint(module: ModuleOp) -> str:
    """Returns a digest that is equal for programs of which either can take the other's place."""
    steps = steps_of(module)
    if len(steps) != 1 or any(op.regions for op in steps[0].body.block.ops):
        return fingerprint(module)
    convention = convention_of(module)
    _, no_tree = trees.flatten(None)
    inputs, outputs, metrics = (getattr(convention, name) or no_tree for name in _TREES)
    returned = {"kind": "tuple", "items": (outputs, metrics)}
    skipped = [f"shardir.{name}" for name in _TREES]
    parts = (
        sorted((key, str(attr)) for key, attr in module.attributes.items() if key not in skipped),
        sorted(fingerprint(op) for op in module.ops if op is not steps[0]),
        repr([trees.with_sorted_keys(tree) for tree in (inputs, returned)]),
        _digest(steps[0], inputs, returned),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _digest(function: FuncOp, inputs: trees.Tree, returned: trees.Tree) -> str:
    """Returns the digest of a step's dataflow graph.

    Ops without results, such as stores, keep their order. The terms of a sum may come in any.
    """
    arguments = _in_key_order(function.args, inputs)
    nodes = [Node(f"input {index} {argument.type}") for index, argument in enumerate(arguments)]
    edges: dict[SSAValue, Edge] = {arg: Edge(index) for index, arg in enumerate(arguments)}
    effects: list[Edge] = []
    *body, _ = function.body.block.ops
    for op in body:
        operands = [edges[operand] for operand in op.operands]
        if _is_sum(op):
            if "other" in op.attributes:
                operands.append(Edge(len(nodes)))
                nodes.append(Node(str(op.attributes["other"])))
            node = Node(f"sum {tensor_of(op.results[0]).dtype}", operands, is_sum=True)
        else:
            # What a load gives depends on the stores before it.
            moment = len(effects) if isinstance(op, LoadOp) else None
            node = Node(repr((_signature(op), moment)), operands, is_random=SITE.is_on(op))
        edges.update({result: Edge(len(nodes), index) for index, result in enumerate(op.results)})
        if not op.results:
            effects.append(Edge(len(nodes)))
        nodes.append(node)
    results = _in_key_order(return_of(function).operands, returned)
    return order_free_digest(nodes, [*effects, *(edges[result] for result in results)])


def _in_key_order(values: Sequence[Any], tree: trees.Tree) -> list[Any]:
    """Returns `values` with the first ones, the leaves of `tree`, in the order of sorted keys."""
    count = len(trees.paths(tree))
    leaves = trees.reordered(list(values)[:count], tree, trees.with_sorted_keys(tree))
    return [*leaves, *list(values)[count:]]


def _is_sum(op: Operation) -> bool:
    return op.name == "aten.add" and op.attributes.keys() <= {"other", ORIGIN}


def _signature(op: Operation) -> object:
    """Returns all that identifies an op but its operands and its place in the source."""
    attributes = (op.attributes | op.properties).items()
    named = sorted((key, str(attr)) for key, attr in attributes if key not in (ORIGIN, SITE.name))
    return op.name, named, [str(result.type) for result in op.results]
