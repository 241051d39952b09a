"""The names that the built-in passes take from below them, and those that `shardir.ir` exports."""

import ast
from importlib import import_module
from pathlib import Path

from shardir import ir

PACKAGE = Path(ir.__file__).parents[1]

SOURCES = (
    "shardir.dialects",
    "shardir.options",
    "shardir.support.errors",
    "shardir.passes.dataflow",
    "shardir.passes.dead_code",
    "shardir.passes.outlining",
    "shardir.passes.remarks",
)
"""The IR, and the rewrite helpers that passes of several folders share."""


def imports_in(path):
    """Yields each module that a file imports from, with the name, or with None for `import a.b`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)


def pass_files():
    """The files beside the folders run passes, and are none, unless they define one."""
    for path in sorted((PACKAGE / "passes").rglob("*.py")):
        runs_passes = path.parent.name == "passes" and "(ModulePass):" not in path.read_text()
        if not runs_passes and path.name != "driver.py":
            yield path


def missing_exports():
    used = {
        pair for path in pass_files() for pair in imports_in(path) if pair[0].startswith(SOURCES)
    }
    return sorted(
        (module, name)
        for module, name in used
        if name is None or vars(ir).get(name) is not getattr(import_module(module), name)
    )


def exports():
    """Returns the module that each name of `shardir.ir` comes from."""
    return {name: module for module, name in imports_in(PACKAGE / "ir" / "__init__.py")}
