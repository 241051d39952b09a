"""Finding ops in torch's dispatcher, and reading their schemas."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

__all__ = ["OpOverload"]

_C: Any = torch._C


class Argument(NamedTuple):
    """One argument of an op's schema."""

    name: str
    type: str
    """As the schema spells it, without `Optional`: `Tensor`, `List[int]`, `ScalarType`."""
    default: Any
    required: bool
    keyword: bool
    written: bool


class OpSchema(NamedTuple):
    """An op's schema and tags, as plain data that is quick to read."""

    name: str
    """The packet, with its namespace unless that is `aten`."""
    overload: str
    arguments: tuple[Argument, ...]
    returns: tuple[str, ...]
    is_view: bool
    is_random: bool
    mutates: bool


@cache
def schema_of(op: OpOverload) -> OpSchema:
    schema: Any = op._schema
    name = schema.name.replace("::", ".").removeprefix("aten.")
    # Attention kernels carry the tag for their dropout, which the CPU kernel does not have.
    is_random = torch.Tag.nondeterministic_seeded in op.tags and not name.endswith("for_cpu")
    return OpSchema(
        name=name,
        overload=schema.overload_name or "default",
        arguments=tuple(map(_argument_from, schema.arguments)),
        returns=tuple(str(result.type) for result in schema.returns),
        is_view=op.is_view,
        is_random=is_random,
        mutates=schema.is_mutable,
    )


def _argument_from(argument: Any) -> Argument:
    type_ = argument.real_type
    if type_.kind() == "OptionalType":
        type_ = type_.getElementType()
    return Argument(
        name=argument.name,
        type=str(type_),
        default=argument.default_value,
        required=not argument.has_default_value(),
        keyword=argument.kwarg_only,
        written=bool(argument.alias_info and argument.alias_info.is_write),
    )


def find_op(qualified: str) -> OpOverload | None:
    """Returns the op `namespace.name` or `namespace.name.overload`, if the dispatcher has one."""
    namespace, name, overload, *rest = [*qualified.split("."), "", ""]
    overload = "" if overload == "default" else overload
    try:
        _C._get_schema(f"{namespace}::{name}", overload)
        op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    except (RuntimeError, AttributeError, ValueError):
        return None
    return op if isinstance(op, OpOverload) and not any(rest) else None


def overloads_of(op: OpOverload) -> list[OpOverload]:
    """Returns the ops of the same name that the dispatcher has, `op` included."""
    packet = op.overloadpacket
    found = (
        find_op(f"{op.namespace}.{packet.__name__}.{overload}") for overload in packet.overloads()
    )
    return [overload for overload in found if overload is not None]


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """Returns torch's function that computes the op by other ops, if it has one."""
    from torch._decomp import decomposition_table

    return op.decompose if is_composite(op) else decomposition_table.get(op)


@cache
def is_composite(op: OpOverload) -> bool:
    """Returns whether torch defines the op by other ops, and gives it no kernel."""
    name = op.name()
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    return (
        _C._dispatch_has_kernel(name)
        and has_kernel(name, "CompositeImplicitAutograd")
        and not has_kernel(name, "CPU")
    )
