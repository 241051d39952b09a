"""Losses that need the whole batch, under microbatches and stages."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import shardir
from shardir import Mesh
from shardir.passes.cost import estimate
from tests.parity import adamw, assert_parity, parallel_step
from tests.zoo import ZOO

ROWS, WIDTH = 12, 8


class Towers(nn.Module):
    """CLIP's shape: two encoders, and a learned temperature."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(WIDTH, 16), nn.GELU(), nn.Dropout(dropout), nn.Linear(16, WIDTH)
            )
            for _ in range(2)
        )
        self.log_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, left, right):
        return normalize(self.towers[0](left)), normalize(self.towers[1](right))


def pairs(rows=ROWS):
    return torch.randn(rows, WIDTH), torch.randn(rows, WIDTH)


def contrastive(model, batch):
    left, right = model(*batch)
    logits, own = left @ right.T * model.log_scale.exp(), torch.arange(len(left))
    return (cross_entropy(logits, own) + cross_entropy(logits.T, own)) / 2


def decorrelating(model, batch):
    """Barlow Twins: statistics of the batch, and then a sum over it that is squared."""
    left, right = ((z - z.mean(0)) / z.std(0) for z in model(*batch))
    return (left.T @ right / len(left) - torch.eye(WIDTH)).square().sum() / 50


def root_mean_square(model, batch):
    left, right = model(*batch)
    return (left - right).square().mean().sqrt()


def hardest(model, batch):
    left, right = model(*batch)
    return (left - right).square().sum(1).topk(3).values.mean()


SETTINGS = {
    "uneven": ({"dp": 1}, {"microbatches": 5}),
    "zero": ({"dp": 2}, {"microbatches": 2, "zero": 3, "clip_grad_norm": 0.1, "optimizer": adamw}),
    "stages": (
        {"dp": 2, "pp": 2},
        {"microbatches": 3, "stages": ["towers.1"], "recompute": ["towers.*"]},
    ),
    "zero-bubble": (
        {"pp": 2, "tp": 2},
        {"microbatches": 4, "schedule": "zero-bubble", "plan": "megatron"},
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("loss", [contrastive, decorrelating, root_mean_square, hardest])
def test_a_loss_of_the_whole_batch_is_exact(loss, setting):
    sizes, options = SETTINGS[setting]
    step = assert_parity(Towers, pairs, Mesh(**sizes), steps=2, loss=loss, **options)
    assert "@first.stage0.forward" in str(step.program)


def test_exact_random_numbers_serve_both_passes():
    assert_parity(
        lambda: Towers(0.3), pairs, Mesh(dp=2), loss=contrastive, microbatches=3, rng="exact"
    )


def test_both_passes_drop_the_same_elements():
    """The gradient of |x|^2 / 2 is x, so a step changes the weights by what the first pass summed."""

    def make():
        model = nn.Sequential(nn.Linear(1, 64, bias=False), nn.Dropout(0.5))
        nn.init.ones_(model[0].weight)
        return model

    def loss(model, x):
        return model(x).sum(0).square().sum() / 2

    step = parallel_step(make, lambda: torch.ones(8, 1), Mesh(dp=2), loss=loss, microbatches=4)
    value = step(torch.ones(8, 1))
    gradient = (1 - step.full_state_dict()["0.weight"]) / 0.1
    torch.testing.assert_close(gradient.sum(), 2 * value)


@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("mixtral", {"ep": 2, "pp": 2}, {}),
        ("qwen3_moe", {"ep": 2}, {"zero": 2, "recompute": ["model.layers.*"]}),
    ],
)
def test_a_balancing_loss_is_exact(name, sizes, options):
    step = assert_parity(*ZOO[name], Mesh(**sizes), steps=2, microbatches=2, **options)
    first = [
        line
        for line in str(step.program).split("func.func")
        if line.startswith(" private @first.stage")
    ]
    assert first and not any("lm_head" in function for function in first)
    assert "First pass:" in str(step.report())


def test_the_first_pass_keeps_no_activations():
    def make():
        model = Towers()
        model.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 2048), nn.GELU(), nn.Linear(2048, 8)) for _ in "lr"
        )
        return model

    def activations(count):
        model = make()
        optimizer = torch.optim.SGD(model.parameters())
        program = shardir.export(
            model, pairs(64), Mesh(dp=1), optimizer=optimizer, loss=contrastive, microbatches=count
        )
        return estimate(shardir.PassManager("auto-parallel").run(program).module).memory[
            "activations"
        ]

    assert activations(8) < activations(1) / 4


def test_a_loss_that_adds_up_takes_no_first_pass():
    step = assert_parity(
        Towers, pairs, Mesh(dp=2), loss=lambda m, b: m(*b)[0].exp().mean(), microbatches=2
    )
    assert "first." not in str(step.program)


def test_batch_norm_is_refused():
    def make():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 1))

    with pytest.raises(
        shardir.ShardirError, match=r"microbatches would change the answer.*a pass of its own"
    ):
        parallel_step(
            make,
            lambda: pairs()[0],
            Mesh(dp=2),
            loss=lambda m, x: m(x).square().mean(),
            microbatches=2,
        )
