"""Trainers on a GPU, with `from_pretrained` models that need no network, and with the Hub's kernels on."""

import contextlib
import ctypes
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

for library in ("kernels", "peft", "trl"):
    pytest.importorskip(library)

import shardir  # noqa: E402
from benchmarks.startup import resident, settled  # noqa: E402
from shardir import Mesh  # noqa: E402
from shardir.session.autograd.two_phase_run import TwoPhaseRun  # noqa: E402
from tests.gpu.hub_kernels import mocked_hub  # noqa: E402
from tests.launcher import on_processes  # noqa: E402
from tests.parity import ROOT, assert_close  # noqa: E402
from tests.trainers import make_trainer, outcome, saved_model  # noqa: E402

pytestmark = pytest.mark.gpu

ON_GPU = dict(use_cpu=False, by_name=True, max_steps=2)
M_MMAP_THRESHOLD = -3


def on_one_gpu():
    """Seeing several, a trainer would use DataParallel."""
    return mock.patch("torch.cuda.device_count", return_value=1)


def stock_outcome(name, folder):
    with on_one_gpu(), mocked_hub() as launches:
        expected = outcome(
            make_trainer(name, saved_model(folder / "model"), folder / "stock", 4, **ON_GPU)
        )
    assert launches, "the stock trainer takes the Hub's kernels"
    return expected


def lazy_trainer(name, folder, rows=2, **arguments):
    with shardir.lazy_init():
        trainer = make_trainer(
            name, str(folder / "model"), folder / name, rows, **ON_GPU | arguments
        )
    return shardir.distribute_trainer(trainer, Mesh(dp=2), zero=3)


def test_a_pretrained_model_trains_as_under_the_stock_trainer(tmp_path, caplog):
    expected = stock_outcome("sft+lora", tmp_path)
    with on_one_gpu(), mocked_hub():
        trainer = lazy_trainer("sft+lora", tmp_path)
        assert_close(outcome(trainer), expected)
    assert trainer.model.device.type == "cuda"
    assert "op by op" not in caplog.text


def match_stock(folder, names):
    for name in names:
        with mocked_hub():
            assert_close(
                outcome(lazy_trainer(name, folder)), torch.load(folder / f"{name}.pt"), name
            )


@pytest.mark.slow
@pytest.mark.emulated_gpu
def test_two_processes_match_the_stock_trainers(tmp_path):
    names = ["dpo", "grpo"]
    for name in names:
        torch.save(stock_outcome(name, tmp_path), tmp_path / f"{name}.pt")
    assert "op by op" not in on_processes(match_stock, tmp_path, names, timeout=1200).output


class Started(Exception):
    pass


@contextlib.contextmanager
def stopping_at_first_step():
    """Stops once the first program is compiled and has its state."""
    with mock.patch.object(TwoPhaseRun, "__init__", side_effect=Started), pytest.raises(Started):
        yield


def start(name, folder):
    trainer = lazy_trainer(name, folder)
    with stopping_at_first_step():
        trainer.train()
    return trainer


def start_within_bounds(folder):
    """The emulator's memory is the host's, so the process's peak bounds that of the two together."""
    ctypes.CDLL("libc.so.6").mallopt(
        M_MMAP_THRESHOLD, 1 << 17
    )  # or the device's freed blocks would stay resident
    with mocked_hub():
        start("grpo", folder / "small")  # so that imports and caches do not count
        on_host = settled()
        on_device = torch.cuda.memory_allocated()
        Path("/proc/self/clear_refs").write_text("5")
        torch.cuda.reset_peak_memory_stats()
        trainer = start("grpo", folder / "large")
    peaks = resident("VmHWM") - on_host, torch.cuda.max_memory_allocated() - on_device
    models = trainer.model, trainer.ref_model, trainer.reward_funcs[1]
    parameters = [parameter for model in models for parameter in model.parameters()]
    sizes = [parameter.numel() * parameter.element_size() for parameter in parameters]
    shards = sum(parameter.to_local().nbytes for parameter in parameters)
    print(f"peaks {peaks}, shards {shards}, largest {max(sizes)}")
    assert shards == sum(sizes) // 2 > 10 * max(sizes)
    assert all(shards <= peak <= shards + 2 * max(sizes) for peak in peaks)


@pytest.mark.slow
@pytest.mark.emulated_gpu
def test_a_rank_holds_its_shards_and_two_tensors_of_the_model_the_reference_and_the_reward_model(
    tmp_path,
):
    sizes = dict(hidden_size=1024, intermediate_size=4096, vocab_size=8192)
    saved_model(tmp_path / "small/model", num_hidden_layers=4)
    saved_model(tmp_path / "large/model", num_hidden_layers=4, **sizes)
    print(on_processes(start_within_bounds, tmp_path, timeout=1200).output)


def test_the_first_program_takes_over_the_shards_one_at_a_time():
    layers = [torch.nn.Linear(256, 256, bias=False) for _ in range(16)]
    model = shardir.distribute(torch.nn.Sequential(*layers), Mesh(dp=2), zero=3)
    batch = torch.ones(2, 256, device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with stopping_at_first_step():
        model(batch)
    assert torch.cuda.max_memory_allocated() - before <= 2 * 256 * 256 * 4


EXAMPLE = ROOT / "examples/trl_sft.py"


def run_example(folder):
    """In fp32, so that the losses can be compared closely.

    Only the first gradient is compared. Adam's first update magnifies rounding: two stock runs that split the batch
    differently are 0.15% apart in the second gradient's norm.
    """
    arguments = [
        "--steps",
        "2",
        "--text",
        str(folder / "text"),
        "--out",
        str(folder / "adapter"),
        "--fp32",
    ]
    with mock.patch.object(sys, "argv", [str(EXAMPLE), *arguments]), mocked_hub() as launches:
        history = runpy.run_path(str(EXAMPLE), run_name="__main__")["trainer"].state.log_history
    return [history[0]["grad_norm"], *(log["loss"] for log in history if "loss" in log)], launches


def match_example(folder, expected):
    assert_close(run_example(folder)[0], expected)


def with_global_batch(trainer, mesh, **_):
    trainer.args.per_device_train_batch_size = trainer._train_batch_size = 2 * mesh.size


@pytest.mark.slow
@pytest.mark.emulated_gpu
def test_the_example_has_the_stock_trainers_losses(tmp_path):
    (tmp_path / "text").write_text(
        "".join(f"Line {'number ' * (n % 3)}{n} is short.\n" for n in range(8))
    )
    with (
        on_one_gpu(),
        mock.patch.multiple(
            shardir, lazy_init=contextlib.nullcontext, distribute_trainer=with_global_batch
        ),
    ):
        expected, launches = run_example(tmp_path)
    assert launches and len(expected) == 3
    output = on_processes(match_example, tmp_path, expected, timeout=1800).output
    assert not re.search("op by op|simulating", output)
