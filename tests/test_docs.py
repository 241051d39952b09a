"""What the docs name exists: linked pages and headings, paths in the repository, and names in the package."""

import pkgutil
import re
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = ("shardir", "tests", "lit_tests", "benchmarks", "examples", "scripts", "docs")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@cache
def endings():
    """Docs shorten a path from the left, so `dist/layout.py` counts as much as the whole of it."""
    paths = [path for folder in FOLDERS for path in (ROOT / folder, *(ROOT / folder).rglob("*"))]
    parts = [path.relative_to(ROOT).parts for path in paths if "__pycache__" not in path.parts]
    return {"/".join(each[start:]) for each in parts for start in range(len(each))}


def is_runnable(module):
    path = ROOT / module.replace(".", "/")
    return path.with_suffix(".py").exists() or (path / "__main__.py").exists()


@each_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@each_page
def test_paths_exist(page):
    quoted = re.findall(r"`([a-z_][\w/]*(?:\.py|/))`", prose(page))
    in_commands = re.findall(rf"(?<![\w/.])(?:{'|'.join(FOLDERS)})/[\w/.-]*\w", page.read_text())
    assert [path for path in (*quoted, *in_commands) if path.rstrip("/") not in endings()] == []


@each_page
def test_modules_to_run_exist(page):
    modules = re.findall(rf"-m ((?:{'|'.join(FOLDERS)})\.[\w.]*\w)", page.read_text())
    assert [name for name in modules if not is_runnable(name)] == []


@each_page
def test_names_in_the_package_exist(page):
    """The IR's attributes are called `shardir.NAME` too, so a name counts if it is called or lies in a subpackage."""
    for name in re.findall(r"\bshardir(?:\.\w+(?=\()|(?:\.\w+){2,})", page.read_text()):
        pkgutil.resolve_name(name)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []
