"""The test of a rule: run the real kernel on the shards of each layout that the rule admits, and compare.

The shards go through `localize` and the back end, so local lowerings and empty shards are tested too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from shardir.backend.collectives.shards import assemble, cut
from shardir.backend.compile import compile_rank
from shardir.backend.env import Env
from shardir.backend.lowering.schemas import find, parameters_of
from shardir.dialects.aten import OPS
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.aten.schema import attribute_for
from shardir.dialects.builder import Builder
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim, Factor
from shardir.dialects.dist.layout import Layout, Shape
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.state import MeshOp
from shardir.dialects.dist.symbols import SymbolOp
from shardir.dialects.dist.types import set_type, tensor_of, tensor_type, with_layout
from shardir.dialects.rules.assignment import Assignment, complete, describe
from shardir.dialects.rules.rule import Rule
from shardir.dialects.sizes import Symbol, symbols_in
from shardir.dialects.verifier import verify_op
from shardir.frontend.custom_rules import declared_rule, target_of
from shardir.interop.dtypes import DTYPES
from shardir.support.errors import ShardirError

MESH = Mesh(a=2, b=2)
A, B = MESH.axes

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def check_rule(op: object, /, *args: Any, **kwargs: Any) -> int:
    """Tests an op's rule on the call `op(*args, **kwargs)`. Returns the number of layouts tried.

    Raises a `ShardirError` that names the first layout with a wrong result. Dims of sizes such as 3, 5 and 6
    give empty, uneven and factored shards.
    """
    return Sample.of(op, *args, **kwargs).check()


class Sample(NamedTuple):
    """An op in the IR's spelling, with real inputs and the right results."""

    name: str
    inputs: Sequence[torch.Tensor]
    expected: Sequence[torch.Tensor]
    args: dict[str, Any]
    symbolic: bool = False
    """Whether each size above 1 is a symbol, whose example it is."""

    @staticmethod
    def of(op: object, /, *args: Any, **kwargs: Any) -> Sample:
        target = target_of(op)
        namespace, name, overload = target.split(".")
        if (kernel := find(namespace, name, overload)) is None:
            raise ShardirError(f"unknown op {target}; import the library that defines it first")
        with torch.no_grad():
            results = kernel(*args, **kwargs)
        expected = [
            r
            for r in (results if isinstance(results, tuple | list) else [results])
            if r is not None
        ]
        given = dict(zip((p.name for p in parameters_of(kernel)), args, strict=False)) | kwargs
        inputs, attributes = _spelled(
            {p.name: given.get(p.name, p.default) for p in parameters_of(kernel)}
        )
        if namespace == "aten" and name in OPS and overload in OPS[name].definition.overloads:
            attributes.pop(OPS[name].definition.shape_arg or "", None)
            return Sample(name, inputs, expected, attributes)
        if (rule := declared_rule(target)) is None:
            raise ShardirError(f"{target} has no rule; give it one with shardir.sharding_rule")
        return Sample("call", inputs, expected, attributes | {"target": target, "rule": rule})

    def check(self) -> int:
        op = self._emit(Block(), None)
        assignments = list(dict.fromkeys(_assignments(op.rule)))
        try:
            self._compare(assignments)
        except (
            ShardirError
        ):  # one program for all layouts is fast, but cannot tell which of them a kernel rejected
            for assignment in assignments:
                self._compare_alone(assignment)
            raise
        if op.definition.expansion is not None:
            self._compare(assignments[:1], expand=True)
        return len(assignments)

    def _compare_alone(self, assignment: Assignment) -> None:
        try:
            self._compare([assignment])
        except ShardirError as error:
            if error.__cause__ is None:
                raise
            raise self._wrong(
                assignment, f"the kernel fails on the shards: {error.__cause__}"
            ) from error

    def _compare(self, assignments: Sequence[Assignment], expand: bool = False) -> None:
        module, generator = self._module(assignments, expand), torch.Generator().manual_seed(0)
        inputs = [
            _shards(x, at, generator)
            for a in assignments
            for x, at in zip(self.inputs, a.operands, strict=True)
        ]
        programs = (compile_rank(module, rank, Env(torch.device("cpu"))) for rank in MESH.ranks)
        results = zip(
            *(program.step(*(x[r] for x in inputs)) for r, program in enumerate(programs)),
            strict=True,
        )
        for assignment in assignments:
            for index, (layout, expected) in enumerate(
                zip(assignment.results, self.expected, strict=True)
            ):
                if fault := _fault(
                    next(results), layout.at_examples, expected, self._tolerance(expected)
                ):
                    raise self._wrong(
                        assignment, f"result {index}{' of its expansion' * expand} {fault}"
                    )

    def _tolerance(self, expected: torch.Tensor) -> float | None:
        """The tolerance of the narrowest float dtype: zero for integers, and None where the values are random."""
        dtypes = (
            [x.dtype.to_real() for x in (*self.inputs, expected)]
            if expected.dtype.to_real().is_floating_point
            else []
        )
        return (
            None
            if OPS[self.name].definition.random
            else max((_TOLERANCES.get(d, 0) for d in dtypes), default=0)
        )

    def _module(self, assignments: Sequence[Assignment], expand: bool) -> ModuleOp:
        block, results = Block(), list[SSAValue]()
        for assignment in assignments:
            op = self._emit(block, assignment)
            results += (_expanded(op) if expand else None) or op.results
        block.add_op(ReturnOp(*results))
        main = FuncOp("main", (block.arg_types, [result.type for result in results]), Region(block))
        return ModuleOp([*map(SymbolOp.of, symbols_in(self._shapes)), MeshOp.of(MESH), main])

    @property
    def _shapes(self) -> list[Shape]:
        """Of the inputs, then of the results."""
        shapes = [tuple(x.shape) for x in (*self.inputs, *self.expected)]
        return [
            tuple(Symbol(f"n{n}", n) if self.symbolic and n > 1 else n for n in shape)
            for shape in shapes
        ]

    def _emit(self, block: Block, assignment: Assignment | None) -> AtenOp:
        tensors, count = [*self.inputs, *self.expected], len(self.inputs)
        layouts = (
            [*assignment.operands, *assignment.results] if assignment else [None] * len(tensors)
        )
        dtypes = [_DTYPE_NAMES[x.dtype] for x in tensors]
        types = [tensor_type(*parts) for parts in zip(self._shapes, dtypes, layouts, strict=True)]
        operands = [block.insert_arg(type_, len(block.args)) for type_ in types[:count]]
        return Builder(block).insert(OPS[self.name].build(operands, types[count:], **self.args))

    def _wrong(self, assignment: Assignment, fault: str) -> ShardirError:
        name, shapes = (
            self.args.get("target", f"aten.{self.name}"),
            [list(x.shape) for x in self.inputs],
        )
        layouts = f"{describe(assignment.operands)} -> {describe(assignment.results)}"
        return ShardirError(
            f"the rule of {name} is wrong for {layouts} on {MESH} with shapes {shapes}: {fault}"
        )


def _spelled(arguments: dict[str, Any]) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """A call's arguments as operands and attributes."""
    inputs, attributes = [], {}
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            inputs.append(value.detach())
        elif isinstance(value, tuple | list) and any(
            isinstance(item, torch.Tensor) for item in value
        ):
            inputs += [item.detach() for item in value if item is not None]
            attributes[attribute_for(name)] = [item is not None for item in value]
        else:
            attributes[attribute_for(name)] = (
                _DTYPE_NAMES[value] if isinstance(value, torch.dtype) else value
            )
    return inputs, attributes


def _assignments(rule: Rule) -> Iterator[Assignment]:
    """The assignments to try: no split, each factor split in each way, and each pair of factors split.

    Then each linear set of operands as a partial sum, alone and beside a split.
    """

    def assign(splits: dict[int, Dim], pending: frozenset[int] = frozenset()) -> Assignment:
        canonical = {factor: algebra.canonical(dim) for factor, dim in splits.items()}
        return Assignment(rule, MESH, complete(rule, canonical), ((A, pending),) if pending else ())

    free = {
        factor: size
        for factor, size in enumerate(rule.sizes)
        if factor not in rule.whole and size != 0
    }
    yield assign({})
    for factor, size in free.items():
        yield assign({factor: (Factor(size, (A,)),)})
        yield assign({factor: (Factor(size, (B, A)),)})
        for major in algebra.divisors(size)[1:-1][:1]:
            yield assign({factor: (Factor(major), Factor(size // major, (A,)))})
            yield assign({factor: (Factor(major, (A,)), Factor(size // major, (B,)))})
    for one, other in combinations(free, 2):
        yield assign({one: (Factor(free[one], (A,)),), other: (Factor(free[other], (B,)),)})
    for pending in rule.linear:
        yield assign({}, pending)
        yield from (
            assign({factor: (Factor(size, (B,)),)}, pending) for factor, size in free.items()
        )


def _expanded(op: AtenOp) -> Sequence[SSAValue] | None:
    assert op.definition.expansion is not None
    results = op.definition.expansion(builder := Builder(op), op)
    for emitted in builder.emitted:
        for result in emitted.results:
            set_type(result, with_layout(result, Layout.replicated(MESH, tensor_of(result).shape)))
    for emitted in builder.emitted:
        verify_op(emitted)
    return results


def _shards(whole: torch.Tensor, layout: Layout, generator: torch.Generator) -> list[torch.Tensor]:
    """Each rank's shard of a tensor. The terms of a partial sum have both signs, whatever the sign of the sum."""
    layout = layout.at_examples
    if not layout.partial:
        return [cut(whole, layout, rank).contiguous() for rank in MESH.ranks]
    term = (torch.randn(whole.shape, generator=generator) * 2).to(whole.dtype)
    terms, summed = [whole - term, term], layout.with_partial(())
    return [cut(terms[MESH.coords(rank)[A.name]], summed, rank).contiguous() for rank in MESH.ranks]


def _fault(
    shards: Sequence[torch.Tensor], layout: Layout, expected: torch.Tensor, tolerance: float | None
) -> str | None:
    for rank, shard in enumerate(shards):
        if (shard.shape, shard.dtype) != (
            shape := layout.local_shape(MESH.coords(rank)),
            expected.dtype,
        ):
            return f"is {list(shard.shape)} of {shard.dtype} on rank {rank}, not {list(shape)} of {expected.dtype}"
    whole = assemble(layout, dict(enumerate(shards)))
    scale = expected.abs().nan_to_num(0, 0).max().item() if tolerance and expected.numel() else 0
    if tolerance is None or torch.allclose(
        whole, expected, tolerance, tolerance * max(scale, 1), equal_nan=True
    ):
        return None
    error = (whole.to(torch.cdouble) - expected.to(torch.cdouble)).abs().max()
    return f"differs from the one-device result by up to {error:.3g}"
