"""Gradient accumulation and recomputation, beside eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardir
from shardir import Mesh, ShardirError
from shardir.dialects.module import functions_of, return_of
from tests.frontend.models import Probe, batch
from tests.parity import adamw, assert_close, assert_parity, parallel_step, seeded


class Classifier(nn.Module):
    def __init__(self, middle=nn.Tanh, loss=functional.cross_entropy):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(8, 16), middle(), nn.Linear(16, 8)) for _ in range(2))
        )
        self.loss = loss

    def forward(self, x, labels):
        return self.loss(self.blocks(x), labels)


def examples(rows=6):
    """The first half of the labels is ignored, so some microbatches count for nothing."""

    def make():
        labels = torch.randint(8, (rows,))
        labels[: rows // 2] = -100
        return torch.randn(rows, 8), labels

    return make


def names_in(step, function):
    return [op.name for op in functions_of(step.program.module)[function].body.block.ops]


@pytest.mark.parametrize(
    ("rows", "dp", "count"), [(6, 1, 2), (5, 1, 4), (7, 2, 3), (7, 3, 3), (3, 4, 2), (1, 2, 8)]
)
def test_any_count_and_batch_size(rows, dp, count):
    assert_parity(Classifier, examples(rows), Mesh(dp=dp), microbatches=count, clip_grad_norm=0.1)


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_gradients_are_reduced_once_or_scattered_each_time(zero):
    step = assert_parity(
        Classifier, examples(8), Mesh(dp=2), optimizer=adamw, microbatches=2, zero=zero
    )
    inside = names_in(step, "stage0.backward")
    assert "dist.all_reduce" not in inside
    assert ("dist.reduce_scatter" in inside, "dist.all_gather" in inside) == (zero >= 2, zero == 3)


LOSSES = {
    "centred targets": lambda y, labels: (
        (y[:, 0] - (labels - labels.float().mean())).square().mean()
    ),
    "sorted targets": lambda y, labels: (y[:, 0] * labels.sort().values).mean() / 100,
    "position in the batch": lambda y, labels: (y[:, 0] * torch.arange(len(y))).mean(),
    "class weights": lambda y, labels: functional.cross_entropy(
        y, labels, weight=torch.arange(1.0, 9.0)
    ),
    "a term of the inputs alone": lambda y, labels: y.square().mean() + labels.float().mean(),
    "time first": lambda y, labels: (y.t().reshape(-1).tanh().view(8, -1) * labels).mean() / 100,
}


@pytest.mark.parametrize("name", LOSSES)
def test_what_depends_on_the_inputs_alone_is_exact(name):
    assert_parity(
        lambda: Classifier(loss=LOSSES[name]), examples(7), Mesh(dp=2), steps=2, microbatches=2
    )


@pytest.mark.parametrize(
    "pool",
    [
        lambda y: y[torch.arange(len(y)), y[..., 0].argmax(1)],
        lambda y: y[torch.arange(len(y))[:, None], y[..., 0].topk(2).indices - 6],
        lambda y: y[torch.arange(len(y)), torch.tensor([-1])],
        lambda y: functional.adaptive_avg_pool1d(y.transpose(1, 2), 1),
    ],
)
def test_pooling_within_each_example_keeps_the_batch_split(pool):
    assert_parity(lambda: Probe(lambda _, y: pool(y)), batch, Mesh(dp=2), microbatches=2)


def test_a_penalty_on_the_weights_counts_once():
    def loss(model, batch):
        return model(*batch) + sum(parameter.square().sum() for parameter in model.parameters())

    assert_parity(Classifier, examples(), Mesh(dp=2, pp=2), microbatches=3, loss=loss)


@pytest.mark.parametrize(
    "loss",
    [lambda y, _: (y @ y.T).logsumexp(1).mean(), lambda y, _: y.square().mean().sqrt()],
    ids=["pairs", "root"],
)
def test_a_loss_that_does_not_add_up_over_microbatches_is_exact(loss):
    assert_parity(lambda: Classifier(loss=loss), examples(), Mesh(dp=1), microbatches=2)


def test_accumulation_that_would_change_the_answer_is_refused():
    with pytest.raises(ShardirError, match=r"reduces over the batch.*'blocks\.0\.1'"):
        parallel_step(
            lambda: Classifier(lambda: nn.BatchNorm1d(16)), examples(), Mesh(dp=1), microbatches=2
        )


def test_outputs_are_joined_in_order():
    def make_model():
        return Classifier(
            loss=lambda y, _: (y, y.t().reshape(-1), y.amax(0), y.square().mean().sqrt())
        )

    batch = examples(7)()
    step = shardir.parallelize(seeded(make_model), batch, Mesh(dp=2, pp=2), microbatches=3)
    assert_close(step(batch), seeded(make_model)(*batch))


def with_dropout():
    return Classifier(lambda: nn.Dropout(0.5))


def test_exact_masks_survive_microbatches_stages_and_recomputation():
    assert_parity(
        with_dropout,
        examples(),
        Mesh(dp=2, pp=2),
        microbatches=2,
        rng="exact",
        recompute=["blocks.*"],
    )


def test_microbatches_and_stages_draw_different_masks():
    def make_model():
        return nn.Sequential(
            nn.Linear(1, 1), nn.Dropout(0.5), nn.Linear(1, 1, bias=False), nn.Dropout(0.5)
        )

    batch = torch.ones(2, 4096, 1)
    kept = (
        shardir.parallelize(make_model(), batch, Mesh(pp=2), microbatches=2, stages=["2"])(batch)
        != 0
    )
    assert not torch.equal(kept[0], kept[1])
    assert abs(kept.float().mean() - 0.25) < 0.03


def test_recomputation_keeps_less_and_repeats_the_masks():
    plain, repeated = (
        parallel_step(with_dropout, examples(), Mesh(dp=2), microbatches=2, recompute=globs)
        for globs in (None, ["blocks.*"])
    )
    for turn in range(2):
        assert_close(
            repeated(seeded(examples(), turn)), plain(seeded(examples(), turn)), rtol=0, atol=0
        )
    assert_close(repeated.full_state_dict(), plain.full_state_dict(), rtol=0, atol=0)
    assert "aten.bernoulli" in names_in(repeated, "stage0.backward")
    kept = [
        len(return_of(functions_of(s.program.module)["stage0.forward"]).operands)
        for s in (repeated, plain)
    ]
    assert kept[0] <= kept[1] - 4


def test_a_recompute_glob_must_match():
    with pytest.raises(ShardirError, match=r"'block\.\*' matches no module"):
        parallel_step(Classifier, examples(), Mesh(dp=2), recompute=["block.*"])
