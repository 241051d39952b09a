"""`shardir.manual` and `shardir.collectives`: one device's answer, from work that is really split."""

import copy
import pickle
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardir
from shardir import Mesh, ShardirError
from shardir import collectives as C
from shardir.frontend import traced_step
from tests.launcher import on_processes
from tests.parity import (
    Eager,
    adamw,
    assert_close,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)
from tests.placed import BY_HEIGHT, Placed, UNet, images, tokens
from tests.traffic import gathered_shapes, names_in, ops_of

MESH = Mesh(dp=2, tp=3)


class Around(nn.Module):
    """Calls `function(h, w)` on an activation and a weight, both 6 x 12."""

    def __init__(self, function):
        super().__init__()
        self.up, self.w = nn.Linear(5, 12), nn.Parameter(torch.randn(6, 12))
        self.function = function

    def forward(self, x):
        y = self.function(self.up(x), self.w)
        return (y * torch.arange(y.numel(), device=y.device).view(y.shape).cos()).sin().sum()


def rows():
    return torch.randn(6, 5)


def by_columns(function, output="[_, tp]"):
    return shardir.manual(function, ["[_, tp]", "[_, tp]"], [output])


def compiled(function, mesh=MESH, **options):
    return parallel_step(partial(Around, function), rows, mesh, **options)


def assert_equals(function, reference=None, mesh=MESH, **options):
    """`reference` says on whole tensors what the region gives. By default it is the region itself."""
    step = compiled(function, mesh, **options)
    assert_same_steps(step, eager_step(partial(Around, reference or function)), rows, range(2))
    return step


@pytest.mark.any_device
@pytest.mark.sampled(keep=["plain"], count=1)
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        pytest.param(MESH, {}, id="plain"),
        (MESH, {"plan": {}}),
        (MESH, {"plan": "megatron"}),
        (MESH, {"zero": 3, "clip_grad_norm": 0.1}),
        (Mesh(tp=4), {"microbatches": 2, "recompute": ["blocks.*"]}),
        (Mesh(pp=2, dp=2, tp=2), {"microbatches": 2}),
        (Mesh(pp=2, tp=2), {"microbatches": 4, "schedule": "zero-bubble"}),
        (Mesh(cp=2, tp=2), {"sequence_parallel": True}),
        (Mesh(dp=3, tp=2), {"tiles": 2}),
        (Mesh(dp=2, tp=1), {}),
        pytest.param(Mesh(tp=2), {"backend": "inductor"}, marks=pytest.mark.real_gpu),
        (Mesh(tp=2), {"lazy": True, "memory_limit": "1GB"}),
    ],
    ids=str,
)
def test_a_model_with_regions_trains_as_on_one_device(mesh, options):
    step = assert_parity(Placed, tokens, mesh, steps=2, **options)
    if mesh.size_of("tp") > 1:
        mapped = [op for op in ops_of(step.program) if op.name == "aten.map"]
        assert mapped and all("[tp" in str(op.results[0].type) for op in mapped)


def blocks(whole):
    return whole.unflatten(1, (3, -1))


COLLECTIVES = {
    "all_reduce": (lambda x: C.all_reduce(x, "tp"), "[_, _]", lambda x: blocks(x).sum(1)),
    "mean": (lambda x: C.all_reduce(x, "tp", "mean"), "[_, _]", lambda x: blocks(x).mean(1)),
    "max": (lambda x: C.all_reduce(x, "tp", "max"), "[_, _]", lambda x: blocks(x).amax(1)),
    "partial": (lambda x: x, "[_, _], partial<min: tp>", lambda x: blocks(x).amin(1)),
    "all_gather": (
        lambda x: C.all_gather(x, "tp", -1).cumsum(1) * x.sum(1, keepdim=True),
        "[tp, _]",
        lambda x: (x.cumsum(1) * blocks(x).sum(2).T[..., None]).flatten(0, 1),
    ),
    "reduce_scatter": (lambda x: C.reduce_scatter(x, "tp"), "[tp, _]", lambda x: blocks(x).sum(1)),
    "all_to_all": (
        lambda x: C.all_to_all(x, "tp", 0, 1).cumsum(1),
        "[tp, _]",
        lambda x: x.cumsum(1),
    ),
    "halo": (lambda x: x * C.shift(x, "tp"), "[_, tp]", lambda x: x * x.roll(4, 1)),
    "index": (
        lambda x: x * C.axis_index("tp") / C.axis_size("tp"),
        "[_, tp]",
        lambda x: x * (torch.arange(12) // 4) / 3,
    ),
}


@pytest.mark.sampled(count=3)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_each_collective_forward_and_backward(name):
    local, output, whole = COLLECTIVES[name]
    region = by_columns(lambda h, w: local(h * w), output)
    step = assert_equals(region, lambda h, w: whole(h * w), Mesh(tp=3), plan={})
    if f"dist.{name}" in ("dist.all_reduce", "dist.reduce_scatter", "dist.all_to_all", "dist.halo"):
        assert f"dist.{name}" in names_in(step.program)


class ByHand:
    """Runs a region's function for every rank at once, on lists of the ranks' tensors."""

    def __init__(self, mesh):
        self.places = [mesh.coords(rank) for rank in range(mesh.size)]
        self.mesh = mesh

    def each(self, function, *values):
        return list(map(function, *values))

    def across(self, x, axis, function):
        """Gives each rank `function(the tensors of its group, its position)`."""
        groups = [self.mesh.group(self.mesh.resolve(axis), rank) for rank in range(len(x))]
        return [
            function([x[r] for r in group], at[axis])
            for group, at in zip(groups, self.places, strict=True)
        ]


def random_step(rng, mesh):
    """Returns an op on two 6 x 6 tensors: as a region writes it, and for `ByHand`."""
    axis = rng.choice("ab")
    n, dim, by = mesh.size_of(axis), rng.randrange(2), rng.randint(-2, 2)

    def local(function):
        return function, lambda hand, x, y: hand.each(function, x, y)

    def collective(written, meant):
        return lambda x, y: written(x), lambda hand, x, y: hand.across(x, axis, meant)

    def overwritten(x, y):
        z = x.clone()
        z[1:3] += y[:2].tanh()
        return z

    return rng.choice(
        [
            local(lambda x, y: x * y.sin()),
            local(lambda x, y: (x @ y / 6).T),
            local(lambda x, y: x.softmax(dim) + y[dim]),
            local(lambda x, y: F.layer_norm(x, (6,), y[0], y[1]).roll(by, dim)),
            local(overwritten),
            collective(lambda x: C.all_reduce(x, axis), lambda xs, i: sum(xs)),
            collective(lambda x: C.shift(x, axis, by), lambda xs, i: xs[(i - by) % n]),
            collective(lambda x: x + C.axis_index(axis), lambda xs, i: xs[i] + i),
            collective(
                lambda x: C.all_gather(C.reduce_scatter(x, axis, dim).sin(), axis, dim),
                lambda xs, i: sum(xs).sin(),
            ),
            collective(
                lambda x: C.all_to_all(x, axis, dim, 1 - dim).reshape(6, 6),
                lambda xs, i: torch.cat([x.chunk(n, dim)[i] for x in xs], 1 - dim).reshape(6, 6),
            ),
        ]
    )


class RandomRegion(nn.Module):
    def __init__(self, seed, mesh, by_hand):
        super().__init__()
        rng = random.Random(seed)
        self.both, self.one, self.none = (
            nn.Parameter(torch.randn(shape)) for shape in [(18, 12), (6, 18), (6, 6)]
        )
        self.steps = [
            (random_step(rng, mesh), rng.randrange(3 + n), rng.randrange(3 + n)) for n in range(8)
        ]
        self.hand = ByHand(mesh) if by_hand else None

    def on_shards(self, both, one):
        values = [both, one, self.none.tanh()]
        for (step, _), x, y in self.steps:
            values.append(step(values[x], values[y]))
        return sum(values)

    def by_hand(self, both, one):
        places = self.hand.places
        values = [
            [both.chunk(3)[at["a"]].chunk(2, 1)[at["b"]] for at in places],
            [one.chunk(3, 1)[at["a"]] for at in places],
            [self.none.tanh() for _ in places],
        ]
        for (_, step), x, y in self.steps:
            values.append(step(self.hand, values[x], values[y]))
        totals = {(at["b"], at["a"]): sum(own) for at, *own in zip(places, *values, strict=True)}
        return torch.cat([totals[key] for key in sorted(totals)], 1)

    def forward(self, noise):
        region = shardir.manual(self.on_shards, ["[a, b]", "[_, a]"], ["[_, b*a]"])
        y = (self.by_hand if self.hand else region)(self.both * noise, self.one)
        return (
            y * torch.arange(36, device=y.device).cos()
        ).sin().mean() + self.none.square().mean()


@pytest.mark.any_device
@pytest.mark.sampled(count=3)
@pytest.mark.parametrize("seed", range(60))
def test_random_regions(seed):
    mesh = [Mesh(a=3, b=2), Mesh(b=2, a=3), Mesh(a=3, dp=2, b=2)][seed % 3]

    def noise():
        return torch.randn(18, 12, dtype=torch.float64)

    step = parallel_step(lambda: RandomRegion(seed, mesh, False).double(), noise, mesh, plan={})
    eager = eager_step(lambda: RandomRegion(seed, mesh, True).double())
    assert_same_steps(step, eager, noise, range(2), rtol=1e-9, atol=1e-9)


class SummedByHand(torch.autograd.Function):
    """Megatron's reduction, whose backward passes the whole gradient to each rank."""

    @staticmethod
    def forward(ctx, x):
        return C.all_reduce(x, "tp")

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class CopiedByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return C.all_reduce(gradient, "tp")


@torch.library.custom_op("manual_tests::row_sums", mutates_args=())
def row_sums(x: torch.Tensor) -> torch.Tensor:
    assert x.shape[1] == 4, "the kernel must get one rank's columns"
    return x.sum(1)


row_sums.register_fake(lambda x: x.sum(1))


def recomputed(h, w):
    return checkpoint(
        lambda x: C.all_reduce((x * w).sin().sum(1), "tp").exp(), h, use_reentrant=False
    )


SAME_ON_ONE_DEVICE = {
    "own function": by_columns(lambda h, w: SummedByHand.apply((h * w).sum(1)), "[_]"),
    "checkpoint inside": by_columns(recomputed, "[_]"),
    "checkpoint outside": partial(
        checkpoint, by_columns(lambda h, w: (h * w).sin()), use_reentrant=False
    ),
    "re-entrant outside": partial(
        checkpoint, by_columns(lambda h, w: (h * w).sin()), use_reentrant=True
    ),
    "in place": by_columns(lambda h, w: h.mul_(w.sum() * 0 + 2).relu_()),
    "fused": shardir.manual(
        lambda h, w: (h * w).chunk(2, 1)[1], ["[_, (2, 6:tp)]", "[?, (2, 6:tp)]"], ["[_, tp]"]
    ),
    "the batch": shardir.manual(
        lambda h, w: C.all_reduce(h.T @ w, "dp"), ["[dp, _]", "[dp, _]"], ["[_, _]"]
    ),
    "attention": by_columns(
        lambda h, w: (
            F.scaled_dot_product_attention(
                *(x.unflatten(1, (-1, 4)).transpose(0, 1)[None] for x in (h, w, h)), is_causal=True
            )[0]
            .transpose(0, 1)
            .flatten(1)
        )
    ),
    "constraint inside": by_columns(lambda h, w: shardir.constrain(h * w, "[_, _]").cumsum(0)),
    "branch inside": by_columns(
        lambda h, w: torch.cond(C.all_reduce(h.sum(), "tp") > 0, torch.mul, torch.sub, (h, w))
    ),
}


@pytest.mark.any_device
@pytest.mark.sampled(keep=["own function"], count=2)
@pytest.mark.parametrize("name", SAME_ON_ONE_DEVICE)
def test_what_a_region_may_contain(name):
    by_python = by_columns(lambda h, w: h * w if h.sum() > 0 else h - w)  # which needs no dynamo
    assert_equals(SAME_ON_ONE_DEVICE[name], by_python if name == "branch inside" else None)


def test_a_custom_kernel_runs_on_shards():
    region = by_columns(lambda h, w: h * C.all_reduce(row_sums(w.detach()), "tp")[:, None])
    assert_equals(region, lambda h, w: h * w.detach().sum(1, keepdim=True))


def test_each_rank_draws_its_own_numbers_for_its_own_values():
    def masks(x):
        shared = F.dropout(torch.ones(64, 8), 0.5)
        return F.dropout(x, 0.5), shared * x

    class Masks(nn.Module):
        def forward(self, x):
            return shardir.manual(masks, ["[_, tp]"], ["[_, tp]"] * 2)(x)

    ones = torch.ones(64, 16)
    own, shared = shardir.parallelize(Masks(), ones, Mesh(tp=2))(ones)
    assert not torch.equal(*own.chunk(2, 1)) and 0.8 < own.mean() < 1.2
    assert torch.equal(*shared.chunk(2, 1)) and 0.8 < shared.mean() < 1.2


@pytest.mark.slow
def test_recomputation_repeats_a_regions_dropout():
    make = partial(Placed, 0.3)
    plain = parallel_step(make, tokens, MESH, plan={})
    again = parallel_step(make, tokens, MESH, plan={}, recompute=["blocks.*"])
    for step in (plain, again):
        seeded(lambda step=step: step(seeded(tokens)))
    assert_close(dict(again.full_state_dict()), dict(plain.full_state_dict()))


def leaking(h, w):
    kept = []
    by_columns(lambda x, y: kept.append(x * y) or x)(h, w)
    return kept[0] + 1


def reading_the_original(h, w):
    return by_columns(lambda x, y: x.mul_(2))(h, w) + h


MISTAKES = {
    "does not name that axis; name it, or end with all_reduce": by_columns(torch.mul, "[_, _]"),
    "needs equal shards": shardir.manual(lambda h, w: h, ["[_, (4:tp, 3)]", None], ["[_, _]"]),
    "unknown axis 'ep'": shardir.manual(lambda h, w: h, ["[_, ep]", None], ["[_, ep]"]),
    "'dp' is not manual here": by_columns(lambda h, w: C.all_reduce(h, "dp")),
    "'tp' is not manual here": lambda h, w: C.all_reduce(h, "tp"),
    "has 1 dims, but its tensor has 2": by_columns(torch.mul, "[tp]"),
    "inputs= has 1 and the call has 2": shardir.manual(torch.mul, ["[_, tp]"], ["[_, tp]"]),
    "outputs= has 1 and the function returns 2": by_columns(lambda h, w: (h, w)),
    "cannot nest": by_columns(by_columns(torch.mul)),
    "used outside its manual region": leaking,
    "changed in place": reading_the_original,
    "depends on a tensor's values": by_columns(lambda h, w: h if C.axis_index("tp") else w),
    "has summed it already": shardir.manual(
        lambda h, w: CopiedByHand.apply(h)[:, :4] * w, [None, "[_, tp]"], ["[_, tp]"]
    ),
    "needs use_reentrant=False": by_columns(partial(checkpoint, torch.mul, use_reentrant=True)),
    "in which 'tp' is manual": by_columns(lambda h, w: shardir.constrain(h, "[tp, _]")),
    "cannot be cut into 3 equal parts": by_columns(lambda h, w: C.reduce_scatter(h, "tp", 1)),
    "cannot be those of one device": by_columns(lambda h, w: F.dropout(h)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(ShardirError, match=message):
        compiled(MISTAKES[message], rng="exact")


def test_on_one_device_every_axis_has_one_rank():
    x = torch.randn(2, 3)
    for collective in (C.all_reduce, C.all_gather, C.reduce_scatter, C.all_to_all, C.shift):
        assert torch.equal(collective(x, "any"), x)
    assert (C.axis_size("any"), C.axis_index("any").item()) == (1, 0)
    model, batch = seeded(Placed), seeded(tokens)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.blocks[0].region.fn.__self__ is twin.blocks[0]
        assert twin(*batch) == model(*batch)


def test_what_a_regions_function_reads_is_guarded():
    scale = [1.0]
    region = by_columns(lambda h, w: h * w * scale[0])
    step, eager = compiled(region, plan={}), eager_step(partial(Around, region))
    for scale[0] in (1.0, 3.0):
        assert_same_steps(step, eager, rows, range(1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["constraint inside", "branch inside"])
def test_a_steady_model_is_traced_once(name):
    with mock.patch.object(traced_step, "trace", wraps=traced_step.trace) as traces:
        step = compiled(SAME_ON_ONE_DEVICE[name])
        for _ in range(3):
            step(rows())
    assert traces.call_count == 1


@pytest.mark.slow
def test_check_finds_a_region_that_depends_on_the_mesh():
    def outcome(function):
        model = seeded(partial(Around, by_columns(function)))
        return shardir.check(model, seeded(rows), Mesh(tp=2), optimizer=sgd(model))

    outcome(torch.mul)
    with pytest.raises(ShardirError):
        outcome(lambda h, w: (h * w).softmax(1))


@pytest.mark.slow
def test_new_shapes_saving_and_resuming_on_another_mesh(tmp_path):
    step, eager = parallel_step(Placed, tokens, MESH, adamw), eager_step(Placed, adamw)
    for shape in [(4, 6), (4, 9), (5, 7), (3, 11)]:
        assert_same_steps(step, eager, partial(tokens, *shape), range(1))
    step.save(tmp_path)
    resumed = parallel_step(Placed, tokens, Mesh(tp=4), adamw)
    resumed.load(tmp_path)
    assert_same_steps(resumed, eager, tokens)


@pytest.mark.slow
def test_a_manual_dim_may_change_its_size():
    region = shardir.manual(
        lambda h, w: C.all_reduce(h.sin().sum(0), "dp") * w, ["[dp, _]", None], "[_, _]"
    )
    step, eager = compiled(region), eager_step(partial(Around, region))
    for count in (6, 4, 10, 4):
        assert_same_steps(step, eager, partial(torch.randn, count, 5), range(1))
    with pytest.raises(ShardirError, match="needs equal shards"):
        step(torch.randn(7, 5))


@pytest.mark.slow
@pytest.mark.parametrize("compile_first", [False, True])
def test_a_saved_program_runs(compile_first):
    model = seeded(Placed)
    program = shardir.export(model, seeded(tokens), MESH, optimizer=sgd(model))
    if compile_first:
        shardir.PassManager(["auto-parallel"]).run(program)
    step = shardir.Step(shardir.Program.parse(str(program)), state=model.state_dict())
    assert_same_steps(step, eager_step(Placed), tokens)


@pytest.mark.slow
@pytest.mark.any_device
def test_in_the_users_own_loop():
    model = shardir.distribute(seeded(Placed), MESH)
    assert_same_steps(Eager(model, sgd(model)), eager_step(Placed), tokens)


@pytest.mark.slow
@pytest.mark.any_device
@pytest.mark.parametrize(
    ("precision", "make", "batch", "options"),
    [("bf16", Placed, tokens, {}), ("fp16", Placed, tokens, {}), ("bf16", UNet, images, BY_HEIGHT)],
)
def test_low_precision_equals_that_on_one_rank(precision, make, batch, options):
    meshes = Mesh(cp=2, tp=2), Mesh(cp=1, tp=1)
    split, whole = (
        parallel_step(make, batch, mesh, precision=precision, **options) for mesh in meshes
    )
    for turn in range(2):
        given = seeded(batch, turn)
        assert_close(split(given), whole(given), rtol=2e-2, atol=2e-3)
    assert_close(dict(split.full_state_dict()), dict(whole.full_state_dict()), rtol=2e-2, atol=2e-3)


@pytest.mark.slow
def test_under_autocast():
    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return model(*batch)

    assert_parity(Placed, tokens, Mesh(tp=2), loss=loss, rtol=2e-2, atol=2e-3)


def test_a_call_that_cannot_be_compiled_does_not_drop_its_region():
    def branching(h, w):
        return by_columns(torch.mul)(h, w if h.sum() > 0 else -w)

    model = shardir.distribute(Around(branching), Mesh(tp=2))
    with pytest.raises(ShardirError, match=r"shardir\.manual cannot be honoured.*tensor's values"):
        model(rows())


@pytest.mark.slow
def test_meshes_are_ranked_with_the_regions_that_each_would_have():
    model = seeded(Placed)
    ranking = shardir.rank_meshes(model, tokens(8), 8, max_pp=1, optimizer=sgd(model))
    assert {candidate.mesh.size_of("tp") for candidate in ranking} == {1, 2, 4}
    assert "needs equal shards" in ranking.refused[Mesh(pp=1, dp=1, tp=8)]


def train_on_processes():
    assert_parity(Placed, tokens, Mesh(tp=2), steps=2)
    assert_equals(
        by_columns(lambda h, w: h * C.shift(w, "tp")), lambda h, w: h * w.roll(6, 1), Mesh(tp=2)
    )
    step = assert_parity(UNet, images, Mesh(cp=2), steps=2, **BY_HEIGHT)
    assert gathered_shapes(step.program) == []


@pytest.mark.slow
@pytest.mark.any_device
def test_regions_and_halos_on_processes():
    on_processes(train_on_processes)
