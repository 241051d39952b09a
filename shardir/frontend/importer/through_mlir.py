"""Importing a trace through torch-mlir: as an FX graph, then as `torch` dialect, like a file that torch-mlir wrote."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch_mlir.extras.fx_importer import FxImporter
from xdsl.ir import SSAValue

from shardir.frontend.importer.importer import Importer, origin_attr
from shardir.frontend.importer.torch_dialect import Reader, make_context
from shardir.frontend.tracing.tape import RecordedCall, Value, substitute
from shardir.interop.private import tracing as internals
from shardir.interop.private.tracing import schema_of

_NUMBER = internals.Meta.dense((), torch.float64)


class NotExpressibleError(Exception):
    """torch-mlir has no form for something in the trace, such as a list of scalars. Nothing has been imported."""


def import_calls(
    b: Importer, calls: Sequence[RecordedCall], known: dict[Value, SSAValue], wanted: Sequence[Value]
) -> None:
    """Imports `calls`, and adds the IR values of `wanted` to `known`."""
    graph, importer = _Graph(calls, wanted), FxImporter(context=make_context())
    try:
        function = importer.import_stateless_graph(graph.graph)
    except (NotImplementedError, AssertionError, LookupError, TypeError, ValueError, RuntimeError) as error:
        first_line = str(error).partition("\n")[0]
        raise NotExpressibleError(f"{type(error).__name__}: {first_line:.200}") from error
    arguments = substitute(graph.inputs, Value, lambda value: b.find(value, known))
    known.update(zip(wanted, _TraceReader(b, calls).read(function, arguments), strict=True))


class _Graph:
    """The calls as an FX graph.

    Captured tensors become inputs, since torch-mlir would copy a literal one element at a time. So do numbers that
    stand for a tensor, which it would round to fp32.
    """

    def __init__(self, calls: Sequence[RecordedCall], outputs: Sequence[Value]) -> None:
        self.graph = fx.Graph()
        self.inputs: list[Any] = []
        self._nodes: dict[Any, fx.Node] = {}
        for index, call in enumerate(calls):
            self._add(call, f"v{index}").meta["stack_trace"] = f'File "call", line {index},'
        self.graph.output(tuple(map(self._node, outputs)))

    def _add(self, call: RecordedCall, name: str) -> fx.Node:
        schema, (args, kwargs) = schema_of(call.op), substitute([call.args, call.kwargs], Value, self._node)
        for index, (argument, item) in enumerate(zip(schema.arguments, args, strict=False)):
            if argument.type == "Tensor" and isinstance(item, int | float | complex):
                args[index] = self._nodes.get(repr(item)) or self._input(repr(item), item, Value(_NUMBER))
        node = self.graph.create_node("call_function", call.op, tuple(args), kwargs, name)
        if schema.returns == ("Tensor",) and (value := call.results[0]):
            return self._bind(value, node, value)
        node.meta["val"] = [value and internals.fake(value.meta) for value in call.results]
        for index, value in enumerate(call.results):
            if value:
                item = self.graph.create_node("call_function", operator.getitem, (node, index), None, f"{name}_{index}")
                self._bind(value, item, value)
        return node

    def _node(self, value: Value) -> fx.Node:
        return self._nodes.get(value) or self._input(value, value, value)

    def _input(self, key: object, source: object, like: Value) -> fx.Node:
        self.inputs.append(source)
        return self._bind(key, self.graph.placeholder(f"input{len(self.inputs)}"), like)

    def _bind(self, key: object, node: fx.Node, like: Value) -> fx.Node:
        node.meta["tensor_meta"] = internals.fx_metadata(like.meta)
        self._nodes[key] = node
        return node


class _TraceReader(Reader):
    def __init__(self, importer: Importer, calls: Sequence[RecordedCall]) -> None:
        super().__init__(importer)
        self.calls = calls

    def locate(self, op: Any) -> None:
        if origin := self.calls[op.location.start_line].origin:
            self.b.origin = origin_attr(origin)
