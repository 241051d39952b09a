"""The project as a whole: its API stays, and its tools see every file."""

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
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [path for path in SOURCES if str(path) not in checked] == []
