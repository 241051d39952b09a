"""Gives results the dtypes that a file declares, where torch's kernels would give others.

In torch-mlir an op computes in its declared dtype, and its decompositions rely on that: `fmod` of
integers becomes a `div` with an integer result. Torch's kernels take the dtype from the operands,
so the casts must be spelled out.
"""

from collections.abc import Callable, Sequence

import torch
from xdsl.ir import SSAValue

from shardir.dialects.aten.promotion import is_integral, promoted
from shardir.dialects.dist.types import Tensor, tensor_of
from shardir.frontend.importer.core import CoreBuilder
from shardir.frontend.importer.rewrites import Args
from shardir.frontend.torch_dialect.shape_functions import Types, inferred
from shardir.frontend.tracing.tape import flat, substitute
from shardir.interop.assumptions import Assumptions
from shardir.interop.private.op_schemas import OpOverload
from shardir.support.errors import ShardirError

Results = Sequence[SSAValue | None]

_TRUNCATING = {
    torch.ops.aten.div.Tensor: torch.ops.aten.div.Tensor_mode,
    torch.ops.aten.div.Scalar: torch.ops.aten.div.Scalar_mode,
}
"""For each division, the overload that can give integers."""


def call_as_declared(
    b: CoreBuilder,
    op: OpOverload,
    args: Args,
    declared: Types,
    call: Callable[[OpOverload, Args, Types], Results],
) -> Results:
    """Imports an op through `call`, with the casts that give its results the `declared` dtypes."""
    if op in _TRUNCATING and declared[0] and is_integral(declared[0].dtype):
        op = _TRUNCATING[op]
        args = args | {"rounding_mode": "trunc"}
    natural = _natural_types(op, args, declared)
    if natural[0] and declared[0] and _is_wider(declared[0].dtype, natural[0].dtype):
        widened = _with_dtype(b, args, natural[0].dtype, declared[0].dtype)
        return cast_results(b, call(op, widened, _natural_types(op, widened, declared)), declared)
    return cast_results(b, call(op, args, natural), declared)


def _natural_types(op: OpOverload, args: Args, declared: Types) -> Types:
    """Returns the declared types, with the dtypes that torch's kernel would give."""
    tensors = [
        tensor_of(value) for value in flat(list(args.values())) if isinstance(value, SSAValue)
    ]
    dtypes = {tensor.dtype for tensor in (*tensors, *declared) if tensor}
    if len(dtypes) == 1 and not any(map(is_integral, dtypes)):  # most ops; asking torch is slow
        return declared
    try:
        with Assumptions().recording():  # dropped, since no dtype depends on a size
            found = inferred(op, args)
    except ShardirError:  # the import itself says what is wrong, if anything is
        return declared
    pairs = zip(declared, found, strict=False)
    natural = [out._replace(dtype=own.dtype) if out and own else out for out, own in pairs]
    return natural if len(natural) == len(declared) else declared


def _is_wider(one: str, other: str) -> bool:
    return one != other and other != "i1" and promoted([Tensor((), one), Tensor((), other)]) == one


def _with_dtype(b: CoreBuilder, args: Args, old: str, new: str) -> Args:
    """Casts the operands of dtype `old` to `new`.

    A cast after the op could not undo an overflow or a rounding.
    """

    def widened(value: SSAValue) -> SSAValue:
        return b.cast(value, new) if tensor_of(value).dtype == old else value

    return substitute(args, SSAValue, widened)


def cast_results(b: CoreBuilder, results: Results, declared: Types) -> Results:
    """Casts each result to its declared dtype."""
    return [
        result and out and b.cast(result, out.dtype)
        for result, out in zip(results, declared, strict=True)
    ]
