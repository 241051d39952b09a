"""The project as a whole: its API stays, its tools see every file, and private torch APIs have one home."""

import ast
import subprocess
import sys

from tests.fixtures.make_api import public_api
from tests.parity import ROOT

SOURCES = sorted((ROOT / "shardir").rglob("*.py"))


def test_nothing_leaves_the_api_of_the_first_release():
    released = (ROOT / "tests/fixtures/v1/api.txt").read_text().splitlines()
    assert sorted(set(released) - public_api()) == []


def test_ruff_checks_every_source_file():
    """Many tools skip a folder named `dist`. Ruff also skips what git ignores, so this covers `.gitignore`."""
    command = [sys.executable, "-m", "ruff", "check", "--show-files"]
    checked = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert [path for path in SOURCES if str(path) not in checked] == []


def torch_names(tree):
    """Each dotted name that a module imports or reads, if it starts with `torch`."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            names.append(ast.unparse(node))
    return [name for name in names if name.startswith("torch.")]


def is_private(name):
    """An ATen op such as `torch.ops.aten._softmax` is not: it is the name of a schema."""
    hidden = any(part.startswith("_") and not part.endswith("__") for part in name.split("."))
    return hidden and not name.startswith("torch.ops.")


def test_private_torch_apis_are_all_in_one_folder():
    uses = {
        path: list(filter(is_private, torch_names(ast.parse(path.read_text())))) for path in SOURCES
    }
    folders = {path.parent for path, names in uses.items() if names}
    outside = {
        path.name: names for path, names in uses.items() if names and path.parent.name != "private"
    }
    assert folders == {ROOT / "shardir/interop/private"}, outside
