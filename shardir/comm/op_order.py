"""Telling whether ranks have the same program with its ops in different orders, as after a loop over a set."""

import hashlib
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.comm.agreement import fingerprint
from shardir.dialects.annotations import SITE
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.origin import ORIGIN
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import tensor_of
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
    inputs, outputs, metrics = (
        getattr(convention, name) or trees.flatten(None)[1] for name in _TREES
    )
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
    arguments = _in_key_order(function.args, inputs)
    nodes = [
        Node(f"input {position} {argument.type}") for position, argument in enumerate(arguments)
    ]
    edges: dict[SSAValue, Edge] = {
        argument: Edge(position) for position, argument in enumerate(arguments)
    }
    effects: list[Edge] = []
    for op in list(function.body.block.ops)[:-1]:
        operands = [edges[operand] for operand in op.operands]
        if _is_sum(op):
            if "other" in op.attributes:
                operands.append(Edge(len(nodes)))
                nodes.append(Node(str(op.attributes["other"])))
            node = Node(f"sum {tensor_of(op.results[0]).dtype}", operands, is_sum=True)
        else:
            moment = (
                len(effects) if isinstance(op, LoadOp) else None
            )  # a store before it changes what it gives
            node = Node(repr((_signature(op), moment)), operands, is_random=SITE.is_on(op))
        edges.update({result: Edge(len(nodes), index) for index, result in enumerate(op.results)})
        effects += [] if op.results else [Edge(len(nodes))]
        nodes.append(node)
    results = _in_key_order(return_of(function).operands, returned)
    return order_free_digest(nodes, [*effects, *(edges[result] for result in results)])


def _in_key_order(values: Sequence[Any], tree: trees.Tree) -> list[Any]:
    """Returns the values with the first ones, which are the leaves of a tree, in the order of its sorted keys."""
    count = len(trees.paths(tree))
    return [
        *trees.reordered(list(values)[:count], tree, trees.with_sorted_keys(tree)),
        *list(values)[count:],
    ]


def _is_sum(op: Operation) -> bool:
    return op.name == "aten.add" and op.attributes.keys() <= {"other", ORIGIN}


def _signature(op: Operation) -> object:
    attributes = (op.attributes | op.properties).items()
    named = sorted((key, str(attr)) for key, attr in attributes if key not in (ORIGIN, SITE.name))
    return op.name, named, [str(result.type) for result in op.results]
