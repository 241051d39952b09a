"""The one importer: an ATen call, from a trace or from a file, becomes ops of the `aten` dialect.

In order of preference: a rewrite to core ops, an op that has a rule, torch's decomposition into such ops, `aten.call`.
"""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any, cast

import torch
from xdsl.ir import Block, SSAValue

from shardir.caches import shape_cache
from shardir.dialects.aten import OPS
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.aten.schema import attribute_for
from shardir.dialects.dist.origin import OriginAttr
from shardir.dialects.dist.types import Tensor, tensor_of, tensor_type
from shardir.dialects.sizes import Symbolic, estimate
from shardir.errors import ShardirError
from shardir.frontend.custom_rules import declared_rule
from shardir.frontend.importer import (
    arithmetic,  # noqa: F401  # pyright: ignore[reportUnusedImport]
    attention,  # noqa: F401  # pyright: ignore[reportUnusedImport]
    indexing,  # noqa: F401  # pyright: ignore[reportUnusedImport]
    prims,  # noqa: F401  # pyright: ignore[reportUnusedImport]
)
from shardir.frontend.importer.core import Core, dtype_name
from shardir.frontend.importer.decompositions import Decomposition, decompose
from shardir.frontend.importer.rewrites import REWRITES, Args
from shardir.frontend.tracing.tape import RecordedCall, Value, named, substitute
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.tracing import Meta, OpOverload, find_op, schema_of

_PLACEMENT = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "generator", "non_blocking"})
_ACCUMULATING = frozenset({"index_put", "scatter_add", "index_add"})
_NUMBERS = {bool: "i1", int: "i64", float: "f64", complex: "complex<f64>"}
_SYNONYMS = {"_unsafe_index": "index.Tensor", "_unsafe_index_put": "index_put"}

origin_attr = cache(OriginAttr)
_worthwhile: dict[Decomposition, bool] = {}


@shape_cache
def type_of(meta: Meta) -> Tensor:
    return Tensor(meta.shape, dtype_name(meta.dtype))


def meta_of(value: SSAValue) -> Meta:
    shape, dtype, _ = tensor_of(value)
    return Meta.dense(shape, DTYPES[dtype])


class Importer(Core):
    decomposes = True

    def call(self, op: OpOverload, args: Args, outs: Sequence[Tensor | None]) -> list[SSAValue | None]:
        """Imports one call. Where the op returns something other than a tensor, `outs` and the results hold None."""
        if mask := args.get("output_mask"):
            outs = [out if wanted else None for out, wanted in zip(outs, mask, strict=True)]
        present = [out for out in outs if out is not None]
        results = self._emit(*self._with_numbers(_plain(op), args, present), present) if present else ()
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
        """Imports recorded calls, and adds their results to `known`."""
        find = partial(self.find, known=known)
        for call in calls:
            self.origin = self.origin if call.origin is None else origin_attr(call.origin)
            args = substitute(named(call.op, call.args, call.kwargs), Value, find)
            results = self.call(call.op, args, [value and type_of(value.meta) for value in call.results])
            known |= {value: result for value, result in zip(call.results, results, strict=True) if value and result}

    def find(self, value: Value, known: dict[Value, SSAValue]) -> SSAValue:
        if value not in known and value.data is not None:
            known[value] = self.constant(value.data)
        return known[value]

    def _emit(self, op: OpOverload, args: Args, outs: list[Tensor]) -> SSAValue | Sequence[SSAValue]:
        schema = schema_of(op)
        rewrite = REWRITES.get(f"{schema.name}.{schema.overload}") or REWRITES.get(schema.name)
        if rewrite and (results := rewrite(self, args, *outs)) is not None:
            return results
        if schema.name in OPS and schema.overload in OPS[schema.name].definition.overloads:
            name, extra = schema.name, {}
            if name in _ACCUMULATING and self.is_zeros(args["self"]):
                extra["onto_zeros"] = True
        elif not (rule := declared_rule(str(op))) and (results := self._decomposed(op, args, outs)) is not None:
            return results
        else:
            name, extra = "call", {"target": str(op), **({"rule": rule} if rule else {})}
        operands, attributes = _spelled(op, args, OPS[name].definition.shape_arg)
        if schema.is_random:
            return self.draw(name, operands, outs, **extra, **attributes, random=True)
        return self.op(name, operands, [tensor_type(*out) for out in outs], **extra, **attributes)

    def _with_numbers(self, op: OpOverload, args: Args, outs: list[Tensor]) -> tuple[OpOverload, Args]:
        """Where a number is passed for a tensor, switches to the op's overload for numbers, or makes it a tensor."""
        if any(isinstance(value, complex) for value in args.values()):  # no attribute holds one
            op = _sibling(op, "Scalar", "Tensor") or op
        for name in _tensor_arguments(op):
            if isinstance(number := args[name], int | float | complex | Symbolic):
                if name == "other" and not isinstance(number, complex) and (other := _sibling(op, "Tensor", "Scalar")):
                    return other, args
                dtype = _NUMBERS[type(estimate(number))] if outs[0].dtype == "i1" else outs[0].dtype
                args = {**args, name: self.full(Tensor((), dtype), cast(complex, number))}
        return op, args

    def _decomposed(self, op: OpOverload, args: Args, outs: list[Tensor]) -> list[SSAValue] | None:
        if not self.decomposes or (parts := decompose(op, substitute(args, SSAValue, placeholder))) is None:
            return None
        if len(parts.outputs) != len(outs) or not (parts.required or _is_worthwhile(parts)):
            return None
        operands: list[SSAValue] = []
        substitute(args, SSAValue, operands.append)
        self.splice(parts.calls, known := dict(zip(parts.inputs, operands, strict=True)))
        results = [self.find(value, known) for value in parts.outputs]
        return [self.view(self.cast(value, out.dtype), out.shape) for value, out in zip(results, outs, strict=True)]


def placeholder(value: SSAValue) -> Value:
    return Value(meta_of(value))


def _is_worthwhile(parts: Decomposition) -> bool:
    """Whether a decomposition helps. One whose parts would run replicated too is only slower than the kernel."""
    if parts not in _worthwhile:
        _worthwhile[parts] = False  # a decomposition may come back to its own op
        block = Block(arg_types=[tensor_type(*type_of(value.meta)) for value in parts.inputs])
        Importer(block).splice(parts.calls, dict(zip(parts.inputs, block.args, strict=True)))
        _worthwhile[parts] = all(isinstance(op, AtenOp) and op.has_rule for op in block.ops)
    return _worthwhile[parts]


@cache
def _plain(op: OpOverload) -> OpOverload:
    return find_op(f"aten.{_SYNONYMS.get(schema_of(op).name)}") or op


@cache
def _tensor_arguments(op: OpOverload) -> list[str]:
    return [argument.name for argument in schema_of(op).arguments if argument.type == "Tensor"]


@cache
def _sibling(op: OpOverload, kind: str, wanted: str) -> OpOverload | None:
    """The overload whose last `kind` of argument is of the `wanted` kind."""
    schema = schema_of(op)
    before, _, after = schema.overload.replace("default", kind).rpartition(kind)
    found = find_op(f"aten.{schema.name}.{before}{wanted}{after}")
    same = found and [a.name for a in schema_of(found).arguments] == [a.name for a in schema.arguments]
    return found if same else None


def _spelled(op: OpOverload, args: Args, shape_arg: str | None) -> tuple[list[SSAValue], dict[str, Any]]:
    """The operands and the attributes, as `AtenOp` describes them."""
    operands: list[SSAValue] = []
    attributes: dict[str, Any] = {}
    is_aten = "." not in schema_of(op).name
    for name, kind, default, required, *_ in schema_of(op).arguments:
        value = args[name]
        if isinstance(value, SSAValue):
            operands.append(value)
        elif "Tensor" in kind and value is not None:
            operands += (part for part in value if part is not None)
            if name != "tensors" or not is_aten:
                attributes[attribute_for(name)] = [part is not None for part in value]
        elif name == shape_arg or (is_aten and (name in _PLACEMENT or (name, value, default) == ("alpha", 1, 1))):
            continue
        elif value is not None or required or default is not None or "Tensor" in kind:
            attributes[attribute_for(name)] = _attribute(value)
    return operands, attributes


def _attribute(value: object) -> object:
    if isinstance(value, complex):
        raise ShardirError(f"the complex number {value} cannot be an op's argument here; make it a tensor")
    if isinstance(value, torch.device | torch.layout | torch.memory_format):
        return None
    return dtype_name(value) if isinstance(value, torch.dtype) else value
