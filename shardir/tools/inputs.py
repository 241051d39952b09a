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
from shardir.dialects.dist.state import MeshOp
from shardir.dialects.dist.types import MeshAttr
from shardir.dialects.settings import update_options
from shardir.dialects.text.lexer import STRING
from shardir.dialects.text.parser import MAX_BYTES, check_size, decode, parse_module
from shardir.dialects.verifier import verify
from shardir.passes.planning.given import annotate, apply_plan
from shardir.support.errors import ShardirError
from shardir.support.files import parse_json, read_json
from shardir.tools.diagnostics import SourceFile

SEPARATOR = "// -----"

_BYTECODE = b"ML\xefR"
_TORCH_TYPE = re.compile(rf"{STRING}|//[^\n]*+|(!torch\.)")


class Bytecode(NamedTuple):
    """An input in MLIR's binary format, with the name that errors give it."""

    name: str
    data: bytes


Input = SourceFile | Bytecode


def read_inputs(path: str, split: bool) -> list[Input]:
    name = "<stdin>" if path == "-" else path
    data = _read(path, name)
    if data.startswith(_BYTECODE):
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
    if isinstance(part, Bytecode) or _is_torch_dialect(part.text):
        module = _import(part, given)
    else:
        module = parse_module(part.text, part.name, part.first_line)
    if given:
        _declare(module, given)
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


def _is_torch_dialect(text: str) -> bool:
    return "!torch." in text and any(match[1] for match in _TORCH_TYPE.finditer(text))


def _import(part: Input, mesh: Mesh | None) -> ModuleOp:
    if mesh is None:
        raise ShardirError("a torch-mlir file has no mesh; give one, as in --mesh dp=2,tp=2")
    from shardir.frontend.torch_dialect import (
        import_torch_mlir,
    )  # only these files pay for importing torch

    data = (
        part.data
        if isinstance(part, Bytecode)
        else ("\n" * (part.first_line - 1) + part.text).encode()
    )
    module = import_torch_mlir(data, part.name, mesh)
    verify(module)
    return module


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


def _declare(module: ModuleOp, mesh: Mesh) -> None:
    declared = next((op.mesh for op in module.ops if isinstance(op, MeshOp)), None)
    if declared is None:
        op = MeshOp.build([], [], mesh=MeshAttr(mesh))
        block = module.body.block
        block.insert_op_before(op, block.first_op) if block.first_op else block.add_op(op)
    elif (declared.process_axes, declared.ranks) != (mesh.process_axes, mesh.ranks):
        raise ShardirError(
            f"--mesh gives {mesh}, but the program declares {declared}; leave the flag out"
        )
