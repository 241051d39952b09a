"""Reading a function of torch-mlir's `torch` dialect into the importer.

This walks MLIR's Python bindings, which is some fifty times faster than parsing the same text in Python.
"""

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
from shardir.frontend.importer.importer import Importer
from shardir.frontend.importer.prims import as_aten
from shardir.frontend.importer.rewrites import Args
from shardir.frontend.torch_dialect.numbers import NUMBER_TYPES, DataNumber, as_tensor, compute
from shardir.frontend.torch_dialect.open_dims import OPEN, require_shape
from shardir.frontend.torch_dialect.shape_functions import inferred
from shardir.frontend.tracing.tape import substitute
from shardir.interop.private.sym_nodes import SYMBOLIC_TYPES, from_torch
from shardir.interop.private.tracing import OpOverload, find_op, schema_of

mlir: Any = ir

_TENSOR = re.compile(r"!torch\.vtensor<\[([\d,?]*)\],([\w<>]+)>")
_DTYPES = {code: dtype for dtype, code in TORCH_DTYPE_TO_INT.items()}
_NOT_DATA = frozenset({"Layout", "MemoryFormat", "Device", "Generator"})
_IGNORED = re.compile(
    r"torch\.(symbolic_int|bind_symbolic_shape|aten\.(sym_constrain_range.*|_assert_(tensor_metadata|async.*)))"
)
_ASSERTIONS = ("torch.runtime.assert", "torch.aten._assert_scalar")
_NUMBER_TO_TENSOR = ("torch.prim.NumToTensor.Scalar", *(f"torch.aten.tensor.{x}" for x in ("int", "float", "bool")))
_TERMINATORS = ("func.return", "torch.prim.If.yield")

_PYTHON: dict[str, Callable[..., Any]] = {
    "torch.constant.none": lambda: None,
    "torch.prim.ListConstruct": lambda *items: list(items),
    "torch.prim.TupleConstruct": lambda *items: list(items),
    "torch.prim.TupleIndex": lambda items, index: items[index],
    **dict.fromkeys(("torch.derefine", "torch.prim.unchecked_cast"), lambda value: value),
}
"""The ops that only build and pass on Python's values."""


def make_context() -> Any:
    context = mlir.Context()
    context.enable_multithreading(False)
    torch_dialect.register_dialect(context)
    return context


class Reader:
    """A subclass says where each op came from, and what becomes of literals."""

    def __init__(self, importer: Importer) -> None:
        self.b = importer
        self._known: dict[Any, Any] = {}
        self._types: dict[Any, Tensor | None] = {}

    def locate(self, op: Any) -> None:
        raise NotImplementedError

    def literal(self, op: Any) -> SSAValue:
        raise NotImplementedError

    def read(self, function: Any, arguments: Sequence[Any]) -> list[Any]:
        """Imports the function's ops, and returns its results."""
        block = function.regions[0].blocks[0]
        self._known = dict(zip(block.arguments, arguments, strict=True))
        return self._read_block(block)

    def call(self, op: OpOverload, args: Args, outs: list[Tensor | None] | None) -> Sequence[SSAValue | None]:
        """`outs` is None for an op that gives a list, whose types the file does not show."""
        return self.b.call(op, args, inferred(op, args) if outs is None else outs)

    def type_of(self, value: Any) -> Tensor | None:
        """The shape and dtype of a value, or None if it is not a tensor."""
        if (type_ := value.type) not in self._types:
            self._types[type_] = parse_type(str(type_))
        return self._types[type_]

    def _read_block(self, block: Any) -> list[Any]:
        known = self._known
        for view in block.operations:
            op = view.operation
            name, operands = op.name, [known.get(operand) for operand in op.operands]
            if name in _TERMINATORS:
                return operands
            if (build := _PYTHON.get(name)) is not None:
                known[op.result] = build(*operands)
            elif name.startswith("torch.constant."):
                known[op.result] = op.attributes["value"].value
            elif not _IGNORED.fullmatch(name := op.attributes["name"].value if name == "torch.operator" else name):
                self.locate(op)
                known.update(zip(op.results, self._results(op, name, operands), strict=True))
        raise ShardirError("the function does not end in a return")

    def _results(self, op: Any, name: str, operands: list[Any]) -> Sequence[Any]:
        if name in ("torch.prim.ListUnpack", "torch.prim.TupleUnpack"):
            return operands[0]
        if name == "torch.vtensor.literal":
            return [self.literal(op)]
        if name == "torch.prim.If":
            return self._read_block(op.regions[0 if _truth(operands[0]) else 1].blocks[0])
        if name in _ASSERTIONS:
            if not isinstance(operands[0], DataNumber) and not operands[0]:
                raise ShardirError("the assertion fails")
            return []
        outs = list(map(self.type_of, op.results))
        if name == "torch.tensor_static_info_cast" and outs[0]:
            require_shape(outs[0].shape, shape_of(operands[0]))
            return operands
        if name in _NUMBER_TO_TENSOR and outs[0]:
            return [self.b.cast(as_tensor(self.b, operands[0]), outs[0].dtype)]
        if len(outs) == 1 and name.startswith(("torch.aten.", "torch.prim.")) and _is_plain(op.result):
            return [compute(self.b, name, operands, NUMBER_TYPES.get(str(op.result.type)))]
        if name == "torch.aten.__getitem__.t":
            return [operands[0][operands[1]]]
        if (target := _target(name)) is None or len(op.regions):
            return self._unknown(op, name, operands, outs)
        target, args = as_aten(target, _arguments(target, substitute(operands, SYMBOLIC_TYPES, from_torch)))
        if schema_of(target).returns == ("List[Tensor]",) and outs == [None]:
            return [self.call(target, args, None)]
        if any(kind not in ("Tensor", "Optional[Tensor]", "List[Tensor]") for kind in schema_of(target).returns):
            raise ShardirError(f"{name} gives a value that is not a tensor, which is not supported")
        return self.call(target, args, outs)

    def _unknown(self, op: Any, name: str, operands: list[Any], outs: list[Tensor | None]) -> Sequence[SSAValue]:
        """A custom op that this process has not loaded has no schema to name its other arguments by."""
        types = [tensor_type(*out) for out in outs if out and OPEN not in out.shape]
        custom = op.name == "torch.operator" and name.count(".") in (2, 3) and not name.startswith("torch.aten.")
        if not custom or not 0 < len(types) == len(outs) or not all(isinstance(x, SSAValue) for x in operands):
            raise ShardirError(f"{name} is not supported; a function must be a straight line of ops that torch knows")
        target = name.removeprefix("torch.") + ("" if name.count(".") == 3 else ".default")
        return self.b.op("call", operands, types, target=target)


def _truth(condition: Any) -> bool:
    if isinstance(condition, DataNumber):
        raise ShardirError("a branch on a tensor's data is not supported; use torch.where")
    return bool(condition)


def _is_plain(value: Any) -> bool:
    """Whether it is a number, or a list of numbers."""
    return re.fullmatch(r"!torch\.(list<)?(int|float|bool|number)>?", str(value.type)) is not None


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


def parse_type(text: str) -> Tensor | None:
    if not text.startswith(("!torch.vtensor", "!torch.tensor")):
        return None
    if (match := _TENSOR.fullmatch(text)) is None or match[2] == "unk":
        raise ShardirError(f"the type {text} is not supported; tensors need value semantics, a rank and a dtype")
    sizes = [size for size in match[1].split(",") if size]
    known = tensor_of(
        tensor_type(tuple(1 if size == "?" else int(size) for size in sizes), match[2].replace("si", "i"))
    )
    return known._replace(shape=tuple(OPEN if size == "?" else int(size) for size in sizes))
