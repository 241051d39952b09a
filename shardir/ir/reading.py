"""Reading a program in either of the forms that shardir takes: its own, or torch-mlir's."""

import re
from importlib import import_module

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.state import MeshOp
from shardir.dialects.text.lexer import STRING
from shardir.dialects.verifier import verify
from shardir.support.errors import ShardirError

BYTECODE = b"ML\xefR"
"""The first bytes of a file in MLIR's binary format."""

_TORCH_TYPE = re.compile(rf"{STRING}|//[^\n]*+|(!torch\.)")


def is_torch_dialect(text: str) -> bool:
    return "!torch." in text and any(match[1] for match in _TORCH_TYPE.finditer(text))


def read_torch_dialect(data: bytes, name: str, mesh: Mesh) -> ModuleOp:
    """Imports and verifies a file that torch-mlir wrote. Only such a file pays for loading torch."""
    module = import_module("shardir.frontend.torch_dialect").import_torch_mlir(data, name, mesh)
    verify(module)
    return module


def declare_mesh(module: ModuleOp, mesh: Mesh, given_as: str) -> None:
    """Gives a program its mesh, or raises if it has another. `given_as` is for that error."""
    declared = next((op.mesh for op in module.ops if isinstance(op, MeshOp)), None)
    if declared is None:
        op = MeshOp.of(mesh)
        block = module.body.block
        block.insert_op_before(op, block.first_op) if block.first_op else block.add_op(op)
    elif (declared.process_axes, declared.ranks) != (mesh.process_axes, mesh.ranks):
        raise ShardirError(
            f"{given_as} gives {mesh}, but the program declares {declared}; leave it out"
        )
