"""Ops along a split dim pass halos: they equal eager PyTorch, and gather nothing."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardir
from shardir import Mesh
from shardir.dialects.dist.symbols import symbols_of
from shardir.passes.cost import estimate
from shardir.passes.cost.heap import KINDS
from shardir.passes.verify_sharding import VerifySharding
from tests.parity import (
    Eager,
    assert_close,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)
from tests.placed import BY_HEIGHT, UNet, images
from tests.traffic import bytes_in, gathered_shapes, names_in


def some(rng, count, *choices):
    return [rng.choice(choices) for _ in range(count)]


def convolution(rng, count):
    kind = getattr(nn, f"Conv{count}d")
    mode = rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    geometry = [
        some(rng, count, *each) for each in [(1, 2, 3, 4), (1, 1, 2, 3), (0, 1, 2), (1, 1, 2)]
    ]
    return kind(2, 4, *geometry, rng.choice([1, 2]), rng.random() < 0.7, mode)


def transposed(rng, count):
    stride = some(rng, count, 1, 2, 3)
    extra = [rng.randrange(each) for each in stride]
    kernel, padding = some(rng, count, 1, 2, 3, 4), some(rng, count, 0, 1, 2)
    kind = getattr(nn, f"ConvTranspose{count}d")
    groups, bias, dilation = rng.choice([1, 2]), rng.random() < 0.7, some(rng, count, 1, 1, 2)
    return kind(2, 4, kernel, stride, padding, extra, groups, bias, dilation)


def pooling(rng, count):
    kernel = some(rng, count, 2, 3, 4)
    geometry = kernel, some(rng, count, 1, 2, 3), [rng.randint(0, each // 2) for each in kernel]
    ceil = rng.random() < 0.5
    if rng.random() < 0.5:
        return getattr(nn, f"AvgPool{count}d")(*geometry, ceil, rng.random() < 0.5)
    pool = getattr(nn, f"MaxPool{count}d")(*geometry, ceil_mode=ceil, return_indices=True)

    def with_positions(x):
        values, indices = pool(x)
        return values * (1 + indices.to(x.dtype).sin())

    return with_positions


def resampling(rng, count):
    modes = ["nearest", "nearest-exact", ["linear", "bilinear", "trilinear"][count - 1]]
    mode = rng.choice(modes + ["bicubic"] * (count == 2))
    return partial(F.interpolate, scale_factor=tuple(some(rng, count, 2, 3)), mode=mode)


def padding(rng, count):
    mode = rng.choice(["constant", "reflect", "replicate"])
    amounts = some(rng, 2 * count, *([-2, 0, 1, 3] if mode == "constant" else [0, 1, 3]))
    return partial(F.pad, pad=amounts, mode=mode, value=1.5 if mode == "constant" else None)


def shifting(rng, count):
    by = rng.randint(1, 3)

    def overwritten(x):
        y = x.clone()
        y[:, :, by:] = x[:, :, :-by] * 2
        return y

    return rng.choice(
        [
            lambda x: x.roll([by, -1][:count], [2, -1][:count]),
            lambda x: torch.cat([x[:, :, by:], x[:, :, :by]], 2),
            lambda x: x[:, :, by:] - x[:, :, :-by],
            lambda x: x.flip(2),
            lambda x: x[:, :, by - 1 :: by + 1],
            overwritten,
        ]
    )


def normalizing(rng, count):
    kinds = [getattr(nn, f"{name}Norm{count}d") for name in ("Batch", "Instance")]
    kind = rng.choice([*kinds, partial(nn.GroupNorm, 1), partial(nn.GroupNorm, 2)])
    return kind(2, affine=rng.random() < 0.7)


FAMILIES = [convolution, transposed, pooling, resampling, padding, shifting, normalizing]
MESHES = [
    (Mesh(cp=2), ["cp"]),
    (Mesh(cp=3), ["cp"]),
    (Mesh(cp=4, ranks=[2, 0, 3, 1]), ["cp"]),
    (Mesh(dp=2, cp=3), ["cp"]),
    (Mesh(a=2, b=2), ["a*b"]),
    (Mesh(a=3, b=2), ["b", "a"]),
]


class OneLayer(nn.Module):
    """Its input is a parameter too, so that the weights show both of the layer's gradients."""

    def __init__(self, shape, layer):
        super().__init__()
        self.x, self.layer = nn.Parameter(torch.randn(shape)), layer

    def forward(self, noise):
        return (self.layer(self.x * noise) + 0.5).sin().sum() / 10


@pytest.mark.any_device
@pytest.mark.sampled(keep=list(map(str, range(len(FAMILIES)))), count=len(FAMILIES))
@pytest.mark.parametrize("seed", range(60 * len(FAMILIES)))
def test_random_layers(seed):
    rng = random.Random(seed)
    mesh, axes = rng.choice(MESHES)
    count = rng.choice([1, 2, 2, 3][len(axes) - 1 :])
    shape = (3, 2, *(rng.randint(18, 26) if dim < len(axes) else 8 for dim in range(count)))
    space = ", ".join([*axes, "_", "_"][:count])
    family = FAMILIES[seed % len(FAMILIES)]
    step = assert_parity(
        lambda: OneLayer(shape, family(random.Random(seed), count)).double(),
        lambda: torch.randn(shape, dtype=torch.float64),
        mesh,
        steps=2,
        inputs={0: f"[?, _, {space}]"},
        plan={"x": f"[_, _, {space}]"},
        rtol=1e-9,
        atol=1e-9,
    )
    assert not [
        each for each in gathered_shapes(step.program) if len(each) == len(shape) and each != shape
    ]
    assert gathered_shapes(step.program).count(shape) <= mesh.has("dp")


def activation_bytes(mesh, **options):
    model = seeded(partial(UNet, 16))
    batch = images(2, 256, 64)
    program = shardir.export(model, batch, mesh, optimizer=sgd(model), **options)
    (peak,) = estimate(shardir.PassManager(["auto-parallel"]).run(program).module).peaks
    return sum(size for kind, size in zip(KINDS, peak, strict=True) if kind != "parameters")


@pytest.mark.any_device
def test_a_unet_trains_split_by_height():
    step = assert_parity(UNet, images, Mesh(cp=4), steps=2, **BY_HEIGHT)
    assert gathered_shapes(step.program) == [] and "dist.halo" in names_in(step.program)
    assert "Ops that fell back to replicated\n  none" in str(step.report())


@pytest.mark.slow
def test_a_unet_on_four_ranks_needs_under_a_third_of_the_memory():
    assert activation_bytes(Mesh(cp=4), **BY_HEIGHT) <= activation_bytes(Mesh(cp=1)) / 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (Mesh(cp=3), {}),
        (Mesh(dp=2, cp=2), {"zero": 3}),
        (Mesh(cp=2, tp=2), {"plan": "auto"}),
        (
            Mesh(cp=2, tp=2),
            {"plan": {"*.0.weight": "[tp, _, _, _]", "*.3.weight": "[_, tp, _, _]"}},
        ),
        (Mesh(cp=2), {"microbatches": 2, "recompute": ["first", "last"]}),
        (Mesh(pp=2, cp=2), {"microbatches": 2}),
        (Mesh(cp=2), {"recompute": "auto", "memory_limit": 160_000}),
        (Mesh(cp=2), {"backend": "inductor"}),
    ],
    ids=str,
)
def test_a_unet_with_other_options(mesh, options):
    step = assert_parity(UNet, images, mesh, steps=2, **BY_HEIGHT, **options)
    assert "dist.halo" in names_in(step.program)


@pytest.mark.slow
def test_a_unet_with_batch_norm():
    step = assert_parity(partial(UNet, norm=nn.BatchNorm2d), images, Mesh(dp=2, cp=2), **BY_HEIGHT)
    assert gathered_shapes(step.program) == []


@pytest.mark.slow
def test_a_unet_keeps_its_halos_at_new_sizes(monkeypatch):
    programs, verify = [], VerifySharding.apply

    def keep(self, ctx, module):
        programs.append(shardir.Program(module))
        verify(self, ctx, module)

    monkeypatch.setattr(VerifySharding, "apply", keep)
    step, eager = parallel_step(UNet, images, Mesh(cp=4), **BY_HEIGHT), eager_step(UNet)
    for rows, height, width in [(2, 32, 8), (2, 48, 8), (3, 36, 12), (2, 64, 8), (1, 20, 16)]:
        assert_same_steps(step, eager, partial(images, rows, height, width), range(1))
    assert symbols_of(programs[-1].module) and not any(map(gathered_shapes, programs))


@pytest.mark.slow
@pytest.mark.parametrize("as_text", [False, True])
def test_a_unet_resumes_on_another_mesh(as_text, tmp_path):
    step, eager = parallel_step(UNet, images, Mesh(cp=4), **BY_HEIGHT), eager_step(UNet)
    assert_same_steps(step, eager, images, range(1))
    step.save(tmp_path)
    resumed = parallel_step(UNet, images, Mesh(dp=2, cp=3), **BY_HEIGHT)
    if as_text:
        program = shardir.Program.parse(str(resumed.program))
        resumed = shardir.Step(program, state=seeded(UNet).state_dict())
    resumed.load(tmp_path)
    assert_same_steps(resumed, eager, images, range(1, 3))


@pytest.mark.slow
def test_a_unet_in_the_users_own_loop():
    model = shardir.distribute(seeded(UNet), Mesh(cp=2), **BY_HEIGHT)
    assert_same_steps(Eager(model, sgd(model)), eager_step(UNet), images)


def test_the_bytes_that_are_predicted_are_those_that_are_sent():
    layer = seeded(lambda: nn.Conv2d(16, 4, 3, padding=1))
    x = torch.randn(1, 16, 64, 32)
    expected = layer(x)
    step = shardir.parallelize(layer, x, Mesh(cp=4), inputs={0: "[_, _, cp, _]"})
    assert_close(step(x), expected)
    assert bytes_in(step.program) == 2 * 16 * 32 * 4
