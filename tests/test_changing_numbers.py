"""Numbers that change from step to step become inputs of one program."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from shardir import Mesh
from shardir.session.traces.source import SourceModel
from tests.loops import Net, batch, compare
from tests.models import Words, words
from tests.test_dynamic_shapes import remarks

WEIGHT = 1.0


def run_with(loss, change, steps=5, **options):
    """`change(model, turn)` comes before each step."""

    def loop(run):
        change(run.model, 0)
        run.start(loss=loss)
        for turn in range(steps):
            change(run.model, turn)
            run.train()

    return compare(loop, mesh=options.pop("mesh", Mesh(dp=2)), **options).step


def anneal(model, turn):
    model.temperature = 2.0 * 0.99**turn


def test_200_temperatures_cost_two_compiles_and_few_traces():
    with mock.patch.object(
        SourceModel, "trace", autospec=True, side_effect=SourceModel.trace
    ) as trace:
        assert run_with(None, anneal, steps=200, mesh=Mesh(dp=1)).compiles == 2
    assert trace.call_count <= 2 + math.log2(200)


def test_a_token_count_in_the_batch_while_the_length_changes():
    def make_batch(turn):
        batch = words(4, 4 + turn)
        return batch | {"num_items_in_batch": int((batch["labels"] != -100).sum()) + turn}

    def loss(model, batch):
        total = F.cross_entropy(model(batch["ids"]).mT, batch["labels"], reduction="sum")
        return total / batch["num_items_in_batch"]

    def loop(run):
        run.start(loss=loss, example=make_batch(0))
        run.train(5, make_batch)

    assert compare(loop, Words, Mesh(dp=2, pp=2), microbatches=2).step.compiles == 2


def test_a_closure_a_global_and_a_dict():
    settings = {"scale": 1}

    def change(_, turn):
        nonlocal alpha
        global WEIGHT
        alpha, WEIGHT, settings["scale"] = np.cos(turn / 7), 1.0 + turn, 1 + turn

    alpha = None
    step = run_with(
        lambda model, batch: (1 - alpha / 2) * model(*batch) * WEIGHT / settings["scale"], change
    )
    assert step.compiles == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda x, t: x * math.exp(-t) + math.cos(math.pi * t) * x.square(),
        lambda x, t: x.clamp(max=t / 4).masked_fill(x < -t / 4, t),
        lambda x, t: torch.add(x, x.sin(), alpha=t).lerp(x, t / 3),
        lambda x, t: x * torch.tensor(t) * torch.as_tensor([t, 1, 2.0]),
        lambda x, t: x * (t if isinstance(t, float) else 0.0),
        lambda x, t: F.dropout(x, t / 5) * x.new_empty(len(x), 1).bernoulli_(t / 3),
        lambda x, t: (x > 0).long() * t + x,
    ],
    ids=["math", "scalar arguments", "alpha", "tensor", "isinstance", "dropout", "promotion"],
)
def test_what_can_be_done_with_a_number(use, caplog):
    def loss(model, batch):
        return F.cross_entropy(use(model.down(model.up(batch[0])), model.temperature), batch[1])

    assert run_with(loss, anneal, steps=4).compiles == 2
    assert not remarks(caplog)


def test_a_branch_on_a_number_stays_guarded():
    def change(model, turn):
        model.temperature = [2.0, 1.5, 0.5, 1.25, 0.25, 1.0, 3.0][turn]

    step = run_with(
        lambda model, batch: model(*batch) * (2 if model.temperature > 1 else 3), change, steps=7
    )
    assert step.compiles == 3


def test_a_number_that_must_be_plain_compiles_for_each_value_with_one_remark(caplog):
    assert (
        run_with(
            lambda model, batch: model(*batch) * float(model.temperature), anneal, steps=4
        ).compiles
        == 4
    )
    (remark,) = remarks(caplog)
    assert "model.temperature" in remark and "test_changing_numbers.py" in remark


class WarmUp(Net):
    calls = 0

    def forward(self, x, y):
        self.calls += 1
        return super().forward(x, y) * min(self.calls / 6, 1.0)


def test_a_forward_pass_that_counts_its_calls_needs_no_trace_at_each_step(caplog):
    def loop(run):
        run.model.calls = 0
        run.start()
        run.train(12)
        run.see(run.model.calls)
        assert type(run.model.calls) is int

    assert compare(loop, WarmUp, Mesh(dp=2)).step.compiles == 3
    assert "keeps changing" not in caplog.text


def test_a_number_among_the_metrics_and_one_that_is_no_longer_finite():
    def loop(run):
        run.start(
            loss=lambda model, batch: (
                (model(*batch), {"t": model.temperature}) if run.mesh else model(*batch)
            )
        )
        for run.model.temperature in (2.0, 1.0, 3.0, math.inf, 4.0):
            run.train(1, batch)
            run.see(run.step.metrics["t"] if run.mesh else run.model.temperature)

    assert compare(loop, mesh=Mesh(dp=2)).step.compiles == 3
