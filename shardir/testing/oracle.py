"""The test of a rule: run the real kernel on the shards of each layout that the rule admits.

The results, put together, must be those of the whole inputs. The shards go through `localize` and
the back end, so local lowerings and empty shards are tested too.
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

    Raises a `ShardirError` that names the first layout with a wrong result. Dims of sizes such as
    3, 5 and 6 give empty, uneven and factored shards.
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
    fixed_sizes: Sequence[int] = ()
    """The sizes that stay fixed even so, such as a dim that counts the operands."""

    @staticmethod
    def of(op: object, /, *args: Any, **kwargs: Any) -> Sample:
        """Returns the sample of the call `op(*args, **kwargs)`, which it runs for the results."""
        target = target_of(op)
        namespace, name, overload = target.split(".")
        kernel = find(namespace, name, overload)
        if kernel is None:
            raise ShardirError(f"unknown op {target}; import the library that defines it first")
        with torch.no_grad():
            results = kernel(*args, **kwargs)
        if not isinstance(results, tuple | list):
            results = [results]
        expected = [result for result in results if result is not None]

        parameters = parameters_of(kernel)
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        arguments = {each.name: given.get(each.name, each.default) for each in parameters}
        inputs, attributes = _spelled(arguments)
        if namespace == "aten" and name in OPS and overload in OPS[name].definition.overloads:
            # The IR has that argument in the result's type.
            attributes.pop(OPS[name].definition.shape_arg or "", None)
            return Sample(name, inputs, expected, attributes)
        rule = declared_rule(target)
        if rule is None:
            raise ShardirError(f"{target} has no rule; give it one with shardir.sharding_rule")
        return Sample("call", inputs, expected, attributes | {"target": target, "rule": rule})

    def check(self) -> int:
        """Tests the rule, and any expansion of the op. Returns the number of layouts tried."""
        op = self._emit(Block(), None)
        assignments = list(dict.fromkeys(_assignments(op.rule)))
        try:
            self._compare(assignments)
        except ShardirError:
            # One program for all layouts is fast, but cannot tell which of them a kernel rejected.
            for assignment in assignments:
                self._compare_alone(assignment)
            raise
        if op.definition.expansion is not None:
            self._compare(assignments[:1], expand=True)
        return len(assignments)

    def _compare_alone(self, assignment: Assignment) -> None:
        """Tests one assignment, and names it if the kernel itself raises."""
        try:
            self._compare([assignment])
        except ShardirError as error:
            if error.__cause__ is None:
                raise
            fault = f"the kernel fails on the shards: {error.__cause__}"
            raise self._wrong(assignment, fault) from error

    def _compare(self, assignments: Sequence[Assignment], expand: bool = False) -> None:
        """Raises unless the op, or with `expand` its expansion, is right under each assignment."""
        results = self._run(assignments, expand)
        suffix = " of its expansion" if expand else ""
        for assignment in assignments:
            pairs = zip(assignment.results, self.expected, strict=True)
            for index, (layout, expected) in enumerate(pairs):
                shards = next(results)
                fault = _fault(shards, layout.at_examples, expected, self._tolerance(expected))
                if fault:
                    raise self._wrong(assignment, f"result {index}{suffix} {fault}")

    def _run(
        self, assignments: Sequence[Assignment], expand: bool
    ) -> Iterator[Sequence[torch.Tensor]]:
        """Returns the ranks' shards of each result of each assignment, in that order."""
        module = self._module(assignments, expand)
        generator = torch.Generator().manual_seed(0)
        inputs = [
            _shards(whole, layout, generator)
            for assignment in assignments
            for whole, layout in zip(self.inputs, assignment.operands, strict=True)
        ]
        by_rank = []
        for rank in MESH.ranks:
            program = compile_rank(module, rank, Env(torch.device("cpu")))
            by_rank.append(program.step(*(shards[rank] for shards in inputs)))
        return zip(*by_rank, strict=True)

    def _tolerance(self, expected: torch.Tensor) -> float | None:
        """Returns that of the narrowest float dtype: 0 for integers, and None for random values."""
        if OPS[self.name].definition.random:
            return None
        if not expected.dtype.to_real().is_floating_point:
            return 0
        dtypes = [tensor.dtype.to_real() for tensor in (*self.inputs, expected)]
        return max(_TOLERANCES.get(dtype, 0) for dtype in dtypes)

    def _module(self, assignments: Sequence[Assignment], expand: bool) -> ModuleOp:
        """Returns a program with one copy of the op, on its own inputs, for each assignment."""
        block = Block()
        results: list[SSAValue] = []
        for assignment in assignments:
            op = self._emit(block, assignment)
            expanded = _expanded(op) if expand else None
            results += expanded or op.results
        block.add_op(ReturnOp(*results))
        main = FuncOp("main", (block.arg_types, [result.type for result in results]), Region(block))
        return ModuleOp([*map(SymbolOp.of, symbols_in(self._shapes)), MeshOp.of(MESH), main])

    @property
    def _shapes(self) -> list[Shape]:
        """The shapes of the inputs, then those of the results."""
        shapes = [tuple(x.shape) for x in (*self.inputs, *self.expected)]
        if not self.symbolic:
            return list(shapes)
        fixed = {0, 1, *self.fixed_sizes}
        return [tuple(n if n in fixed else Symbol(f"n{n}", n) for n in shape) for shape in shapes]

    def _emit(self, block: Block, assignment: Assignment | None) -> AtenOp:
        """Appends the op to `block`, with new arguments as operands, laid out by `assignment`."""
        tensors = [*self.inputs, *self.expected]
        count = len(self.inputs)
        layouts: Sequence[Layout | None] = [None] * len(tensors)
        if assignment:
            layouts = [*assignment.operands, *assignment.results]
        dtypes = [_DTYPE_NAMES[x.dtype] for x in tensors]
        types = [tensor_type(*parts) for parts in zip(self._shapes, dtypes, layouts, strict=True)]
        operands = [block.insert_arg(type_, len(block.args)) for type_ in types[:count]]
        return Builder(block).insert(OPS[self.name].build(operands, types[count:], **self.args))

    def _wrong(self, assignment: Assignment, fault: str) -> ShardirError:
        name = self.args.get("target", f"aten.{self.name}")
        shapes = [list(tensor.shape) for tensor in self.inputs]
        layouts = f"{describe(assignment.operands)} -> {describe(assignment.results)}"
        return ShardirError(
            f"the rule of {name} is wrong for {layouts} on {MESH} with shapes {shapes}: {fault}"
        )


def _spelled(arguments: dict[str, Any]) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """Returns a call's arguments as the IR has them: operands, and attributes.

    A list of tensors gives operands, and an attribute that tells which of its items are not None.
    """
    inputs = []
    attributes = {}
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            inputs.append(value.detach())
        elif _is_tensor_list(value):
            inputs += [item.detach() for item in value if item is not None]
            attributes[attribute_for(name)] = [item is not None for item in value]
        elif isinstance(value, torch.dtype):
            attributes[attribute_for(name)] = _DTYPE_NAMES[value]
        else:
            attributes[attribute_for(name)] = value
    return inputs, attributes


def _is_tensor_list(value: object) -> bool:
    return isinstance(value, tuple | list) and any(isinstance(item, torch.Tensor) for item in value)


def _assignments(rule: Rule) -> Iterator[Assignment]:
    """Yields the assignments to try: no split, each factor split in each way, and each pair split.

    Then comes each linear set of operands as a partial sum, alone and beside a split.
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
        proper_divisors = algebra.divisors(size)[1:-1]
        if proper_divisors:
            major = proper_divisors[0]
            yield assign({factor: (Factor(major), Factor(size // major, (A,)))})
            yield assign({factor: (Factor(major, (A,)), Factor(size // major, (B,)))})
    for one, other in combinations(free, 2):
        yield assign({one: (Factor(free[one], (A,)),), other: (Factor(free[other], (B,)),)})
    for pending in rule.linear:
        yield assign({}, pending)
        for factor, size in free.items():
            yield assign({factor: (Factor(size, (B,)),)}, pending)


def _expanded(op: AtenOp) -> Sequence[SSAValue] | None:
    """Emits the op's expansion, replicated, and returns its results, or None if it declines."""
    assert op.definition.expansion is not None
    builder = Builder(op)
    results = op.definition.expansion(builder, op)
    for emitted in builder.emitted:
        for result in emitted.results:
            set_type(result, with_layout(result, Layout.replicated(MESH, tensor_of(result).shape)))
    for emitted in builder.emitted:
        verify_op(emitted)
    return results


def _shards(whole: torch.Tensor, layout: Layout, generator: torch.Generator) -> list[torch.Tensor]:
    """Returns each rank's shard of a tensor.

    The terms of a partial sum have both signs, so that an op such as `relu` cannot pass for linear.
    """
    layout = layout.at_examples
    if not layout.partial:
        return [cut(whole, layout, rank).contiguous() for rank in MESH.ranks]
    term = (torch.randn(whole.shape, generator=generator) * 2).to(whole.dtype)
    terms = [whole - term, term]
    summed = layout.with_partial(())
    return [cut(terms[MESH.coords(rank)[A.name]], summed, rank).contiguous() for rank in MESH.ranks]


def _fault(
    shards: Sequence[torch.Tensor], layout: Layout, expected: torch.Tensor, tolerance: float | None
) -> str | None:
    """Returns what is wrong with the ranks' shards of one result, or None if nothing is."""
    for rank, shard in enumerate(shards):
        shape = layout.local_shape(MESH.coords(rank))
        if shard.shape != shape or shard.dtype != expected.dtype:
            found = f"{list(shard.shape)} of {shard.dtype}"
            return f"is {found} on rank {rank}, not {list(shape)} of {expected.dtype}"
    whole = assemble(layout, dict(enumerate(shards)))
    if tolerance is None:
        return None
    scale = expected.abs().nan_to_num(0, 0).max().item() if tolerance and expected.numel() else 0
    if torch.allclose(whole, expected, tolerance, tolerance * max(scale, 1), equal_nan=True):
        return None
    error = (whole.to(torch.cdouble) - expected.to(torch.cdouble)).abs().max()
    return f"differs from the one-device result by up to {error:.3g}"
