"""From a file, and the flags that annotate it, to a module."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.notation import parse_mesh
from shardir.dialects.settings import update_options
from shardir.dialects.text.parser import MAX_BYTES, check_size, decode, parse_module
from shardir.ir.reading import BYTECODE, declare_mesh, is_torch_dialect, read_torch_dialect
from shardir.passes.planning.given import annotate, apply_plan
from shardir.support.errors import ShardirError
from shardir.support.files import parse_json, read_json
from shardir.tools.diagnostics import SourceFile

SEPARATOR = "// -----"


class Bytecode(NamedTuple):
    """An input in MLIR's binary format, with the name that errors give it."""

    name: str
    data: bytes


Input = SourceFile | Bytecode


def read_inputs(path: str, split: bool) -> list[Input]:
    name = "<stdin>" if path == "-" else path
    data = _read(path, name)
    if data.startswith(BYTECODE):
        return [Bytecode(name, data)]
    text = decode(data, name)
    parts = list[Input]()
    line = 1
    for part in re.split(rf"(?m)^[ \t]*{SEPARATOR}.*\n?", text) if split else [text]:
        if not split or re.search(r"(?m)^[ \t]*(?!//)\S", part):
            parts.append(SourceFile(name, part, line))
        line += part.count("\n") + 1
    return parts or [SourceFile(name, text)]


def load(part: Input, *, mesh: str | None, shards: Sequence[str], plan: str | None) -> ModuleOp:
    given = None if mesh is None else parse_mesh(mesh)
    if isinstance(part, Bytecode) or is_torch_dialect(part.text):
        module = _import(part, given)
    else:
        module = parse_module(part.text, part.name, part.first_line)
    if given:
        declare_mesh(module, given, "--mesh")
    for shard in shards:
        name, equals, layout = shard.partition("=")
        if not equals:
            raise ShardirError(
                f"bad --shard {shard!r}; expected a name and a layout, as in 'arg0=[dp, _]'"
            )
        annotate(module, {name.strip().lstrip("%@"): layout})
    if plan in ("auto", "megatron"):
        update_options(module, plan=plan)
    elif plan is not None:
        apply_plan(module, parse_json(plan, "--plan") if plan.startswith("{") else read_json(plan))
    return module


def _import(part: Input, mesh: Mesh | None) -> ModuleOp:
    if mesh is None:
        raise ShardirError("a torch-mlir file has no mesh; give one, as in --mesh dp=2,tp=2")
    data = (
        part.data
        if isinstance(part, Bytecode)
        else ("\n" * (part.first_line - 1) + part.text).encode()
    )
    return read_torch_dialect(data, part.name, mesh)


def _read(path: str, name: str) -> bytes:
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            check_size(0 if path == "-" else os.path.getsize(path), name)
            chunks = []
            size = 0
            while size <= MAX_BYTES and (chunk := file.read(1 << 24)):
                chunks.append(chunk)
                size += len(chunk)
            check_size(size, name)
            return b"".join(chunks)
    except OSError as error:
        raise ShardirError(f"cannot read {name}: {error.strerror}") from None
