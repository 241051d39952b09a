"""Adapters for custom ops that write to their arguments, or that take tensors on the host.

A program can call only pure functions of tensors on one device. The adapter of `mylib.scan.default`
is `adapted_mylib.scan.default`. It takes the same arguments, and returns the op's results and then
a copy of each tensor that the op would have changed. If the op wants its arguments 0 and 2 on the
host, the overload is `default_host_0_2`. So the name alone defines an adapter, and a saved program
needs only the op's own library.
"""

import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from shardir.interop.private.op_schemas import OpOverload, find_op, schema_of

PREFIX = "adapted_"
_NAME = re.compile(rf"{PREFIX}(\w+\.\w+\.\w+?)(?:_host((?:_\d+)+))?", re.ASCII)
_ALIAS = re.compile(r"(?<=Tensor)\([^)]*\)")
_libraries: list[torch.library.Library] = []
"""An op lasts only as long as the library that defined it."""


def original_name(name: str) -> str:
    """Returns the name of the op that an adapter calls. Any other name stays as it is."""
    return match[1] if (match := _NAME.fullmatch(name)) else name


def adapter_named(name: str) -> OpOverload | None:
    """Returns the adapter with this name, if the op that it calls exists."""
    match = _NAME.fullmatch(name)
    op = find_op(match[1]) if match else None
    if match is None or op is None or not can_adapt(op):
        return None
    return adapter_of(op, tuple(map(int, re.findall(r"\d+", match[2] or ""))))


def can_adapt(op: OpOverload) -> bool:
    """Returns whether it is a custom op that returns and changes only single tensors."""
    schema: Any = op._schema
    written = [argument.type for argument in schema_of(op).arguments if argument.written]
    are_tensors = {*written, *schema_of(op).returns} == {"Tensor"}
    returns_alias = any(result.alias_info for result in schema.returns)
    return op.namespace != "aten" and are_tensors and not returns_alias


@cache
def adapter_of(op: OpOverload, on_host: tuple[int, ...]) -> OpOverload:
    """Returns the adapter that gives `op` the arguments at the positions `on_host` on the CPU."""
    schema = schema_of(op)
    overload = schema.overload
    if on_host:
        overload = "_".join([overload, "host", *map(str, on_host)])
    name = f"{schema.name.partition('.')[2]}.{overload}".removesuffix(".default")
    library = torch.library.Library(PREFIX + op.namespace, "FRAGMENT")
    _libraries.append(library)
    tags = [tag for tag in op.tags if tag == torch.Tag.nondeterministic_seeded]
    library.define(name + _signature(op), tags=tags)
    library.impl(name, partial(_call, op, on_host), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", partial(_call, op, on_host), lib=library)
    adapter = find_op(f"{library.ns}.{name}")
    assert adapter is not None
    return adapter


def _signature(op: OpOverload) -> str:
    """Returns an adapter's signature: the op's without aliases, with more results."""
    arguments = str(op._schema).partition("(")[2].rpartition(" -> ")[0]
    schema = schema_of(op)
    count = len(schema.returns) + sum(argument.written for argument in schema.arguments)
    return f"({_ALIAS.sub('', arguments)} -> ({', '.join(['Tensor'] * count)})"


def _call(op: OpOverload, on_host: Sequence[int], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `op` on copies of the tensors that it changes, and returns its results and those copies.

    For each optional tensor that is absent, a None comes last, where a program can leave it out.
    """
    first = next(item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor))
    arguments = schema_of(op).arguments
    names = (argument.name for argument in arguments)
    values = dict(zip(names, args, strict=False)) | kwargs
    for position, argument in enumerate(arguments):
        if argument.name in values and (argument.written or position in on_host):
            device = "cpu" if position in on_host else first.device
            move = partial(torch.Tensor.to, device=device, copy=argument.written)
            values[argument.name] = tree_map_only(torch.Tensor, move, values[argument.name])
    returned = op(**values)
    results = [returned] if len(schema_of(op).returns) == 1 else list(returned or ())
    results += [values.get(argument.name) for argument in arguments if argument.written]
    placed = [result.to(first.device) for result in results if result is not None]
    padded = (*placed, *[None] * (len(results) - len(placed)))
    return padded[0] if len(padded) == 1 else padded
