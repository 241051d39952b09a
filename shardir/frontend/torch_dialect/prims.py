"""Replaces the `prims` ops in a file by the ATen ops that do the same.

Those that have no such twin are rewritten in `importer/prims.py`.
"""

from collections.abc import Callable
from typing import Any

from xdsl.ir import SSAValue

from shardir.frontend.importer.rewrites import REWRITES, Args
from shardir.frontend.tracing.tape import named
from shardir.interop.private.op_schemas import OpOverload, find_op, schema_of

_Arguments = Callable[..., tuple[list[Any], Args]]
"""Takes the arguments of a prim, and returns the positional and keyword ones of its twin."""


def _reduction(
    inp: SSAValue, dims: list[int] | None, output_dtype: object
) -> tuple[list[Any], Args]:
    return [inp, dims or []], {}


def _variance(
    inp: SSAValue, dims: list[int], correction: float | None, output_dtype: object
) -> tuple[list[Any], Args]:
    return [inp, dims], {"correction": correction}


_EQUIVALENTS: dict[str, tuple[str, _Arguments]] = {
    "sum": ("sum.dim_IntList", _reduction),
    "amax": ("amax", _reduction),
    "amin": ("amin", _reduction),
    "var": ("var.correction", _variance),
    "transpose": ("permute", lambda a, permutation: ([a, permutation], {})),
    "rev": ("flip", lambda a, dims: ([a, dims], {})),
    "cat": ("cat", lambda tensors, dim: ([tensors, dim], {})),
    "where": ("where.self", lambda pred, a, b: ([pred, a, b], {})),
    "clone": ("clone", lambda self, memory_format: ([self], {})),
}


_RENAMED = {"pow": "pow.Tensor_Tensor", "erf_inv": "erfinv"}
"""The pointwise prims whose twin has another name."""


def as_aten(op: OpOverload, args: Args) -> tuple[OpOverload, Args]:
    """Returns the ATen twin of a call of a prim. Any other call is returned as it is."""
    schema = schema_of(op)
    namespace, _, name = schema.name.partition(".")
    if namespace != "prims" or schema.name in REWRITES:
        return op, args
    is_pointwise = all(argument.type == "Tensor" for argument in schema.arguments)
    if name in _EQUIVALENTS:
        target, convert = _EQUIVALENTS[name]
        if twin := find_op(f"aten.{target}"):
            return twin, named(twin, *convert(*args.values()))
    elif is_pointwise:
        target = _RENAMED.get(name, name)
        if twin := find_op(f"aten.{target}.Tensor") or find_op(f"aten.{target}"):
            return twin, named(twin, list(args.values()), {})
    return op, args
