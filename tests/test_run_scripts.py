"""Scripts that never name shardir give the same losses and files under `shardir-run` as under `python`."""

import os
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from shardir.tools import run
from tests.launcher import ROOT, on_processes, run_script
from tests.parity import assert_close

SCRIPTS = ROOT / "tests" / "scripts"
NEEDS = {"with_lightning": "lightning", "with_diffusers": "diffusers"}
NO_HUB = {"USE_HUB_KERNELS": "NO"}
NOT_NUMBERS = ("rng_state.pth", "training_args.bin", "random_states_0.pkl")


def alone(script, folder):
    """Runs a script as `python` would on one device, in a process that the launcher has made for one rank."""
    for name in list(filter(run.OF_THE_LAUNCHER.fullmatch, os.environ)):
        del os.environ[name]
    with mock.patch.object(torch.cuda, "device_count", lambda: int(torch.cuda.is_available())):
        run_script(script, folder)


def under_shardir_run(*arguments):
    sys.exit(run.main([str(argument) for argument in arguments]))


def numbers_in(value, path=""):
    """Yields every number and tensor of a file's contents, by its path."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from numbers_in(item, f"{path}/{key}".replace("expected", "actual"))
    elif isinstance(value, torch.Tensor | int | float):
        assert type(value) in (torch.Tensor, torch.nn.Parameter, int, float, bool), path
        yield path, value


def contents(file):
    if file.suffix == ".safetensors":
        return load_file(file)
    if file.suffix in (".pt", ".bin", ".ckpt") and file.name not in NOT_NUMBERS:
        return dict(numbers_in(torch.load(file, map_location="cpu", weights_only=True)))
    return {"text": torch.tensor(list(file.read_bytes()))} if file.suffix == ".txt" else {}


def files_in(folder):
    return {file.relative_to(folder): file for file in folder.rglob("*") if file.is_file()}


@pytest.mark.slow
@pytest.mark.any_device
@pytest.mark.parametrize("flags", [[], ["--mesh=dp=2", "--zero=3"]], ids=["default", "zero-3"])
@pytest.mark.parametrize(
    "name",
    [
        "plain_loop",
        "gan",
        "with_accelerate",
        "with_lightning",
        "with_trainer",
        "with_grpo",
        "with_diffusers",
    ],
)
def test_a_script_leaves_the_same_files(name, flags, tmp_path):
    pytest.importorskip(NEEDS.get(name, "torch"))
    script = SCRIPTS / f"{name}.py"
    assert "shardir" not in script.read_text()
    expected, actual = tmp_path / "expected", tmp_path / "actual"
    expected.mkdir()
    actual.mkdir()
    on_processes(alone, script, expected, count=1, env=NO_HUB)
    launch = on_processes(
        under_shardir_run, "--nproc-per-node=2", *flags, script, actual, count=1, env=NO_HUB
    )
    print(launch.output)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert "shardir: sharded" in launch.output and f" on {device}" in launch.output
    assert "op by op" not in launch.output
    expected, actual = files_in(expected), files_in(actual)
    assert actual.keys() == expected.keys()
    for path, file in expected.items():
        assert_close(contents(actual[path]), contents(file), path)
