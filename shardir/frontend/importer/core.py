"""Emitting the core ops, to which the importer reduces the many spellings that ATen has for each."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from xdsl.dialects.builtin import BytesAttr, DenseIntOrFPElementsAttr, LocationAttr
from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.annotations import REPLICATED, SITE
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.origin import ORIGIN, OriginAttr
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.dist.types import Tensor, tensor_of, tensor_type
from shardir.dialects.sizes import Size, ceildiv
from shardir.errors import ShardirError
from shardir.interop.dtypes import DTYPES

OpT = TypeVar("OpT", bound=Operation)

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _NAMES:
        raise ShardirError(f"tensors of {dtype} are not supported")
    return _NAMES[dtype]


def shape_of(value: SSAValue) -> Shape:
    return tensor_of(value).shape


def producer(value: Any, name: str) -> AtenOp | None:
    """The op that made `value`, if it is `aten.<name>`."""
    op = value.owner if isinstance(value, SSAValue) else None
    return op if isinstance(op, AtenOp) and op.name == f"aten.{name}" else None


class Part(NamedTuple):
    """Some of a dim's indices. Unlike a `range`, it may be symbolic."""

    start: Size
    stop: Size
    step: int = 1

    @property
    def size(self) -> Size:
        return ceildiv(self.stop - self.start, self.step)

    @property
    def bounds(self) -> dict[str, Any]:
        return {"start": self.start, "end": self.stop, "step": self.step}


class Core(Builder):
    """With `exact`, random ops draw whole tensors from one generator, as eager PyTorch does."""

    def __init__(self, block: Block, *, exact: bool = False) -> None:
        super().__init__(block)
        self.exact = exact
        self.origin: OriginAttr | None = None
        self.location: LocationAttr | None = None
        self.strides: dict[SSAValue, Shape] = {}
        """The strides of the placeholder operand of each random fill, which decide the order of its numbers."""
        self._unrounded: dict[SSAValue, SSAValue] = {}
        self.draws: list[Operation] = []

    def insert(self, op: OpT) -> OpT:
        if self.origin is not None:
            op.attributes[ORIGIN] = self.origin
        if self.location is not None:
            op.location = self.location
        return super().insert(op)

    def draw(
        self, name: str, operands: Sequence[SSAValue], outs: Sequence[Tensor], /, **args: object
    ) -> list[SSAValue]:
        """A random op. Its `site` keeps it apart from others that look the same."""
        args[SITE.name] = len(self.draws)
        if self.exact:
            args[REPLICATED.name] = True
        results = self.op(name, operands, [tensor_type(*out) for out in outs], **args)
        self.draws.append(self.emitted[-1])
        return list(results)

    def load(self, state: StateOp) -> SSAValue:
        return self.insert(LoadOp.of(state.symbol, state.type)).results[0]

    def view(self, value: SSAValue, shape: Shape) -> SSAValue:
        return value if shape_of(value) == shape else self.aten("view", value, shape=shape)

    def permute(self, value: SSAValue, dims: Sequence[int]) -> SSAValue:
        if list(dims) == sorted(dims):
            return value
        return self.aten("permute", value, shape=tuple(shape_of(value)[dim] for dim in dims), dims=dims)

    def expand(self, value: SSAValue, shape: Shape) -> SSAValue:
        if len(shape_of(value)) > len(shape):
            value = self.view(value, shape_of(value)[len(shape_of(value)) - len(shape) :])
        return value if shape_of(value) == shape else self.aten("expand", value, shape=shape)

    def slice(self, value: SSAValue, dim: int, part: Part) -> SSAValue:
        shape = shape_of(value)
        if part.size == shape[dim]:
            return value
        sliced = (*shape[:dim], part.size, *shape[dim + 1 :])
        return self.aten("slice", value, shape=sliced, dim=dim, **part.bounds)

    def cast(self, value: SSAValue, dtype: str) -> SSAValue:
        if tensor_of(value).dtype == dtype:
            return value
        original = self._unrounded.get(value) if dtype in ("f32", "f64") else None
        return self.aten("to", value, dtype=dtype) if original is None else self.cast(original, dtype)

    def rounded(self, value: SSAValue, dtype: str) -> SSAValue:
        """A cast that a later cast to fp32 undoes without loss."""
        if (result := self.cast(value, dtype)) is not value:
            self._unrounded[result] = value
        return result

    def full(self, out: Tensor, fill: complex) -> SSAValue:
        if isinstance(fill, complex):
            return self.expand(self.constant(torch.tensor(fill, dtype=DTYPES[out.dtype])), out.shape)
        return self.aten("full", shape=out.shape, dtype=out.dtype, fill_value=fill)

    @staticmethod
    def is_zeros(value: SSAValue) -> bool:
        return (fill := producer(value, "full")) is not None and fill.arg("fill_value") == 0

    def sum(self, value: SSAValue, dims: Sequence[int] | None = None, keepdim: bool = False) -> SSAValue:
        shape = shape_of(value)
        dims = range(len(shape)) if dims is None else dims
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape) if keepdim or dim not in dims)
        return self.aten("sum", value, shape=kept, dim=list(dims), keepdim=keepdim) if dims else value

    def constant(self, tensor: torch.Tensor) -> SSAValue:
        data = tensor.detach().cpu().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
        out = Tensor(tuple(tensor.shape), dtype_name(tensor.dtype))
        return self.literal(out, data.view(torch.uint8).numpy().tobytes() if data.numel() else b"")

    def literal(self, out: Tensor, data: bytes) -> SSAValue:
        """A tensor of raw elements. One number that is repeated throughout becomes a fill."""
        if len(data) != out.bytes:
            raise ShardirError(f"a literal of shape {list(out.shape)} needs {out.bytes} bytes, but has {len(data)}")
        if not data:
            return self.full(out, 0)
        first = data[: DTYPES[out.dtype].itemsize]
        if data.count(first) * len(first) == len(data) and not out.dtype.startswith("complex"):
            return self.full(out, torch.frombuffer(bytearray(first), dtype=DTYPES[out.dtype]).item())
        type_: Any = tensor_type(*out)
        return self.op("constant", [], [type_], value=DenseIntOrFPElementsAttr(type_, BytesAttr(data)))[0]
