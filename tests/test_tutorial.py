"""Follows docs/writing-passes.md in an empty folder: writes its files, and runs its commands."""

import ast
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import shardir
from tests.launcher import ROOT, free_port, on_processes, run_script

PAGE = (ROOT / "docs" / "writing-passes.md").read_text()
FILES = dict(re.findall(r'```\w+ title="(.*?)"\n(.*?)```', PAGE, re.DOTALL))
COMMANDS = dict(re.findall(r"```console\n\$ (.*?)\n(.*?)```", PAGE, re.DOTALL))
"""Each command, with the starts of some lines that it prints, in order."""

each_command = pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def in_shell(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # lit hands its tests only some variables, and they must find this checkout.
    with (folder / "lit.cfg.py").open("a") as config:
        print(f"config.environment['PYTHONPATH'] = {str(ROOT)!r}", file=config)
    variables = {"PATH": path, "PYTHONPATH": str(ROOT), "PET_MASTER_PORT": str(free_port())}
    done = subprocess.run(
        shlex.split(command), cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_in(folder, script):
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        try:
            run_script(folder / script)
        finally:
            for name in FILES:
                sys.modules.pop(name.removesuffix(".py"), None)


def assert_prints(command, output):
    lines = iter(output.splitlines())
    for expected in COMMANDS[command].splitlines():
        is_printed = expected.strip() == "..." or any(expected in line for line in lines)
        assert is_printed, f"{expected!r} is not in:\n{output}"


@each_command
def test_the_command_prints_what_the_page_shows(command, folder, capsys):
    """Scripts start in interpreters that have imported torch already."""
    tool, *_, script = command.split()
    if tool == "torchrun":
        output = on_processes(run_in, folder, script).output
    elif tool == "python":
        run_in(folder, script)
        output = capsys.readouterr().out
    else:
        output = in_shell(command, folder)
    assert_prints(command, output)


@pytest.mark.slow
@each_command
def test_the_command_works_as_typed(command, folder):
    assert_prints(command, in_shell(command, folder))


def test_the_files_use_only_public_names():
    for name in filter(lambda name: name.endswith(".py"), FILES):
        for node in ast.walk(ast.parse(FILES[name])):
            if isinstance(node, ast.Attribute):
                assert not node.attr.startswith("_")
                assert ast.unparse(node.value) != "shardir" or node.attr in shardir.__all__
            elif isinstance(node, ast.Import | ast.ImportFrom):
                assert "shardir." not in ast.unparse(node)


def test_the_tools_that_the_page_lists_exist():
    table = PAGE.partition("## The tools")[2].partition("## Naming")[0]
    names = re.findall(
        r"(?<![\w.])([A-Za-z_]+)(?:\.\w+)?\(", " ".join(re.findall("`(.*?)`", table))
    )
    assert [name for name in names if name not in ("b", "op", "layout", *vars(shardir.ir))] == []
