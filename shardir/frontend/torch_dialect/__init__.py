"""Files that stock torch-mlir wrote: raw or `torch` output, as text in either form or as bytecode."""

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.mesh import Mesh
from shardir.frontend.torch_dialect.file import File
from shardir.frontend.torch_dialect.file_reader import FileReader
from shardir.frontend.torch_dialect.reader import make_context
from shardir.frontend.torch_dialect.symbols import solve


def import_torch_mlir(data: bytes, filename: str, mesh: Mesh) -> ModuleOp:
    """The file's function as `@main`. Its embedded weights become the states `@weight0`, `@weight1`, and so on."""
    with make_context():
        file = File(data, filename)
        return solve(file.sizes(), lambda sizes: FileReader(file, sizes).module(mesh))
