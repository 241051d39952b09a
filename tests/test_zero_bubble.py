"""Weight gradients that run apart, and schedules that are written out. On real processes, it is each rank's script."""

import sys

import pytest
import torch
from torch import nn

from shardir import Mesh, ShardirError
from shardir.dialects.module import functions_of
from shardir.passes.cost import estimate
from tests import zoo
from tests.launcher import script_on_processes
from tests.parity import adamw, assert_close, assert_parity, parallel_step, seeded
from tests.test_pipelines import Chain, PositionedLlama, compiled, rows, tokens

ZERO_BUBBLE = dict(schedule="zero-bubble", optimizer=adamw, steps=2)
WRITTEN = """
    0F0 0F1 0F2 0B0 0B1 0B2
    1F0 1B0 1F1 1B1 1F2 1B2 1W2 1W0 1W1
"""


class Stack(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(3, 3) for _ in range(4)))

    def forward(self, x):
        return super().forward(x).square().mean()


def names_in(step, function):
    return [op.name for op in functions_of(step.program.module)[function].body.block.ops]


def test_only_the_products_for_weights_are_put_off():
    step = assert_parity(
        lambda: PositionedLlama(2, False), tokens, Mesh(pp=2), microbatches=4, **ZERO_BUBBLE
    )
    first, later = names_in(step, "stage1.backward"), names_in(step, "stage1.weights")
    assert first.count("aten.mm") == later.count("aten.mm") > 0
    assert set(later) <= {"aten.mm", "aten.view", "aten.permute", "func.return"}


def test_the_report_tells_the_three_phases_apart():
    # Five rows make unequal microbatches, so each phase has several local functions.
    step = parallel_step(
        Stack, lambda: torch.randn(5, 3), Mesh(pp=2), microbatches=2, schedule="zero-bubble"
    )
    report = step.report()
    lane = report.splitlines()[-1]
    assert [lane.count(letter) for letter in "FBW"] == [2, 2, 2]
    assert "</i>weights</span>" in report.html()


def test_a_llama_with_all_the_other_options():
    options = dict(
        plan="megatron",
        sequence_parallel=True,
        zero=3,
        recompute=["*.layers.*"],
        clip_grad_norm=0.5,
    )
    mesh = Mesh(dp=2, pp=2, tp=2)
    step = assert_parity(
        lambda: PositionedLlama(2, True), tokens, mesh, microbatches=2, **options, **ZERO_BUBBLE
    )
    assert "dist.reduce_scatter" in names_in(step, "stage1.weights")


@pytest.mark.parametrize("mesh", [Mesh(pp=4), Mesh(pp=2), Mesh(dp=2)])
def test_shared_and_skipping_values(mesh):
    stages = ["blocks.1", "blocks.2", "blocks.3"] if mesh.has("pp") else None
    assert_parity(Chain, rows(7), mesh, stages=stages, microbatches=5, **ZERO_BUBBLE)


def test_a_convolution_gives_its_two_gradients_apart():
    def make_model():
        return nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3, groups=2))

    options = dict(stages=["2"], microbatches=2, loss=lambda model, x: model(x).square().mean())
    step = assert_parity(
        make_model, lambda: torch.randn(4, 2, 7, 7), Mesh(pp=2), **options, **ZERO_BUBBLE
    )
    assert all(
        "aten.convolution_backward" in names_in(step, f"stage1.{phase}")
        for phase in ("backward", "weights")
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_zoo(name):
    try:
        assert_parity(
            *zoo.ZOO[name], Mesh(pp=2), steps=2, microbatches=2, rng="exact", schedule="zero-bubble"
        )
    except ShardirError as error:
        assert "microbatches would change the answer" in str(error)


@pytest.mark.slow
def test_inductor():
    assert_parity(Chain, rows(), Mesh(pp=2), microbatches=3, backend="inductor", **ZERO_BUBBLE)


def test_a_written_schedule_also_serves_a_short_batch_and_evaluation():
    step = assert_parity(Chain, rows(), Mesh(pp=2), microbatches=3, schedule=WRITTEN)
    assert "1W2 1W0 1W1" in str(step.program).replace(" 0B2", "")
    model, batch = Chain(), rows(2)()
    model.load_state_dict(step.full_state_dict())
    assert_close(step.evaluate(batch), model(*batch).detach())
    assert_close(step(batch), model(*batch).detach())


def test_a_written_schedule_says_how_many_stages_there_are():
    schedule = "0F0 0F1 2F0 2F1 2B0 2B1 0B0 0B1  1F0 1F1 3F0 3B0 3F1 3B1 1B0 3W0 1B1 3W1"
    step = assert_parity(
        Stack, lambda: torch.randn(4, 3), Mesh(pp=2), microbatches=2, schedule=schedule
    )
    assert "stage3.weights" in functions_of(step.program.module)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (("0F1 0F2 0B0", "0B0 0B1 0F1 0F2"), {}, "must have 0B1 once, but has it 2 times"),
        (("1W0", ""), {}, "must have 1W0 once, but has it 0 times"),
        (
            ("0F2 0B0 0B1 0B2", "0B0 0B1 0B2 0F2"),
            {},
            "would deadlock: 0B2 waits for 1B2, while 1F2 waits for 0F2",
        ),
        (("1B2 1W2", "1W2 1B2"), {}, "1W2 waits for 1B2"),
        (("1W1", "1W1 2F0"), dict(stages=["blocks.2"]), "has 2F0, but the last stage is 1"),
        (("1W1", "1X1"), {}, "a call in schedule must be .* not '1X1'"),
        (("", ""), dict(microbatches=None), "is for microbatches=3, not 1"),
        ((WRITTEN, "zero_bubble"), {}, "did you mean 'zero-bubble'"),
    ],
)
def test_a_bad_schedule_is_refused(change, options, message):
    with pytest.raises(ShardirError, match=message):
        compiled(
            Chain,
            rows(),
            Mesh(pp=2),
            **{"schedule": WRITTEN.replace(*change), "microbatches": 3} | options,
        )


def test_the_predicted_time_falls():
    def cost(schedule):
        def make_model():
            return nn.Sequential(
                *(nn.Linear(4096, 4096, bias=False, device="meta") for _ in range(8))
            )

        options = dict(microbatches=4, schedule=schedule, loss=lambda model, x: model(x).sum())
        return estimate(
            compiled(make_model, lambda: torch.empty(1 << 15, 4096), Mesh(pp=2), **options).module
        )

    assert cost("zero-bubble").seconds < 0.92 * cost("1f1b").seconds


def test_real_processes(tmp_path):
    assert script_on_processes("tests.test_zero_bubble", 2, tmp_path).count("rank is done") == 2


if __name__ == "__main__":
    trained = assert_parity(Chain, rows(), Mesh(pp=2), microbatches=3, **ZERO_BUBBLE)
    trained.save(sys.argv[1])
    resumed = parallel_step(Chain, rows(), Mesh(pp=2), adamw, microbatches=3, schedule=WRITTEN)
    resumed.load(sys.argv[1])
    for turn in range(2):
        assert_close(resumed(seeded(rows(), turn)), trained(seeded(rows(), turn)))
    print("rank is done", flush=True)
