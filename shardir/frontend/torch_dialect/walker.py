"""Walks a function of torch-mlir's `torch` dialect, and finds the ATen calls in it.

The dialect also has ops for constants, lists, sizes and branches. Those are worked out during the
walk, as an interpreter would, so only calls on tensors remain.

The walk is over MLIR's Python bindings, which is some fifty times faster than parsing the same text
in Python.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch_mlir.extras.fx_importer import TORCH_DTYPE_TO_INT
from xdsl.ir import SSAValue

from shardir.dialects.dist.types import Tensor, tensor_type
from shardir.frontend.importer.core import shape_of
from shardir.frontend.importer.importer import Importer
from shardir.frontend.importer.rewrites import Args
from shardir.frontend.torch_dialect.bindings import parse_type
from shardir.frontend.torch_dialect.numbers import NUMBER_TYPES, DataNumber, as_tensor, compute
from shardir.frontend.torch_dialect.open_dims import OPEN, require_shape
from shardir.frontend.torch_dialect.prims import as_aten
from shardir.frontend.tracing.tape import substitute
from shardir.interop.private.op_schemas import OpOverload, find_op, schema_of
from shardir.interop.private.sym_nodes import SYMBOLIC_TYPES, from_torch
from shardir.support.errors import ShardirError

_DTYPE_BY_CODE = {code: dtype for dtype, code in TORCH_DTYPE_TO_INT.items()}
_PLACEMENT_KINDS = frozenset({"Layout", "MemoryFormat", "Device", "Generator"})
"""Kinds of argument that the back end chooses, whatever the file says."""
_IGNORED = re.compile(
    r"torch\.(symbolic_int|bind_symbolic_shape"
    r"|aten\.(sym_constrain_range.*|_assert_(tensor_metadata|async.*)))"
)
_ASSERTIONS = ("torch.runtime.assert", "torch.aten._assert_scalar")
_NUMBER_TO_TENSOR = (
    "torch.prim.NumToTensor.Scalar",
    "torch.aten.tensor.int",
    "torch.aten.tensor.float",
    "torch.aten.tensor.bool",
)
_TENSOR_RESULTS = ("Tensor", "Optional[Tensor]", "List[Tensor]")
_TERMINATORS = ("func.return", "torch.prim.If.yield")

_PLUMBING: dict[str, Callable[..., Any]] = {
    "torch.constant.none": lambda: None,
    "torch.prim.ListConstruct": lambda *items: list(items),
    "torch.prim.TupleConstruct": lambda *items: list(items),
    "torch.prim.TupleIndex": lambda items, index: items[index],
    **dict.fromkeys(("torch.derefine", "torch.prim.unchecked_cast"), lambda value: value),
}
"""The ops that only build and pass on Python's values."""


class Walker(ABC):
    """Interprets a function's ops in order, and leaves the ATen calls to its subclass.

    A value of the file stands for an `SSAValue` if it is a tensor, and else for a Python number,
    list or None, or a `DataNumber`.
    """

    def __init__(self, importer: Importer) -> None:
        self.b = importer
        self._known: dict[Any, Any] = {}
        self._types: dict[Any, Tensor | None] = {}

    @abstractmethod
    def locate(self, op: Any) -> None:
        """Notes that `op` is about to be read, for errors and for the origins of new ops."""

    @abstractmethod
    def literal(self, op: Any) -> SSAValue:
        """Imports a `torch.vtensor.literal`."""

    def read(self, function: Any, arguments: Sequence[Any]) -> list[Any]:
        """Imports the function's ops, and returns its results."""
        block = function.regions[0].blocks[0]
        self._known = dict(zip(block.arguments, arguments, strict=True))
        return self._read_block(block)

    @abstractmethod
    def import_call(
        self, op: OpOverload, args: Args, outs: list[Tensor | None] | None
    ) -> Sequence[SSAValue | None]:
        """Imports an ATen call. `outs` is None if it gives a list, whose types no file shows."""

    def type_of(self, value: Any) -> Tensor | None:
        """Returns the shape and dtype of a value, or None if it is not a tensor."""
        if (type_ := value.type) not in self._types:
            self._types[type_] = parse_type(str(type_))
        return self._types[type_]

    def _read_block(self, block: Any) -> list[Any]:
        known = self._known
        for view in block.operations:
            op = view.operation
            name = op.name
            operands = [known.get(operand) for operand in op.operands]
            if name in _TERMINATORS:
                return operands
            if (build := _PLUMBING.get(name)) is not None:
                known[op.result] = build(*operands)
            elif name.startswith("torch.constant."):
                known[op.result] = op.attributes["value"].value
            else:
                self._read_op(op, operands)
        raise ShardirError("the function does not end in a return")

    def _read_op(self, op: Any, operands: list[Any]) -> None:
        # The dialect writes an op that it does not declare as `torch.operator "name"`.
        name = op.attributes["name"].value if op.name == "torch.operator" else op.name
        if not _IGNORED.fullmatch(name):
            self.locate(op)
            self._known.update(zip(op.results, self._results(op, name, operands), strict=True))

    def _results(self, op: Any, name: str, operands: list[Any]) -> Sequence[Any]:
        """Returns what the results of one op stand for."""
        if name in ("torch.prim.ListUnpack", "torch.prim.TupleUnpack"):
            return operands[0]
        if name == "torch.vtensor.literal":
            return [self.literal(op)]
        if name == "torch.prim.If":
            taken = op.regions[0 if _truth(operands[0]) else 1]
            return self._read_block(taken.blocks[0])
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
        is_builtin = name.startswith(("torch.aten.", "torch.prim."))
        if is_builtin and len(outs) == 1 and _is_numeric(op.result):
            return [compute(self.b, name, operands, NUMBER_TYPES.get(str(op.result.type)))]
        if name == "torch.aten.__getitem__.t":
            return [operands[0][operands[1]]]
        if (target := _target(name)) is None or len(op.regions):
            return self._unknown(op, name, operands, outs)
        return self._kernel_results(target, name, operands, outs)

    def _kernel_results(
        self, target: OpOverload, name: str, operands: list[Any], outs: list[Tensor | None]
    ) -> Sequence[Any]:
        args = _arguments(target, substitute(operands, SYMBOLIC_TYPES, from_torch))
        target, args = as_aten(target, args)
        returns = schema_of(target).returns
        if returns == ("List[Tensor]",) and outs == [None]:
            return [self.import_call(target, args, None)]
        if any(kind not in _TENSOR_RESULTS for kind in returns):
            raise ShardirError(f"{name} gives a value that is not a tensor, which is not supported")
        return self.import_call(target, args, outs)

    def _unknown(
        self, op: Any, name: str, operands: list[Any], outs: list[Tensor | None]
    ) -> Sequence[SSAValue]:
        """Imports a custom op that this process has not loaded, and refuses any other unknown op.

        Without the op's schema, there are no names for attributes and no shape function. So it
        must take only tensors, and give only tensors of fixed shapes.
        """
        target = name.removeprefix("torch.")  # "library.op" or "library.op.overload"
        is_custom = op.name == "torch.operator" and not name.startswith("torch.aten.")
        is_custom = is_custom and name.count(".") in (2, 3)
        types = [tensor_type(*out) for out in outs if out and OPEN not in out.shape]
        has_fixed_results = 0 < len(types) == len(outs)
        takes_tensors = all(isinstance(operand, SSAValue) for operand in operands)
        if not (is_custom and has_fixed_results and takes_tensors):
            raise ShardirError(
                f"{name} is not supported; "
                "a function must be a straight line of ops that torch knows"
            )
        has_overload = name.count(".") == 3
        return self.b.op(
            "call", operands, types, target=target if has_overload else f"{target}.default"
        )


def _truth(condition: Any) -> bool:
    if isinstance(condition, DataNumber):
        raise ShardirError("a branch on a tensor's data is not supported; use torch.where")
    return bool(condition)


def _is_numeric(value: Any) -> bool:
    """Whether a value of the file is a number, or a list of numbers."""
    return re.fullmatch(r"!torch\.(list<)?(int|float|bool|number)>?", str(value.type)) is not None


@cache
def _target(name: str) -> OpOverload | None:
    """Returns torch's op for an op's name in the dialect, or None if torch has none."""
    qualified = re.sub(r"[._]hacked_twin$", "", name.removeprefix("torch."))
    return find_op(qualified) if name.startswith("torch.") else None


def _arguments(op: OpOverload, operands: Sequence[Any]) -> dict[str, Any]:
    """Returns an op's operands under the names of its schema."""
    schema = schema_of(op)
    if schema.mutates:
        raise ShardirError(f"{op} writes to its arguments; export the model in functional form")
    if len(operands) != len(schema.arguments):
        raise ShardirError(f"{op} takes {len(schema.arguments)} operands, not {len(operands)}")
    pairs = zip(schema.arguments, operands, strict=True)
    return {argument.name: _decoded(argument.type, value) for argument, value in pairs}


def _decoded(kind: str, value: Any) -> Any:
    """Returns an argument as torch takes it. The dialect writes a dtype, for one, as an integer."""
    if value is None or kind in _PLACEMENT_KINDS:
        return torch.device("cpu") if value and kind == "Device" else None
    return _DTYPE_BY_CODE[value] if kind == "ScalarType" else value
