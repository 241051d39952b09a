"""The `!dist.tensor` type, and uniform access to tensor types with and without a layout.

A tensor whose layout is not decided has MLIR's builtin type. `tensor_of` reads either kind, and
`tensor_type` makes whichever is needed.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer

from shardir.dialects.constraints import Expect
from shardir.dialects.dist.layout import Layout, Shape
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.notation import located, read_mesh, read_open_layout, read_slice
from shardir.dialects.dist.open_layout import OpenLayout
from shardir.dialects.sizes import bounds, estimate, is_static, upper_bound
from shardir.dialects.sizes.syntax import format_shape, read_shape
from shardir.support.caches import shape_cache
from shardir.support.errors import ShardirError

MAX_ELEMENTS = 1 << 44
"""The most elements that a tensor may have."""

ITEM_SIZES = {
    **{"i1": 1, "ui8": 1, "i8": 1, "i16": 2, "ui16": 2, "i32": 4, "ui32": 4, "i64": 8, "ui64": 8},
    **{"f8E4M3FN": 1, "f8E5M2": 1, "f16": 2, "bf16": 2, "f32": 4, "f64": 8},
    **{"complex<f16>": 4, "complex<f32>": 8, "complex<f64>": 16},
}
"""Every dtype, by its MLIR spelling, with its bytes."""


def is_float(dtype: str) -> bool:
    """Returns whether a dtype, such as `bf16`, is a real floating-point one."""
    return dtype.startswith(("f", "bf"))


class Tensor(NamedTuple):
    """The contents of a tensor type.

    The shape is the global one. The layout is None until it is decided.
    """

    shape: Shape
    dtype: str
    layout: Layout | None = None

    def matches(self, other: Tensor) -> bool:
        """Returns whether both have the same shape and dtype, whatever their layouts."""
        return self.shape == other.shape and self.dtype == other.dtype

    @property
    def bytes(self) -> int:
        """The size of the largest shard, as a plain int: with symbols, at their examples."""
        elements = self.layout.largest_shard if self.layout else estimate(math.prod(self.shape))
        return ITEM_SIZES[self.dtype] * elements

    @property
    def max_bytes(self) -> int:
        """As `bytes`, with the symbols at their upper bounds. Memory is planned for this."""
        elements = self.layout.first_shard if self.layout else math.prod(self.shape)
        return ITEM_SIZES[self.dtype] * upper_bound(elements)


class OpenTensor(NamedTuple):
    """The contents of a type whose layout has open dims. `tensor_of` gives it no layout."""

    shape: Shape
    dtype: str
    layout: OpenLayout


@irdl_attr_definition
class MeshAttr(Data[Mesh]):
    """A mesh as an attribute: `#dist.mesh<@m = <dp = 2>>`."""

    name = "dist.mesh"

    @staticmethod
    def read(parser: AttrParser) -> Mesh:
        name = parser.parse_symbol_name().data
        parser.parse_punctuation("=")
        mesh = read_mesh(parser, name)
        # A type holds its mesh itself, not only the name, so the parser must remember it.
        parser.attribute_aliases[f"mesh {name}"] = MeshAttr(mesh)
        return mesh

    def write(self, printer: Printer) -> None:
        printer.print_symbol_name(self.data.name)
        printer.print_string(f" = {self.data}")

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Mesh:
        with parser.in_angle_brackets():
            return cls.read(parser)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            self.write(printer)


@irdl_attr_definition
class DistTensorType(Data[Tensor | OpenTensor], TypeAttribute):
    """The type of a tensor with a layout: `!dist.tensor<8x64xf32, @m, [dp, _], partial<sum: tp>>`.

    A builtin tensor type cannot have symbols. So this type also stands, with no layout, for one
    that would: `!dist.tensor<B x 64 x f32>`.
    """

    name = "dist.tensor"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Tensor | OpenTensor:
        with parser.in_angle_brackets(), located(parser):
            sizes, element = read_shape(parser)
            tensor = _checked(tuple(sizes), str(element))
            if not parser.parse_optional_punctuation(","):
                if is_static(sizes):
                    parser.raise_error("expected ',' and a mesh")
                return tensor
            name = parser.parse_symbol_name().data
            declared = parser.attribute_aliases.get(f"mesh {name}")
            if not isinstance(declared, MeshAttr):
                raise ShardirError(
                    f"unknown mesh @{name}; declare it with dist.mesh before its first use"
                )
            at = read_slice(parser, declared.data)
            parser.parse_punctuation(",")
            layout = read_open_layout(parser, declared.data, tensor.shape, at)
            if layout.open:
                return OpenTensor(tensor.shape, tensor.dtype, layout)
            return tensor._replace(layout=layout.base)

    def print_parameter(self, printer: Printer) -> None:
        shape, dtype, layout = self.data
        with printer.in_angle_brackets():
            printer.print_string(format_shape(shape, dtype))
            if layout is not None:
                base = layout.base if isinstance(layout, OpenLayout) else layout
                printer.print_string(", ")
                printer.print_symbol_name(base.mesh.name)
                printer.print_string(f"{base.slice_notation}, {layout.notation}")


@shape_cache
def tensor_type(shape: Shape, dtype: str, layout: Layout | None = None) -> Attribute:
    """Returns the type of a tensor: the builtin one if that can express it."""
    if layout is not None or not is_static(shape):
        return DistTensorType(Tensor(shape, dtype, layout))
    return TensorType(Parser(Context(), dtype).parse_type(), shape)


# `is_tensor` and `tensor_of` run very often, and `isinstance` is slow for xDSL's abstract classes.
# So they tell a value from a type by its field `_type`.
_TENSOR_TYPES = (DistTensorType, TensorType)


def is_tensor(of: SSAValue | Attribute) -> bool:
    """Returns whether a value or a type is a tensor. Hyperparameters, which are `f64`, are not."""
    return type(getattr(of, "_type", of)) in _TENSOR_TYPES


TENSOR = Expect[Attribute]("a tensor", is_tensor)
"""The IRDL constraint for a tensor type, with or without a layout."""


def tensor_of(of: SSAValue | Attribute) -> Tensor:
    """Returns the shape, dtype and layout of a value or a type."""
    type_ = getattr(of, "_type", of)
    # A builtin type is slow to take apart, so it keeps its description where a dist type does.
    known = type_.__dict__.get("data")
    if type(known) is Tensor:
        return known
    if type(known) is OpenTensor:
        return Tensor(known.shape, known.dtype)
    if not isinstance(type_, TensorType):
        raise ShardirError(f"expected a tensor, but the type is {type_}")
    known = _checked(type_.get_shape(), str(type_.element_type))
    object.__setattr__(type_, "data", known)
    return known


def layout_of(of: SSAValue | Attribute) -> Layout:
    """Returns the layout of a value or a type, which must have one."""
    if (layout := tensor_of(of).layout) is None:
        raise ShardirError("a tensor has no layout yet; run propagate first")
    return layout


def with_layout(of: SSAValue | Attribute, layout: Layout | None) -> Attribute:
    """Returns the type of a value or a type, with another layout or with none."""
    shape, dtype, _ = tensor_of(of)
    return tensor_type(shape, dtype, layout)


def open_layout_of(of: SSAValue | Attribute) -> OpenLayout | None:
    """Returns the layout of a value or a type if it is written with open dims, and else None."""
    known = getattr(of, "_type", of).__dict__.get("data")
    return known.layout if type(known) is OpenTensor else None


def with_open_layout(of: SSAValue | Attribute, layout: OpenLayout) -> Attribute:
    """Returns the type of a value or a type, with a layout that may have open dims."""
    if not layout.open:
        return with_layout(of, layout.base)
    shape, dtype, _ = tensor_of(of)
    return DistTensorType(OpenTensor(shape, dtype, layout))


def set_type(value: SSAValue, type_: Attribute) -> None:
    """Retypes a value in place, so that tables keyed by it stay valid."""
    value._type = type_


def check_same_shape_and_dtype(operand: SSAValue, result: SSAValue) -> None:
    """Refuses an op whose result differs from its operand in more than the layout."""
    if not tensor_of(operand).matches(tensor_of(result)):
        raise ShardirError(
            f"the shape and dtype must stay, but {operand.type} becomes {result.type}"
        )


def _checked(shape: Shape, dtype: str) -> Tensor:
    if dtype not in ITEM_SIZES:
        raise ShardirError(
            f"unsupported element type {dtype}; the choices are {', '.join(ITEM_SIZES)}"
        )
    # MLIR's dynamic dim `?` is a negative size.
    if any(bounds(size)[1] < 0 for size in shape):
        raise ShardirError("every dim needs a size; for one that varies, declare a dist.symbol")
    if math.prod(estimate(size) or 1 for size in shape) > MAX_ELEMENTS:
        raise ShardirError(f"the tensor is too large: the limit is {MAX_ELEMENTS} elements")
    return Tensor(shape, dtype)
