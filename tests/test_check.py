"""`shardir.check` passes what is right, and points at what is not."""

import copy
import inspect
import os

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from tests.models import Words, words
from tests.parity import assert_close, seeded, sgd


@shardir.sharding_rule("ij->ij")  # wrong, since each row depends on all the others
@torch.library.custom_op("check_test::centered", mutates_args=())
def centered(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(0)


centered.register_fake(torch.empty_like)
centered.register_autograd(lambda _, grad: centered(grad))


class Centering(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).tanh()
        return centered(hidden).square().mean()


class Drifting(nn.Linear):
    """Reads its scale from a file, which neither a trace nor a guard can see."""

    scales = None

    def forward(self, x):
        hidden = super().forward(x)
        hidden = hidden * os.read(Drifting.scales, 1)[0]
        return hidden.square().mean()


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_check.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


@pytest.mark.parametrize(
    "options", [{"zero": 3, "clip_grad_norm": 1.0, "precision": "bf16"}, {"microbatches": 2}]
)
def test_a_right_plan_passes_and_nothing_changes(options):
    model, batch = Words(dropout=0.2), words()
    optimizer, before, seed = (
        torch.optim.AdamW(model.parameters()),
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
    )
    assert (
        shardir.check(
            model, batch, Mesh(dp=2, tp=2), optimizer=optimizer, plan="megatron", **options
        ).values
        > 20
    )
    assert_close((model.state_dict(), torch.get_rng_state()), (before, seed), rtol=0, atol=0)
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_a_lazy_model_with_no_optimizer():
    with shardir.lazy_init():
        model = Words()
    assert "match eager" in str(shardir.check(model, words()["ids"], Mesh(tp=3), plan="megatron"))


def test_a_wrong_rule_is_found_at_its_line():
    model = Centering(3, 3)
    with pytest.raises(
        ShardirError, match=r"centered.*forward phase, run as \[dp, _\] -> \[dp, _\]"
    ) as error:
        shardir.check(model, torch.randn(4, 3), Mesh(dp=2), optimizer=sgd(model))
    assert error.value.where == line_of(Centering.forward, "centered")


def test_python_that_tracing_freezes_is_found_at_its_line(tmp_path):
    (tmp_path / "scales").write_bytes(bytes(range(2, 100)))
    with (tmp_path / "scales").open("rb") as scales:
        model, Drifting.scales = Drifting(3, 3), scales.fileno()
        with pytest.raises(ShardirError, match="differs on one device too") as error:
            shardir.check(model, torch.randn(4, 3), Mesh(dp=2), optimizer=sgd(model))
    assert error.value.where == line_of(Drifting.forward, "os.read(")


class Amplifying(nn.Module):
    """Its rows nearly cancel, so its loss is mostly the rounding of their sum, which depends on the order."""

    def __init__(self, fault=False):
        super().__init__()
        self.weight, self.fault = nn.Parameter(torch.ones(64)), fault

    def forward(self, x):
        hidden = x * self.weight
        return (centered(hidden).square() * 1e-9 if self.fault else hidden).sum(0).square().mean()


def cancelling():
    rows = torch.randn(6, 64) * 1e4
    return rows - rows.mean(0) + 1e-2


def test_rounding_that_the_model_amplifies_is_no_alarm():
    model = Amplifying()
    assert "in fp64" in str(
        shardir.check(model, seeded(cancelling), Mesh(dp=2), optimizer=sgd(model))
    )


def test_a_fault_in_such_a_model_is_still_found():
    model = Amplifying(fault=True)
    with pytest.raises(ShardirError, match="centered"):
        shardir.check(model, seeded(cancelling), Mesh(dp=2), optimizer=sgd(model))


@shardir.sharding_rule("ij->ij")
@torch.library.custom_op("check_test::lossy", mutates_args=())
def lossy(x: torch.Tensor) -> torch.Tensor:
    """The identity, but for a shard it cancels most of fp32's digits."""
    return x.clone() if len(x) == 4 else x + 1e6 - 1e6


lossy.register_fake(torch.empty_like)


def test_a_fault_that_shows_only_in_fp32_is_still_found():
    with pytest.raises(ShardirError, match="lossy"):
        shardir.check(
            nn.Linear(3, 3), torch.randn(4, 3), Mesh(dp=2), loss=lambda model, x: lossy(model(x))
        )


@pytest.mark.slow
def test_a_fresh_mobilenet_is_no_alarm():
    import transformers as hf

    model = seeded(
        lambda: hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(depth_multiplier=0.25))
    )
    batch = {"pixel_values": torch.randn(3, 3, 32, 32), "labels": torch.randint(2, (3,))}
    assert shardir.check(model, batch, Mesh(dp=2, tp=2), optimizer=sgd(model)).needed_fp64
