"""Gives ops expansions into simpler ones, which can split a dim that the op itself cannot.

`Term` has arithmetic on values, so that an expansion reads as its formula.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.aten.op import AtenOp, amend
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.dialects.sizes import Symbolic


@dataclass(frozen=True)
class Term:
    """A value with Python's arithmetic operators, each of which emits an op through `builder`."""

    builder: AtenBuilder
    value: SSAValue

    @property
    def shape(self) -> Shape:
        return tensor_of(self.value).shape

    def apply(self, name: str, other: Term | float | None = None, **args: Any) -> Term:
        """Emits the op `name` on this value, and on `other` if that is given."""
        operands = [self.value]
        if isinstance(other, Term):
            operands.append(other.value)
        elif isinstance(other, int | float | Symbolic):
            args = {"other": other} | args
        return Term(self.builder, self.builder.aten(name, *operands, **args))

    def widened(self) -> Term:
        """Returns the value in f32 if it is a 16-bit float."""
        return self.to("f32") if tensor_of(self.value).dtype in ("f16", "bf16") else self

    def to(self, dtype: str) -> Term:
        return self if tensor_of(self.value).dtype == dtype else self.apply("to", dtype=dtype)

    def view(self, shape: Shape) -> Term:
        return self if shape == self.shape else self.apply("view", shape=shape)

    def like(self, result: SSAValue) -> SSAValue:
        """Returns the value with the shape and dtype of `result`."""
        return self.view(tensor_of(result).shape).to(tensor_of(result).dtype).value

    def reduce(self, name: str, dims: Collection[int]) -> Term:
        """Emits the reduction `name` over `dims`, which stay with size 1."""
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(self.shape))
        return self.apply(name, shape=shape, dim=sorted(dims), keepdim=True)

    def sum(self, dims: Collection[int]) -> Term:
        return self.reduce("sum", dims)

    def count(self, dims: Collection[int]) -> int:
        return math.prod(self.shape[dim] for dim in dims)

    def mean(self, dims: Collection[int]) -> Term:
        return self.sum(dims) / self.count(dims)

    def masked_fill(self, mask: Term, value: float) -> Term:
        return Term(self.builder, self.builder.masked_fill(self.value, mask.value, value))

    def __add__(self, other: Term | float) -> Term:
        return self.apply("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self.apply("sub", other)

    def __mul__(self, other: Term | float) -> Term:
        return self.apply("mul", other)

    def __truediv__(self, other: Term | float) -> Term:
        return self.apply("div", other)


Expansion = Callable[[AtenBuilder, AtenOp], Sequence[SSAValue] | None]
Formula = Callable[..., Term | Sequence[Term]]


def expansion(*names: str) -> Callable[[Expansion], None]:
    """Gives ops a decomposition into simpler ones, which `propagate` prefers to a gather.

    The function returns the results. If the op at hand has no such form, it emits nothing and
    returns None.
    """
    return lambda function: amend(names, expansion=function)


def formula(
    *names: str, when: Callable[[AtenOp], object] = lambda _: True
) -> Callable[[Formula], None]:
    """Gives ops an expansion that is written as a function of the op and its operands as `Term`s.

    It applies to the ops for which `when` is true, if their operands are floats and not empty. As
    torch's kernels do, it computes in 32 bits at least.
    """

    def register(function: Formula) -> None:
        @expansion(*names)
        def expand(builder: AtenBuilder, op: AtenOp) -> list[SSAValue] | None:
            tensors = map(tensor_of, op.operands)
            if not when(op) or not all(is_float(x.dtype) and 0 not in x.shape for x in tensors):
                return None
            terms = function(op, *(Term(builder, operand).widened() for operand in op.operands))
            terms = [terms] if isinstance(terms, Term) else terms
            return [term.like(result) for term, result in zip(terms, op.results, strict=True)]

    return register
