"""The random sets of `test_random_options.py`, with quantized weights, fp8 and low-bit optimizers.

`python -m tests.test_random_low_bit FOLDER FIRST STOP` runs a range of seeds, also under torchrun.
"""

import copy
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from tests import test_random_options as options
from tests.launcher import script_on_processes
from tests.parity import adamw, seeded, sgd
from tests.quantized import KINDS, in_fp8, low_bit_optimizer, quantized_linear
from tests.test_random_options import large_bytes_is_restored  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:every row will be computed")

FP8 = ("tensorwise", "rowwise")
LOW_BIT = ("AdamW8bit", "PagedAdEMAMix8bit", "torchao AdamW8bit", "torchao AdamW4bit")
ROUNDED = 0.02
"""A value that is rounded to 8 bits moves by a whole step if a sum before it has another order."""


class Wide(nn.Module):
    """Takes the place of the MLP. Few meshes split its 192 features between blocks of 64."""

    def __init__(self, weights):
        super().__init__()
        self.norm = nn.Linear(options.WIDTH, 32)
        linear = partial(quantized_linear, weights) if weights in KINDS else nn.Linear
        self.up = linear(32, 192, bias=True)
        self.down = linear(192, 32, bias=False)
        self.out = nn.Linear(32, options.WIDTH)
        if weights in FP8:
            in_fp8(self, weights, ("up", "down"))

    def forward(self, x):
        return x + self.out(self.down(self.up(self.norm(x)).tanh()))


def model_of(drawn, tiny=options.model_of):
    model = tiny(drawn)
    model.blocks[1] = Wide(drawn.weights)
    return model


TRAINING = options.TRAINING | {
    "frozen": [(), ("embed",), ("embed", "blocks.0")],
    "experts": [0],
    "more": ["", "", "mmmmmm"],
    "precision": [None],
    "autocast": [False],
    "optimizer": [sgd, adamw, *(partial(low_bit_optimizer, name) for name in LOW_BIT)],
    "weights": [None, *KINDS[:-1], *FP8],  # torchao cannot copy so small a weight in NF4
}


def microbatches(drawn):
    """A scale for the whole tensor, and a column of outliers, depend on all the batch's rows."""
    needs_all_rows = drawn.weights in ("tensorwise", "int8")
    return [None] if needs_all_rows else options.PLACEMENT["microbatches"](drawn)


PLACEMENT = options.PLACEMENT | {"microbatches": microbatches}


class Reference(options.Reference):
    def __init__(self, drawn):
        super().__init__(drawn)
        for layer in self.masters.modules():
            if hasattr(layer, "drop"):
                layer.drop = options.DropoutOnCpu(layer.drop.p)
            if hasattr(getattr(layer, "weight", None), "SCB"):  # which `Module.to` leaves behind
                layer.weight = layer.weight.to(drawn.device)
        self.start = {
            name: copy.deepcopy(parameter.detach())
            for name, parameter in self.masters.named_parameters()
            if parameter.requires_grad
        }
        if drawn.optimizer not in (sgd, adamw) or drawn.weights in (*FP8, "int8"):
            self.rtol = ROUNDED

    def model(self):
        return self.masters.train()

    def train(self, batch):
        model = self.model()
        model.zero_grad()
        loss = model(**options.moved(batch, model.gain.device))
        loss.backward()
        norm = self.clip and nn.utils.clip_grad_norm_(model.parameters(), self.clip)
        self.optimizer.step()
        return loss.detach(), norm

    def assert_same_weights(self, step):
        weights = step.full_state_dict()
        assert weights.keys() == self.masters.state_dict().keys()
        for name, start in self.start.items():
            wanted = self.masters.get_parameter(name).detach()
            rounding = torch.finfo(torch.float32).eps * start.norm()
            error = (weights[name].to(start.device) - wanted).norm()
            assert error <= 2 * self.rtol * (wanted - start).norm() + 2 * rounding, name


def step_of(drawn):
    with mock.patch.object(options, "NOT_KEYWORDS", (*options.NOT_KEYWORDS, "weights")):
        step = options.step_of(drawn)
    if drawn.own_loop:
        step.full_state_dict = step.session.whole_weights
    return step


@mock.patch.object(options, "model_of", model_of)
def run(seed, folder, real=False):
    training = options.draw(seed, TRAINING, real=real, pairs=real, slow=False)
    first, second = (options.draw(f"{seed} {turn}", PLACEMENT, **vars(training)) for turn in (0, 1))
    print(f"seed {seed}:\n  first {vars(first)}\n  then {vars(second)}", flush=True)
    with torch.compiler.set_stance("force_eager"):  # torchao would compile for every shape
        reference, step = Reference(training), step_of(first)
        rows, length = first.shape
        options.train(step, first, reference, first.shape, 0)
        options.train(step, first, reference, (rows + 1, length + 1), 1)
        options.train(step, first, reference, (rows + 2, length + 3), 4)
        options.evaluate(step, reference, second.shape)
        step.save(folder, background=first.background).result()
        resumed = seeded(partial(step_of, second))
        resumed.load(folder)
        for turn in (2, 3):
            options.train(resumed, second, reference, second.shape, turn)
    for drawn, its_step in ((first, step), (second, resumed)):
        if drawn.zero == 3 and (drawn.zero_group or 2) > 1 and drawn.mesh.size_of("dp") > 1:
            assert_split(its_step, drawn)


def assert_split(step, drawn):
    whole = model_of(drawn).blocks[1].down.weight
    words = 32 * 192 // 2 if drawn.weights in ("nf4", "nested") else whole.numel()
    ranks = [int(os.environ["RANK"])] if drawn.real else range(drawn.mesh.size)
    shards = (step.local_state(rank).get("blocks.1.down.weight") for rank in ranks)
    assert all(shard is None or shard.numel() <= words // 2 for shard in shards)


@pytest.mark.any_device
@pytest.mark.sampled(count=1)
@pytest.mark.parametrize("seed", range(100))
def test_sets(seed, tmp_path):
    run(seed, tmp_path)


@pytest.mark.slow
@pytest.mark.any_device
def test_sets_on_two_processes(tmp_path):
    output = script_on_processes("tests.test_random_low_bit", 2, tmp_path, 1000, 1012, timeout=900)
    assert output.count("the set passed") == 2 * 12


if __name__ == "__main__":
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        run(seed, Path(sys.argv[1]) / str(seed), real="RANK" in os.environ)
        print("the set passed", flush=True)
