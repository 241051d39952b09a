"""The examples, run as their docstrings say."""

import copy
import re
import signal
from unittest import mock

import pytest

from tests.launcher import ROOT, run_script, script_on_processes, torchrun

EXAMPLES = ROOT / "examples"


def test_quickstart(capsys):
    run_script(EXAMPLES / "quickstart.py")
    assert "The losses match eager PyTorch." in capsys.readouterr().out


def test_the_vocabulary_parallel_loss(capsys):
    run_script(EXAMPLES / "vocab_parallel.py")
    assert "the weights equal those of eager PyTorch" in capsys.readouterr().out


@pytest.mark.slow
def test_the_notebook_learns_its_sentence_with_every_cell_run_twice():
    """CI runs this by name. Only the last cell, which stops the workers, runs once."""
    nbclient, nbformat = map(pytest.importorskip, ["nbclient", "nbformat"])
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    notebook.cells[:0] = copy.deepcopy(notebook.cells[:-1])
    nbclient.NotebookClient(notebook, timeout=600).execute()
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    printed = "".join(output.get("text", "") for output in outputs)
    assert printed.count("sharded LlamaForCausalLM") == 2 and "op by op" not in printed
    assert printed.count("Of 8192 numbers, the worker holds 4096.") == 2
    assert printed.count("One script drives every device.") == 2
    assert "On one device, the loss is 0.0" in printed


@pytest.mark.slow
@pytest.mark.parametrize(("how", "kept"), [(["--preempt"], 25), ([], 20)])
def test_a_restarted_run_ends_as_one_that_never_crashed(how, kept, tmp_path, capsys):
    with mock.patch.object(signal, "signal"):  # the example's handler must not outlive it
        run_script(EXAMPLES / "resume.py", "--checkpoint", tmp_path / "calm")
    (last,) = re.findall("step 40: .*", capsys.readouterr().out)
    arguments = ["--checkpoint", tmp_path / "crashed", "--crash-at", 25, *how]
    output = torchrun(EXAMPLES / "resume.py", 2, *arguments, flags=["--max-restarts=1"])
    assert f"resuming after step {kept}" in output and last in output


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [[], ["--lazy"], ["--model", "distilbert/distilgpt2"]], ids=str
)
def test_finetuning_matches_eager(tmp_path, arguments):
    output = script_on_processes(
        EXAMPLES / "finetune.py", 2, "--compare", "--out", tmp_path, *arguments, timeout=1200
    )
    assert "The losses differ by at most" in output


@pytest.mark.slow
def test_lora_splits_the_base_model_and_saves_an_adapter(tmp_path):
    output = script_on_processes(
        EXAMPLES / "lora.py", 2, "--steps", 3, "--check", "--out", tmp_path, timeout=1200
    )
    held, total = map(int, re.search(r"holds (\d+) MB of the model's (\d+) MB", output).groups())
    assert held < 0.55 * total and "PEFT loads the adapter" in output


@pytest.mark.slow
def test_the_trl_script_trains_an_adapter(tmp_path):
    output = script_on_processes(
        EXAMPLES / "trl_sft.py", 2, "--steps", 4, "--out", tmp_path, timeout=1200
    )
    assert len(re.findall("'grad_norm'", output)) == 4 and "op by op" not in output
    assert (tmp_path / "adapter_model.safetensors").exists()
