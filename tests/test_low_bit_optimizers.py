"""The low-bit optimizers of bitsandbytes and torchao. Equal gradients give equal bits."""

import math
from importlib import import_module

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from shardir.backend.collectives.shards import cut
from shardir.comm.world import crews
from shardir.dialects.dist.dims import Factor
from shardir.dialects.dist.layout import Layout
from shardir.eager.optimizers.blocks import without_cut_blocks
from tests.launcher import on_processes
from tests.parity import assert_close, seeded
from tests.quantized import low_bit_optimizer, plain

OPTIMIZERS = [
    *("AdamW8bit", "PagedAdamW8bit", "Lion8bit", "AdEMAMix8bit", "AdamW32bit", "LAMB"),
    *("torchao AdamW8bit", "torchao AdamW4bit", "torchao AdamWFp8"),
]
SPLITS = {
    "zero1": (Mesh(dp=2), dict(zero=1)),
    "zero3": (Mesh(dp=3), dict(zero=3)),
    "tp": (Mesh(dp=2, tp=2), dict(zero=2, plan={"wide": "[_, tp]", "narrow": "[_, tp]"})),
}
SHAPES = {"wide": (8, 1024), "narrow": (512, 24), "odd": (67, 65), "small": (5,)}
"""A split of the columns keeps the first one's blocks, and cuts the second's."""


class Weights(nn.Module):
    """The gradients are sums of small integers, and so are the same in any order."""

    def __init__(self):
        super().__init__()
        for name, shape in SHAPES.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape)))

    def forward(self, **batch):
        return sum((getattr(self, name) * rows).sum() for name, rows in batch.items())


def integers():
    return {
        name: (torch.randn(4, *shape) * torch.rand(shape) * 50).round()
        for name, shape in SHAPES.items()
    }


def train(model, optimizer, turns, device="cpu"):
    for turn in turns:
        optimizer.zero_grad()
        batch = {name: rows.to(device) for name, rows in seeded(integers, turn).items()}
        model(**batch).backward()
        optimizer.step()


def state_of(optimizer):
    return {
        f"{index}.{key}": value
        for index, slots in enumerate(optimizer.state.values())
        for key, value in slots.items()
        if torch.is_tensor(value)
    }


def assert_same(ours, theirs):
    assert_close(plain(ours[0].state_dict()), plain(theirs[0].state_dict()), rtol=1e-6, atol=1e-7)
    assert_close(plain(state_of(ours[1])), plain(state_of(theirs[1])), rtol=1e-6, atol=0)


def started(name, mesh=None, device="cpu", **options):
    model = seeded(Weights)
    model = shardir.distribute(model, mesh, device=device, **options) if mesh else model.to(device)
    return model, low_bit_optimizer(name, model)


def check(name, split, folder, device="cpu"):
    ours, theirs = started(name, split[0], device, **split[1]), started(name, device=device)
    with torch.compiler.set_stance("force_eager"):
        for each in (ours, theirs):
            train(*each, range(2), device)
        assert_same(ours, theirs)
        shardir.save(folder, *ours)
        resumed = started(name, Mesh(tp=2), device, plan={"narrow": "[tp, _]"})
        shardir.load(folder, *resumed)
        for each in (resumed, theirs):
            train(*each, range(2, 4), device)
    assert_same(resumed, theirs)
    return ours


@pytest.mark.sampled(count=3, keep=["AdamW8bit-tp", "torchao AdamW4bit-zero3"])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_sharded_state_gives_the_one_device_result_and_resumes(name, split, tmp_path):
    model, optimizer = check(name, SPLITS[split], tmp_path)
    if name == "LAMB":  # whose kernel takes the norm of the whole update
        return
    for parameter in (model.wide, model.narrow):
        slots = optimizer.state[parameter]
        moment = slots.get("state1", slots.get("exp_avg"))
        parts = [moment.codes, moment.scale] if hasattr(moment, "codes") else [moment]
        for part in (*parts, *([slots["absmax1"]] if "absmax1" in slots else [])):
            assert part.to_local().numel() <= 1.15 * part.numel() / SPLITS[split][0].size


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW8bit", "torchao AdamW8bit"])
def test_a_step_of_parallelize(name):
    """torchao compiles its kernel here, as it does for users."""

    def make():
        return nn.ParameterDict({"wide": torch.randn(SHAPES["wide"])})

    def loss(model, batch):
        return (model["wide"] * batch["wide"]).sum()

    model, eager = seeded(make), seeded(make)
    optimizer = low_bit_optimizer(name, eager)
    options = dict(optimizer=low_bit_optimizer(name, model), loss=loss, zero=1)
    step = shardir.parallelize(model, integers(), Mesh(dp=2), **options)
    for turn in range(3):
        step(batch := seeded(integers, turn))
        optimizer.zero_grad()
        loss(eager, batch).backward()
        optimizer.step()
    assert_close(step.full_state_dict(), dict(eager.state_dict()), rtol=1e-6, atol=1e-6)


def test_one_optimizer_for_two_models_and_a_closure():
    def trained(mesh):
        models = nn.ModuleList(seeded(Weights, seed) for seed in range(2))
        for model in models if mesh else ():
            shardir.distribute(model, mesh, zero=1)
        optimizer = low_bit_optimizer("AdamW8bit", models)

        def closure():
            optimizer.zero_grad()
            sum(model(**seeded(integers)) for model in models).backward()

        closure()
        optimizer.step()
        optimizer.step(closure)
        return models, optimizer

    kernel = import_module("bitsandbytes").functional.optimizer_update_32bit
    assert_same(trained(Mesh(dp=2)), trained(None))
    assert import_module("bitsandbytes").functional.optimizer_update_32bit is kernel


def check_on_processes(folder):
    for name in ("AdamW8bit", "torchao AdamW4bit"):
        check(name, SPLITS["zero1"], folder / name)


@pytest.mark.slow
def test_on_two_processes(tmp_path):
    on_processes(check_on_processes, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW8bit", "torchao AdamW8bit"])
def test_on_a_worker(name, tmp_path):
    with shardir.start(2, automatic=False):
        crews[0].gather(lambda rank: rank and bool(torch.compiler.set_stance("force_eager")))
        check(name, SPLITS["zero1"], tmp_path)


def test_stochastic_rounding_is_refused():
    model = shardir.distribute(Weights(), Mesh(dp=2))
    optimizer = low_bit_optimizer("torchao AdamW8bit", model, bf16_stochastic_round=True)
    with pytest.raises(ShardirError, match="bf16_stochastic_round"):
        train(model, optimizer, [0])


@pytest.mark.parametrize("shape", [(6, 8), (12, 3), (5, 4), (3, 2, 4), (24,), (7, 3)])
def test_no_layout_for_an_update_cuts_a_block(shape):
    mesh = Mesh(a=2, b=3)
    whole = Layout.replicated(mesh, shape)
    blocks = torch.arange(math.prod(shape)).view(shape) // 4
    for dim in range(len(shape)):
        for axes in (mesh.axes, mesh.axes[:1], mesh.axes[1:]):
            layout = without_cut_blocks(whole.with_dim(dim, (Factor(shape[dim], axes),)), 4)
            assert layout.split_axes or math.prod(shape) % 4
            for rank in mesh.ranks if layout.split_axes else ():
                held = cut(blocks, layout, rank).reshape(-1, 4)
                assert (held == held[:, :1]).all()
