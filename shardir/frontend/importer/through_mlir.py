"""Importing a trace through torch-mlir: as an FX graph, then as `torch` dialect, like a file that torch-mlir wrote.

The layers of a model make the same calls on other tensors, so each distinct call takes this way once.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch_mlir.extras.fx_importer import FxImporter
from xdsl.ir import Block, SSAValue

from shardir.dialects.dist.types import Tensor, tensor_type
from shardir.frontend.importer.importer import Importer, origin_attr, type_of
from shardir.frontend.importer.rewrites import Args
from shardir.frontend.importer.shape_functions import inferred
from shardir.frontend.importer.torch_dialect import Reader, make_context
from shardir.frontend.tracing.shapes import frozen
from shardir.frontend.tracing.tape import RecordedCall, Value, flat, substitute
from shardir.interop.private import tracing as internals
from shardir.interop.private.tracing import Meta, OpOverload, schema_of

_NUMBER = Meta.dense((), torch.float64)


class NotExpressibleError(Exception):
    """torch-mlir has no form for something in the trace, such as a list of scalars. Nothing has been imported."""


class _TorchOp(NamedTuple):
    """An op of the `torch` dialect, as the importer takes it. Its tensors are stand-ins."""

    op: OpOverload
    args: Args
    outs: list[Tensor | None]
    results: list[SSAValue | None]


class _Translation(NamedTuple):
    """What torch-mlir makes of one call."""

    operands: list[SSAValue]
    ops: list[_TorchOp]
    results: list[SSAValue]

    def emit(self, b: Importer, operands: Iterable[SSAValue]) -> list[SSAValue]:
        values: dict[Any, Any] = dict(zip(self.operands, operands, strict=True))
        for op, args, outs, results in self.ops:
            values.update(zip(results, b.call(op, substitute(args, SSAValue, values.__getitem__), outs), strict=True))
        return [values[result] for result in self.results]


def import_calls(b: Importer, calls: Sequence[RecordedCall], known: dict[Value, SSAValue]) -> None:
    """Imports `calls`, and adds their results to `known`."""
    signatures = list(map(_signature, calls))
    distinct = dict(zip(signatures, calls, strict=True))
    translations = dict(zip(distinct, _translate(list(distinct.values())), strict=True))
    for captured in (value for call in calls for value in call.operands if value.data is not None):
        b.find(captured, known)  # first, since a constant belongs to no one module or phase
    for call, signature in zip(calls, signatures, strict=True):
        if call.origin:
            b.origin = origin_attr(call.origin)
        results = translations[signature].emit(b, map(known.__getitem__, _operands(call)))
        known.update(zip(filter(None, call.results), results, strict=True))


def _operands(call: RecordedCall) -> list[Value]:
    """In the order of the arguments, and as often as each stands there."""
    return [item for item in flat([*call.args, *call.kwargs.values()]) if type(item) is Value]


def _signature(call: RecordedCall) -> Hashable:
    return call.op, frozen(call.args), frozen(list(call.kwargs.items())), frozen(call.results)


def _translate(calls: Sequence[RecordedCall]) -> list[_Translation]:
    reader = _Decoder()
    operands = [[_stand_in(type_of(value.meta)) for value in _operands(call)] for call in calls]
    graph, importer = _Graph(calls, operands), FxImporter(context=make_context(), config_check=False)
    try:
        function = importer.import_stateless_graph(graph.graph)
    except (NotImplementedError, AssertionError, LookupError, TypeError, ValueError, RuntimeError) as error:
        first_line = str(error).partition("\n")[0]
        raise NotExpressibleError(f"{type(error).__name__}: {first_line:.200}") from error
    results = iter(reader.read(function, graph.inputs))
    if reader.b.emitted:
        raise NotExpressibleError(f"it has no op for the call that becomes {reader.b.emitted[-1].name}")
    return [
        _Translation(operands[index], reader.ops[index], [next(results) for value in call.results if value])
        for index, call in enumerate(calls)
    ]


class _Graph:
    """The calls side by side as an FX graph, which takes all their operands and returns all their results.

    Numbers that stand for a tensor become inputs too, since torch-mlir would round them to fp32.
    """

    def __init__(self, calls: Sequence[RecordedCall], operands: Sequence[Sequence[SSAValue]]) -> None:
        self.graph = fx.Graph()
        self.inputs: list[object] = []
        self.graph.output(tuple(n for i, call in enumerate(calls) for n in self._add(i, call, operands[i])))

    def _add(self, index: int, call: RecordedCall, operands: Iterable[SSAValue]) -> list[fx.Node]:
        schema, sources = schema_of(call.op), iter(operands)
        args, kwargs = substitute([call.args, call.kwargs], Value, lambda value: self._input(next(sources), value.meta))
        for position, (argument, item) in enumerate(zip(schema.arguments, args, strict=False)):
            if argument.type == "Tensor" and isinstance(item, int | float | complex):
                args[position] = self._input(item, _NUMBER)
        node = self.graph.call_function(call.op, tuple(args), kwargs)
        node.meta["stack_trace"] = f'File "call", line {index},'
        if schema.returns == ("Tensor",) and (value := call.results[0]):
            return [_typed(node, value.meta)]
        node.meta["val"] = [value and internals.fake(value.meta) for value in call.results]
        items = [(position, value) for position, value in enumerate(call.results) if value]
        return [_typed(self.graph.call_function(operator.getitem, (node, i)), value.meta) for i, value in items]

    def _input(self, source: object, meta: Meta) -> fx.Node:
        self.inputs.append(source)
        return _typed(self.graph.placeholder(f"input{len(self.inputs)}"), meta)


def _typed(node: fx.Node, meta: Meta) -> fx.Node:
    node.meta["tensor_meta"] = internals.fx_metadata(meta)
    return node


def _stand_in(tensor: Tensor) -> SSAValue:
    return Block(arg_types=[tensor_type(*tensor)]).args[0]


class _Decoder(Reader):
    """Lists the ops of each call, by the call's index, and emits none."""

    def __init__(self) -> None:
        super().__init__(Importer(Block()))
        self.ops: defaultdict[int, list[_TorchOp]] = defaultdict(list)
        self._index = 0

    def locate(self, op: Any) -> None:
        self._index = op.location.start_line

    def call(self, op: OpOverload, args: Args, outs: list[Tensor | None] | None) -> Sequence[SSAValue | None]:
        outs = inferred(op, args) if outs is None else outs
        results = [out and _stand_in(out) for out in outs]
        self.ops[self._index].append(_TorchOp(op, args, outs, results))
        return results
