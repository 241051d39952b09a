"""Expansions of ops into simpler ones, and arithmetic on values that lets an expansion read as its formula."""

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
    """A value, and the builder that emits what is computed from it."""

    builder: AtenBuilder
    value: SSAValue

    @property
    def shape(self) -> Shape:
        return tensor_of(self.value).shape

    def apply(self, name: str, other: Term | float | None = None, **args: Any) -> Term:
        operands = [self.value, other.value] if isinstance(other, Term) else [self.value]
        scalar: dict[str, Any] = {"other": other} if isinstance(other, int | float | Symbolic) else {}
        return Term(self.builder, self.builder.aten(name, *operands, **scalar, **args))

    def widened(self) -> Term:
        return self.to("f32") if tensor_of(self.value).dtype in ("f16", "bf16") else self

    def to(self, dtype: str) -> Term:
        return self if tensor_of(self.value).dtype == dtype else self.apply("to", dtype=dtype)

    def view(self, shape: Shape) -> Term:
        return self if shape == self.shape else self.apply("view", shape=shape)

    def like(self, result: SSAValue) -> SSAValue:
        """With the shape and dtype of `result`."""
        return self.view(tensor_of(result).shape).to(tensor_of(result).dtype).value

    def reduce(self, name: str, dims: Collection[int]) -> Term:
        """A reduction that keeps its dims."""
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(self.shape))
        return self.apply(name, shape=shape, dim=sorted(dims), keepdim=True)

    def sum(self, dims: Collection[int]) -> Term:
        return self.reduce("sum", dims)

    def count(self, dims: Collection[int]) -> int:
        return math.prod(self.shape[dim] for dim in dims)

    def mean(self, dims: Collection[int]) -> Term:
        return self.sum(dims) / self.count(dims)

    def where_not(self, mask: Term, value: float) -> Term:
        return self.apply("masked_fill", mask, value=value, dtype=tensor_of(self.value).dtype)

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
    """Gives ops a decomposition into simpler ones, which `propagate` prefers to gathering an operand.

    The function returns the results. If the op at hand has no such form, it emits nothing and returns None.
    """
    return lambda function: amend(names, expansion=function)


def formula(*names: str, when: Callable[[AtenOp], object] = lambda _: True) -> Callable[[Formula], None]:
    """Gives ops an expansion, as a function of the op and its operands. As in torch's kernels, it works in 32 bits."""

    def register(function: Formula) -> None:
        @expansion(*names)
        def expand(builder: AtenBuilder, op: AtenOp) -> list[SSAValue] | None:
            if not when(op) or not all(is_float(x.dtype) and 0 not in x.shape for x in map(tensor_of, op.operands)):
                return None
            terms = function(op, *(Term(builder, operand).widened() for operand in op.operands))
            terms = [terms] if isinstance(terms, Term) else terms
            return [term.like(result) for term, result in zip(terms, op.results, strict=True)]

    return register
