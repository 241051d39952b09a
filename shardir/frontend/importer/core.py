"""Builds the core ops, to which the importer reduces ATen's many spellings of each."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from xdsl.dialects.builtin import BytesAttr, DenseIntOrFPElementsAttr, LocationAttr
from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.annotations import REPLICATED, SITE
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.axes import Axis
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.origin import ORIGIN, OriginAttr
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.dist.types import Tensor, tensor_of, tensor_type
from shardir.dialects.sizes import Size, ceildiv
from shardir.interop.dtypes import DTYPES
from shardir.support.errors import ShardirError

OpT = TypeVar("OpT", bound=Operation)

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(dtype: torch.dtype) -> str:
    """Returns the IR's name for a dtype, such as "f32"."""
    if dtype not in _NAMES:
        raise ShardirError(f"tensors of {dtype} are not supported")
    return _NAMES[dtype]


def shape_of(value: SSAValue) -> Shape:
    return tensor_of(value).shape


def producer(value: Any, name: str) -> AtenOp | None:
    """Returns the op that made `value` if that is `aten.<name>`, and else None."""
    op = value.owner if isinstance(value, SSAValue) else None
    return op if isinstance(op, AtenOp) and op.name == f"aten.{name}" else None


class DimSlice(NamedTuple):
    """Evenly spaced indices of one dim. Unlike a `range`, it may have symbolic bounds."""

    start: Size
    stop: Size
    step: int = 1

    @property
    def size(self) -> Size:
        return ceildiv(self.stop - self.start, self.step)

    @property
    def bounds(self) -> dict[str, Any]:
        """The attributes that describe it on `aten.slice` and its kin."""
        return {"start": self.start, "end": self.stop, "step": self.step}


class CoreBuilder(Builder):
    """Appends ops to a block, and gives each the current `origin` and `location`.

    A method emits nothing where its op would change nothing, as in a cast to the same dtype.
    """

    def __init__(self, block: Block, *, exact: bool = False) -> None:
        super().__init__(block)
        self.exact = exact
        """Whether random ops draw whole tensors from one generator, as eager PyTorch does."""
        self.origin: OriginAttr | None = None
        """The phase, module and line of the model that the next ops come from."""
        self.location: LocationAttr | None = None
        """The place in a file that the next ops come from."""
        self.strides: dict[SSAValue, Shape] = {}
        """The strides of tensors made by `empty_strided`, which the IR's types do not keep.

        They decide which element gets which number when a random op fills such a tensor.
        """
        self.draws: list[Operation] = []
        """The random ops so far, in order."""
        self.draws_along: dict[Operation, frozenset[Axis]] = {}
        """Those that draw other numbers on each rank of a manual region, with its axes."""
        self._before_rounding: dict[SSAValue, SSAValue] = {}

    def insert(self, op: OpT) -> OpT:
        if self.origin is not None:
            op.attributes[ORIGIN] = self.origin
        if self.location is not None:
            op.location = self.location
        return super().insert(op)

    def draw(
        self, name: str, operands: Sequence[SSAValue], outs: Sequence[Tensor], /, **args: object
    ) -> list[SSAValue]:
        """Emits a random op. Its `site` number keeps it apart from others that look the same."""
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
        return self.aten(
            "permute", value, shape=tuple(shape_of(value)[dim] for dim in dims), dims=dims
        )

    def expand(self, value: SSAValue, shape: Shape) -> SSAValue:
        """Broadcasts `value` to `shape`. Surplus leading dims of size 1 are dropped."""
        surplus = len(shape_of(value)) - len(shape)
        if surplus > 0:
            value = self.view(value, shape_of(value)[surplus:])
        return value if shape_of(value) == shape else self.aten("expand", value, shape=shape)

    def slice(self, value: SSAValue, dim: int, part: DimSlice) -> SSAValue:
        shape = shape_of(value)
        if part.size == shape[dim]:
            return value
        sliced = (*shape[:dim], part.size, *shape[dim + 1 :])
        return self.aten("slice", value, shape=sliced, dim=dim, **part.bounds)

    def cast(self, value: SSAValue, dtype: str) -> SSAValue:
        if tensor_of(value).dtype == dtype:
            return value
        if dtype in ("f32", "f64") and value in self._before_rounding:
            return self.cast(self._before_rounding[value], dtype)
        return self.aten("to", value, dtype=dtype)

    def rounded(self, value: SSAValue, dtype: str) -> SSAValue:
        """Casts `value`, and lets a later cast to fp32 or fp64 start from the unrounded value."""
        result = self.cast(value, dtype)
        if result is not value:
            self._before_rounding[result] = value
        return result

    def full(self, out: Tensor, fill: complex) -> SSAValue:
        if isinstance(fill, complex):  # no attribute holds a complex number
            number = torch.tensor(fill, dtype=DTYPES[out.dtype])
            return self.expand(self.constant(number), out.shape)
        return self.aten("full", shape=out.shape, dtype=out.dtype, fill_value=fill)

    @staticmethod
    def is_zeros(value: SSAValue) -> bool:
        fill = producer(value, "full")
        return fill is not None and fill.arg("fill_value") == 0

    def sum(
        self, value: SSAValue, dims: Sequence[int] | None = None, keepdim: bool = False
    ) -> SSAValue:
        """Sums over `dims`, by default all. Unlike in ATen, an empty list sums nothing."""
        shape = shape_of(value)
        if dims is None:
            dims = range(len(shape))
        if not dims:
            return value
        if keepdim:
            summed = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
        else:
            summed = tuple(size for dim, size in enumerate(shape) if dim not in dims)
        return self.aten("sum", value, shape=summed, dim=list(dims), keepdim=keepdim)

    def constant(self, tensor: torch.Tensor) -> SSAValue:
        """Embeds a tensor's values in the program."""
        flat = tensor.detach().cpu().resolve_conj().reshape(-1)
        dense = flat.clone(memory_format=torch.contiguous_format)
        data = dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""
        return self.literal(Tensor(tuple(tensor.shape), dtype_name(tensor.dtype)), data)

    def literal(self, out: Tensor, data: bytes) -> SSAValue:
        """Embeds a tensor that is given as raw bytes. One of equal elements becomes a fill."""
        if len(data) != out.bytes:
            raise ShardirError(
                f"a literal of shape {list(out.shape)} needs {out.bytes} bytes, but has {len(data)}"
            )
        if not data:
            return self.full(out, 0)
        dtype = DTYPES[out.dtype]
        first = data[: dtype.itemsize]
        is_uniform = data.count(first) * len(first) == len(data)
        if is_uniform and not dtype.is_complex:
            return self.full(out, torch.frombuffer(bytearray(first), dtype=dtype).item())
        type_: Any = tensor_type(*out)
        value = DenseIntOrFPElementsAttr(type_, BytesAttr(data))
        return self.op("constant", [], [type_], value=value)[0]
