"""Reads the files that torch-mlir writes: raw or `torch` output, as text or as bytecode.

`file.py` parses a file with torch-mlir's own bindings. `walker.py` goes through its function and
hands each ATen call to the importer that traces use too, and `reader.py` builds the module around
that. Where the file leaves sizes open, `size_search.py` has it read until they fit together.

`writer.py` is the way back: it writes one rank's graph in that dialect.
"""

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.mesh import Mesh
from shardir.frontend.torch_dialect.bindings import make_context
from shardir.frontend.torch_dialect.file import ParsedFile
from shardir.frontend.torch_dialect.reader import ModuleReader
from shardir.frontend.torch_dialect.size_search import solve


def import_torch_mlir(data: bytes, filename: str, mesh: Mesh) -> ModuleOp:
    """Returns a module whose `@main` is the file's function.

    Embedded weights become the states `@weight0`, `@weight1`, and so on.
    """
    with make_context():
        file = ParsedFile(data, filename)
        return solve(file.sizes(), lambda sizes: ModuleReader(file, sizes).module(mesh))
