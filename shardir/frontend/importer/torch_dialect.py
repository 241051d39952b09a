"""Reading a function of torch-mlir's `torch` dialect into the importer.

This walks MLIR's Python bindings, which is some fifty times faster than parsing the same text in Python.
"""

import operator
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch_mlir import ir
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.extras.fx_importer import TORCH_DTYPE_TO_INT
from xdsl.ir import SSAValue

from shardir.dialects.dist.types import Tensor, tensor_of, tensor_type
from shardir.errors import ShardirError
from shardir.frontend.importer.core import shape_of
from shardir.frontend.importer.importer import Importer, placeholder, type_of
from shardir.frontend.tracing.shapes import infer
from shardir.frontend.tracing.tape import flat, substitute, unnamed
from shardir.interop.private.tracing import OpOverload, find_op, schema_of

mlir: Any = ir

_TENSOR = re.compile(r"!torch\.vtensor<\[([\d,]*)\],([\w<>]+)>")
_DTYPES = {code: dtype for dtype, code in TORCH_DTYPE_TO_INT.items()}
_NOT_DATA = frozenset({"Layout", "MemoryFormat", "Device", "Generator"})
_IGNORED = frozenset({"torch.runtime.assert", "torch.bind_symbolic_shape"})

_PYTHON: dict[str, Callable[..., Any]] = {
    "constant.none": lambda: None,
    "prim.ListConstruct": lambda *items: list(items),
    "prim.TupleConstruct": lambda *items: list(items),
    **dict.fromkeys(("derefine", "tensor_static_info_cast", "aten.Int.bool"), lambda value: value),
    **dict.fromkeys(("aten.Float.bool", "aten.Float.Scalar"), float),
    **dict.fromkeys(("aten.Int.Scalar", "aten.Int.float"), int),
    **{
        f"aten.{name}.{kind}": getattr(operator, name)
        for name in ("add", "sub", "mul", "eq")
        for kind in ("int", "float")
    },
    "aten.floordiv.int": operator.floordiv,
    "aten.__getitem__.t": operator.getitem,
    "aten.size.int": lambda tensor, dim: shape_of(tensor)[dim],
}
"""The ops whose result is known when the function is read."""


def make_context() -> Any:
    context = mlir.Context()
    context.enable_multithreading(False)
    torch_dialect.register_dialect(context)
    return context


class Reader:
    """A subclass says where each op came from, and what becomes of literals."""

    def __init__(self, importer: Importer) -> None:
        self.b = importer
        self._types: dict[Any, Tensor | None] = {}

    def locate(self, op: Any) -> None:
        raise NotImplementedError

    def literal(self, op: Any) -> SSAValue:
        raise NotImplementedError

    def read(self, function: Any, arguments: Sequence[Any]) -> list[Any]:
        """Imports the function's ops, and returns its results."""
        block = function.regions[0].blocks[0]
        known = dict(zip(block.arguments, arguments, strict=True))
        for view in block.operations:
            op = view.operation
            name, operands = op.name, [known[operand] for operand in op.operands]
            if name == "func.return":
                return operands
            if (compute := _PYTHON.get(name[len("torch.") :])) is not None:
                known[op.result] = compute(*operands)
            elif name.startswith("torch.constant."):
                known[op.result] = op.attributes["value"].value
            elif name not in _IGNORED:
                self.locate(op)
                known.update(zip(op.results, self._results(op, name, operands), strict=True))
        raise ShardirError("the function does not end in a return")

    def type_of(self, value: Any) -> Tensor | None:
        """The shape and dtype of a value, or None if it is not a tensor."""
        if (type_ := value.type) not in self._types:
            self._types[type_] = _parse_type(str(type_))
        return self._types[type_]

    def _results(self, op: Any, name: str, operands: list[Any]) -> Sequence[Any]:
        if name in ("torch.prim.ListUnpack", "torch.prim.TupleUnpack"):
            return operands[0]
        if name == "torch.vtensor.literal":
            return [self.literal(op)]
        outs = list(map(self.type_of, op.results))
        if name == "torch.prim.NumToTensor.Scalar" and outs[0]:
            return [self.b.full(outs[0], operands[0])]
        name = op.attributes["name"].value if name == "torch.operator" else name
        if (target := _target(name)) is None or len(op.regions):
            return self._unknown(op, name, operands, outs)
        args = _arguments(target, operands)
        if schema_of(target).returns == ("List[Tensor]",):
            metas = flat(infer(target, *unnamed(target, substitute(args, SSAValue, placeholder))))
            return [self.b.call(target, args, list(map(type_of, metas)))]
        if any(kind not in ("Tensor", "Optional[Tensor]") for kind in schema_of(target).returns):
            raise ShardirError(f"{name} gives a value that is not a tensor; shapes and numbers must be constants")
        return self.b.call(target, args, outs)

    def _unknown(self, op: Any, name: str, operands: list[Any], outs: list[Tensor | None]) -> Sequence[SSAValue]:
        """A custom op that this process has not loaded has no schema to name its other arguments by."""
        types = [tensor_type(*out) for out in outs if out]
        custom = op.name == "torch.operator" and name.count(".") in (2, 3) and not name.startswith("torch.aten.")
        if not custom or not 0 < len(types) == len(outs) or not all(isinstance(x, SSAValue) for x in operands):
            raise ShardirError(f"{name} is not supported; a function must be a straight line of ops that torch knows")
        target = name.removeprefix("torch.") + ("" if name.count(".") == 3 else ".default")
        return self.b.op("call", operands, types, target=target)


@cache
def _target(name: str) -> OpOverload | None:
    qualified = re.sub(r"[._]hacked_twin$", "", name.removeprefix("torch."))
    return find_op(qualified) if name.startswith("torch.") else None


def _arguments(op: OpOverload, operands: Sequence[Any]) -> dict[str, Any]:
    schema = schema_of(op)
    if schema.mutates:
        raise ShardirError(f"{op} writes to its arguments; export the model in functional form")
    if len(operands) != len(schema.arguments):
        raise ShardirError(f"{op} takes {len(schema.arguments)} operands, not {len(operands)}")
    return {a.name: _decoded(a.type, value) for a, value in zip(schema.arguments, operands, strict=True)}


def _decoded(kind: str, value: Any) -> Any:
    if value is None or kind in _NOT_DATA:
        return torch.device("cpu") if value and kind == "Device" else None
    return _DTYPES[value] if kind == "ScalarType" else value


def _parse_type(text: str) -> Tensor | None:
    if not text.startswith(("!torch.vtensor", "!torch.tensor")):
        return None
    if (match := _TENSOR.fullmatch(text)) is None or match[2] == "unk":
        raise ShardirError(
            f"the type {text} is not supported; tensors need value semantics, a static shape and a dtype"
        )
    shape = tuple(int(size) for size in match[1].split(",") if size)
    return tensor_of(tensor_type(shape, match[2].replace("si", "i")))
