"""The importer, which turns one ATen call into ops of the `aten` dialect.

It takes the first of these that applies:

- a rewrite to core ops (see `rewrites.py`);
- the dialect's op of the same name, which has a sharding rule;
- an `aten.call` with the rule that the user has declared for the op;
- torch's decomposition, if all its parts have rules;
- an `aten.call` without a rule, which runs on whole tensors.
"""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any, cast

from xdsl.ir import Block, SSAValue

from shardir.dialects.aten import OPS
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import OriginAttr
from shardir.dialects.dist.types import Tensor, tensor_of, tensor_type
from shardir.dialects.sizes import Symbolic, estimate
from shardir.frontend.custom_rules import declared_rule
from shardir.frontend.importer import (
    arithmetic,
    assertions,
    attention,
    indexing,
    manual,
    prims,
    quantized,
    random_ops,
    recurrence,
    views,
)
from shardir.frontend.importer.core import CoreBuilder, dtype_name
from shardir.frontend.importer.decompositions import Decomposition, decompose
from shardir.frontend.importer.rewrites import REWRITES, Args
from shardir.frontend.importer.spelling import operands_and_attributes
from shardir.frontend.tracing.tape import RecordedCall, Value, named, substitute
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.op_schemas import OpOverload, find_op, schema_of
from shardir.interop.private.tensor_meta import Meta
from shardir.support.caches import shape_cache

REWRITE_MODULES = (
    arithmetic,
    assertions,
    attention,
    indexing,
    manual,
    prims,
    quantized,
    random_ops,
    recurrence,
    views,
)
"""Importing these registers their rewrites."""

_ACCUMULATING = frozenset({"index_put", "scatter_add", "index_add"})
_NUMBER_DTYPES = {bool: "i1", int: "i64", float: "f64", complex: "complex<f64>"}
_UNCHECKED = {"_unsafe_index": "index.Tensor", "_unsafe_index_put": "index_put"}
"""Ops that differ from another only in that they skip a check of bounds."""

origin_attr = cache(OriginAttr)
"""Returns the attribute for an `Origin`. Many ops share one."""
_worthwhile: dict[Decomposition, bool] = {}


@shape_cache
def type_of(meta: Meta) -> Tensor:
    """Returns the shape and dtype, as the IR names them, of a traced tensor."""
    return Tensor(meta.shape, dtype_name(meta.dtype))


def meta_of(value: SSAValue) -> Meta:
    """Returns a description of a contiguous tensor with the type of `value`."""
    shape, dtype, _ = tensor_of(value)
    return Meta.dense(shape, DTYPES[dtype])


class Importer(CoreBuilder):
    """Imports calls at the end of a block. `known` always maps traced values to the IR's."""

    decomposes = True
    """Whether an op without a rule may be replaced by torch's decomposition of it."""

    def import_call(
        self, op: OpOverload, args: Args, outs: Sequence[Tensor | None]
    ) -> list[SSAValue | None]:
        """Imports one call, whose results have the types `outs`, and returns the results.

        Both lists hold None for a result that is not a tensor.
        """
        if mask := args.get("output_mask"):
            outs = [out if wanted else None for out, wanted in zip(outs, mask, strict=True)]
        tensors = [out for out in outs if out is not None]
        if not tensors:
            return [None] * len(outs)
        op, args = self._fit_numbers(_checked_twin(op), args, tensors[0])
        results = self._emit(op, args, tensors)
        values = iter([results] if isinstance(results, SSAValue) else results)
        return [None if out is None else next(values) for out in outs]

    def import_calls(self, calls: Sequence[RecordedCall], known: dict[Value, SSAValue]) -> None:
        """Imports a part of a trace, and adds its results to `known`."""
        # Constants come first, since a constant belongs to no one module or phase.
        for call in calls:
            for operand in call.operands:
                if operand.data is not None:
                    self.find(operand, known)
        self.splice(calls, known)

    def splice(self, calls: Iterable[RecordedCall], known: dict[Value, SSAValue]) -> None:
        """Imports recorded calls into `known`. Each constant is emitted at its first use."""
        find = partial(self.find, known=known)
        for call in calls:
            if call.origin is not None:
                self.origin = origin_attr(call.origin)
            args = substitute(named(call.op, call.args, call.kwargs), Value, find)
            outs = [value and type_of(value.meta) for value in call.results]
            drawn = len(self.draws)
            results = self.import_call(call.op, args, outs)
            if call.draws_along:
                self.draws_along |= dict.fromkeys(self.draws[drawn:], call.draws_along)
            for value, result in zip(call.results, results, strict=True):
                if value and result:
                    known[value] = result

    def find(self, value: Value, known: dict[Value, SSAValue]) -> SSAValue:
        """Returns the IR's value for a traced one. A captured tensor becomes a constant."""
        if value not in known and value.data is not None:
            known[value] = self.constant(value.data)
        return known[value]

    def _emit(
        self, op: OpOverload, args: Args, outs: list[Tensor]
    ) -> SSAValue | Sequence[SSAValue]:
        schema = schema_of(op)
        rewrite = REWRITES.get(f"{schema.name}.{schema.overload}") or REWRITES.get(schema.name)
        if rewrite and (results := rewrite(self, args, *outs)) is not None:
            return results
        if schema.name in OPS and schema.overload in OPS[schema.name].definition.overloads:
            if schema.name in _ACCUMULATING and self.is_zeros(args["self"]):
                return self._emit_as(schema.name, op, args, outs, onto_zeros=True)
            return self._emit_as(schema.name, op, args, outs)
        if rule := declared_rule(str(op)):
            return self._emit_as("call", op, args, outs, target=str(op), rule=rule)
        if (results := self._emit_decomposed(op, args, outs)) is not None:
            return results
        return self._emit_as("call", op, args, outs, target=str(op))

    def _emit_as(
        self, name: str, op: OpOverload, args: Args, outs: list[Tensor], **extra: Any
    ) -> Sequence[SSAValue]:
        """Emits a call as the one op `aten.<name>`, with some `extra` attributes."""
        operands, attributes = operands_and_attributes(op, args, OPS[name].definition.shape_arg)
        if schema_of(op).is_random:
            return self.draw(name, operands, outs, **extra, **attributes, random=True)
        return self.op(name, operands, [tensor_type(*out) for out in outs], **extra, **attributes)

    def _fit_numbers(self, op: OpOverload, args: Args, out: Tensor) -> tuple[OpOverload, Args]:
        """Mends a call that passes a number where the schema has a tensor, as `x + 1` does.

        It switches to the op's overload for numbers, or else makes the number a tensor.
        """
        if any(isinstance(value, complex) for value in args.values()):  # no attribute holds one
            op = _sibling(op, "Scalar", "Tensor") or op
        for name in _tensor_arguments(op):
            number = args[name]
            if not isinstance(number, int | float | complex | Symbolic):
                continue
            may_be_attribute = name == "other" and not isinstance(number, complex)
            if may_be_attribute and (for_numbers := _sibling(op, "Tensor", "Scalar")):
                return for_numbers, args
            # A comparison gives booleans, which says nothing of the number's dtype.
            dtype = _NUMBER_DTYPES[type(estimate(number))] if out.dtype == "i1" else out.dtype
            args = {**args, name: self.full(Tensor((), dtype), cast(complex, number))}
        return op, args

    def _emit_decomposed(
        self, op: OpOverload, args: Args, outs: list[Tensor]
    ) -> list[SSAValue] | None:
        """Emits torch's decomposition of a call, or returns None if there is none that helps."""
        if not self.decomposes:
            return None
        parts = decompose(op, substitute(args, SSAValue, _placeholder))
        if parts is None or len(parts.outputs) != len(outs):
            return None
        if not parts.required and not _is_worthwhile(parts):
            return None
        operands: list[SSAValue] = []
        substitute(args, SSAValue, operands.append)  # lists them in the order of `parts.inputs`
        known = dict(zip(parts.inputs, operands, strict=True))
        self.splice(parts.calls, known)
        results = [self.find(value, known) for value in parts.outputs]
        return [
            self.view(self.cast(value, out.dtype), out.shape)
            for value, out in zip(results, outs, strict=True)
        ]


def _placeholder(value: SSAValue) -> Value:
    return Value(meta_of(value))


def _is_worthwhile(parts: Decomposition) -> bool:
    """Whether all parts of a decomposition have sharding rules.

    If some part must run on whole tensors too, the decomposition is only slower than the kernel.
    """
    if parts not in _worthwhile:
        _worthwhile[parts] = False  # a decomposition may come back to its own op
        block = Block(arg_types=[tensor_type(*type_of(value.meta)) for value in parts.inputs])
        Importer(block).splice(parts.calls, dict(zip(parts.inputs, block.args, strict=True)))
        _worthwhile[parts] = all(isinstance(op, AtenOp) and op.has_rule for op in block.ops)
    return _worthwhile[parts]


@cache
def _checked_twin(op: OpOverload) -> OpOverload:
    twin = _UNCHECKED.get(schema_of(op).name)
    return (twin and find_op(f"aten.{twin}")) or op


@cache
def _tensor_arguments(op: OpOverload) -> list[str]:
    return [argument.name for argument in schema_of(op).arguments if argument.type == "Tensor"]


@cache
def _sibling(op: OpOverload, kind: str, wanted: str) -> OpOverload | None:
    """Returns the overload that differs from `op` in one argument, which is of the `wanted` kind.

    From "Tensor" to "Scalar", `add.Tensor` gives `add.Scalar`, and `pow.Tensor_Tensor` gives
    `pow.Tensor_Scalar`.
    """
    schema = schema_of(op)
    before, _, after = schema.overload.replace("default", kind).rpartition(kind)
    found = find_op(f"aten.{schema.name}.{before}{wanted}{after}")
    return found if found and _argument_names(found) == _argument_names(op) else None


def _argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in schema_of(op).arguments]
