"""Tiles follow from the rules, for any loss, and leave the answer as it is."""

import logging
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shardir
from shardir import Mesh, PassManager, Program, ShardirError
from shardir.dialects.dist.mesh import Axis, grid
from shardir.dialects.dist.tiles import Rows
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.module import body_ops
from shardir.passes.cost import estimate
from shardir.passes.tiling.lengths import tiling_of
from tests.parity import (
    assert_close,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)
from tests.zoo import ZOO

ROWS, LENGTH, WIDTH, HIDDEN, VOCABULARY = 4, 14, 8, 40, 101
PLAN = {
    "embed": "rowwise",
    "layers.*.gate": "colwise",
    "layers.*.up": "colwise",
    "layers.*.down": "rowwise",
}
PLAN |= {"head": "colwise"}


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(WIDTH, HIDDEN),
            nn.Linear(WIDTH, HIDDEN),
            nn.Linear(HIDDEN, WIDTH),
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + x.cumsum(1) / LENGTH  # it mixes the tokens, as attention does
        return x + self.down(self.dropout(F.silu(self.gate(x)) * self.up(x)))


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.Sequential(Layer(dropout), Layer(dropout))
        self.teacher = nn.Linear(WIDTH, VOCABULARY).requires_grad_(False)

    def hidden(self, ids):
        return self.layers(self.embed(ids))

    def forward(self, ids):
        return self.head(self.hidden(ids)).float()


def tokens(rows=ROWS, length=LENGTH):
    ids, labels = torch.randint(VOCABULARY, (2, rows, length))
    labels[0, 3:] = -100
    return {"ids": ids, "labels": labels}


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.reshape(-1, VOCABULARY), labels.reshape(-1))


def plain(model, batch):
    return cross_entropy(model(batch["ids"]), batch["labels"])


def capped_and_shifted(model, batch):
    return cross_entropy((3 * torch.tanh(model(batch["ids"]) / 3))[:, :-1], batch["labels"][:, 1:])


def z_loss(model, batch):
    logits = model(batch["ids"])
    return cross_entropy(logits, batch["labels"]) + 0.01 * logits.logsumexp(-1).square().mean()


def distillation(model, batch):
    hidden = model.hidden(batch["ids"])
    student, teacher = (
        F.log_softmax(logits / 2, -1)
        for logits in (model.head(hidden), model.teacher(hidden.detach()))
    )
    return F.kl_div(student, teacher, log_target=True, reduction="batchmean")


def preference(model, batch):
    """DPO's form: a function of each sequence's log-probability, so no token's gradient is known in time."""
    log_p = (
        model(batch["ids"])[:, :-1]
        .log_softmax(-1)
        .gather(2, batch["ids"][:, 1:, None])[..., 0]
        .sum(1)
    )
    chosen, rejected = log_p.chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def tiled(step):
    return [op for op in body_ops(step.program.module) if op.name == "dist.tiles"]


def widest(step, size):
    """The most rows of any tensor that has a dim of `size`, among those that are no weight or gradient."""
    shapes = (
        tensor_of(x).shape
        for op in body_ops(step.program.module)
        for x in op.results
        if is_tensor(x)
    )
    return max(
        torch.Size(shape).numel() // size
        for shape in shapes
        if size in shape and WIDTH not in shape
    )


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("loss", "loops"),
    [(plain, 1), (capped_and_shifted, 1), (z_loss, 1), (distillation, 1), (preference, 2)],
)
@pytest.mark.parametrize("mesh", [Mesh(dp=2), Mesh(dp=3, tp=2)], ids=repr)
def test_any_loss_runs_in_tiles(loss, loops, mesh):
    plan = PLAN | {"teacher": "colwise"} if mesh.has("tp") else {}
    step = assert_parity(Model, tokens, mesh, steps=2, loss=loss, plan=plan, tiles={"head": 5})
    assert len(tiled(step)) == loops
    assert widest(step, VOCABULARY) <= ROWS * 3


@pytest.mark.sampled
@pytest.mark.parametrize("loss", [capped_and_shifted, preference])
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (Mesh(cp=2), {}),
        (Mesh(dp=2, cp=3), dict(zero=3, tiles=2)),
        (Mesh(cp=2, tp=2), dict(plan=PLAN, microbatches=2)),
        (Mesh(cp=2, pp=2), dict(microbatches=2, dynamic=[1])),
    ],
    ids=repr,
)
def test_shifted_logits_stay_split_over_cp(loss, mesh, options):
    step = assert_parity(Model, tokens, mesh, steps=2, loss=loss, **options)
    tensors = [
        tensor_of(x) for op in body_ops(step.program.module) for x in op.results if is_tensor(x)
    ]
    logits = [
        x for x in tensors if VOCABULARY in x.shape and x.shape[0] not in (1, WIDTH, VOCABULARY)
    ]
    assert logits and all("cp" in dict(x.layout.split_axes) for x in logits)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (Mesh(dp=2), dict(zero=3, microbatches=2)),
        (Mesh(tp=2), dict(plan=PLAN, sequence_parallel=True)),
        (Mesh(pp=2, tp=2), dict(plan=PLAN, microbatches=3, zero=0)),
        (Mesh(cp=2), dict(recompute=["layers.*"])),
    ],
    ids=repr,
)
def test_mlps_and_the_head_compose_with_the_rest(mesh, options):
    step = assert_parity(Model, tokens, mesh, steps=2, loss=plain, tiles=7, **options)
    assert len(tiled(step)) == 5  # each layer's forward and backward, and the head
    assert max(widest(step, HIDDEN), widest(step, VOCABULARY)) <= ROWS * 2


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (Mesh(dp=2, cp=3), dict(zero=3)),
        (Mesh(cp=2, tp=2), dict(plan=PLAN, dynamic={0: 8, 1: 32})),
        pytest.param(
            Mesh(cp=2, tp=2), dict(plan=PLAN, sequence_parallel=True), marks=pytest.mark.slow
        ),
        pytest.param(
            Mesh(cp=2, pp=2), dict(microbatches=2, dynamic=[0, 1]), marks=pytest.mark.slow
        ),
    ],
    ids=repr,
)
def test_ranks_with_uneven_shares_each_cut_their_own_rows(mesh, options):
    step = parallel_step(
        Model, partial(tokens, 3, 19), mesh, loss=plain, tiles={"head": 4}, **options
    )
    eager = eager_step(Model, loss=plain)
    for turn, shape in enumerate([(3, 19), (2, 32), (1, 3)] if "dynamic" in options else [(3, 19)]):
        assert_same_steps(step, eager, partial(tokens, *shape), [turn])
    (loop,) = tiled(step)
    assert any(rows and rows.axes for rows in loop.cut)


@given(st.integers(1, 200), st.lists(st.integers(2, 5), min_size=1, max_size=2), st.integers(1, 40))
def test_the_tiles_of_uneven_rows_add_up_to_each_ranks_share(size, ranks, count):
    rows = Rows(0, 1, size, tuple(Axis(f"a{index}", each) for index, each in enumerate(ranks)))
    tiling = tiling_of(rows, count)
    for coords in grid(rows.axes):
        shares = [rows.share_of(tiling.length, coords)] * (tiling.tiles - 1)
        assert sum(shares) + rows.share_of(tiling.last_length, coords) == rows.share_of(
            size, coords
        )
    assert tiling.tiles <= count and tiling.last_length > 0


def test_a_dropout_mask_is_drawn_whole_and_read_in_tiles():
    step = assert_parity(
        lambda: Model(0.3), tokens, Mesh(dp=2), steps=2, loss=plain, tiles=4, rng="exact"
    )
    assert len(tiled(step)) == 5


def test_one_program_serves_other_shapes_even_with_fewer_rows_than_tiles():
    options = dict(loss=capped_and_shifted, plan=PLAN, tiles=4)
    step, eager = (
        parallel_step(Model, tokens, Mesh(dp=2, tp=2), **options),
        eager_step(Model, **options),
    )
    for turn, shape in enumerate([(ROWS, LENGTH), (5, 19), (3, 23), (2, 3)]):
        assert_same_steps(step, eager, partial(tokens, *shape), [turn])
    assert step.compiles <= 3


def test_a_short_example_gets_the_tiles_that_its_bounds_need():
    options = dict(loss=plain, tiles=8, dynamic={1: (2, 256)})
    steps = [
        parallel_step(Model, lambda n=n: tokens(2, n), Mesh(dp=2), **options) for n in (3, 256)
    ]
    short, long = (estimate(step.program.module).peak_bytes for step in steps)
    assert short == long
    batches = [seeded(lambda n=n: tokens(2, n)) for n in (3, 40)]
    reference = eager_step(Model, loss=plain)
    assert_close(list(map(steps[0], batches)), list(map(reference, batches)))


def test_tiles_in_the_users_own_loop():
    def train(model):
        optimizer = sgd(model)
        for turn in range(2):
            (model(seeded(tokens, turn)["ids"]).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}

    weights, expected = (
        train(shardir.distribute(seeded(Model), Mesh(dp=2), tiles={"layers.*": 3})),
        train(seeded(Model)),
    )
    assert_close(
        {name: getattr(x, "full_tensor", x.clone)() for name, x in weights.items()}, expected
    )


@pytest.mark.parametrize(
    ("name", "mesh", "options"),
    [
        ("gemma2", Mesh(cp=2), dict(context_parallel="ring")),
        ("mixtral", Mesh(ep=2), {}),
        pytest.param(
            "gpt2",
            Mesh(dp=2, tp=2),
            dict(plan="megatron", zero=3, rng="exact"),
            marks=pytest.mark.slow,
        ),
        pytest.param("t5", Mesh(dp=2), dict(rng="exact"), marks=pytest.mark.slow),
        pytest.param("resnet", Mesh(dp=2), {}, marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_stock_models_with_tiles_and_all_recomputation(name, mesh, options):
    no_memory = {"base": "h100", "memory": 1}
    step = assert_parity(
        *ZOO[name], mesh, steps=1, tiles=3, recompute="auto", cluster=no_memory, **options
    )
    assert tiled(step) or name == "resnet"
    assert "shardir.savings" in str(step.program) or "zero" in options


def test_half_precision_is_no_worse_in_tiles():
    def errors(tiles):
        exact, narrow = (
            parallel_step(Model, tokens, Mesh(dp=1), loss=plain, **options)
            for options in ({}, dict(precision="bf16", master_grad=True, tiles=tiles))
        )
        batch = seeded(tokens)
        assert_close(narrow(batch), exact(batch), rtol=0.01)
        return (
            narrow.full_state_dict()["head.weight"] - exact.full_state_dict()["head.weight"]
        ).norm()

    assert errors(56) <= 1.2 * errors(1)


def test_returned_logits_stay_whole_and_the_user_is_told(caplog):
    def loss(model, batch):
        logits = model(batch["ids"])
        return cross_entropy(logits, batch["labels"]), {"logits": logits}

    with caplog.at_level(logging.WARNING, "shardir.remarks"):
        step = parallel_step(Model, tokens, Mesh(dp=2), loss=loss, tiles={"head": 4})
    assert not tiled(step) and "tiles entry 'head'" in caplog.text


def compiled(**options):
    model = seeded(Model)
    program = shardir.export(
        model, tokens(8, 256), Mesh(dp=2), optimizer=sgd(model), loss=plain, **options
    )
    return PassManager("auto-parallel").run(program)


def test_tiles_cut_the_peak_and_survive_as_text():
    program = compiled(tiles=9)
    assert estimate(program.module).peak_bytes < 0.3 * estimate(compiled().module).peak_bytes
    again = PassManager("auto-parallel", verify_each=True).run(Program.parse(str(program)))
    assert str(again) == str(program)


@pytest.mark.parametrize(
    ("tiles", "message"),
    [
        (0, "an integer from 1"),
        ("many", "an integer from 1"),
        ({"haed": 2}, "did you mean 'head'"),
        ({1: 2}, "a dict"),
    ],
)
def test_bad_tiles(tiles, message):
    with pytest.raises(ShardirError, match=message):
        compiled(tiles=tiles)


def test_a_wide_value_that_a_ring_reads_stays_whole():
    class Attending(Model):
        def hidden(self, ids):
            x, layer = self.embed(ids), self.layers[0]
            heads = layer.up(x).unflatten(2, (4, -1)).transpose(1, 2)
            attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
            return layer.down(attended.transpose(1, 2).flatten(2))

    assert tiled(
        assert_parity(
            Attending, tokens, Mesh(cp=2), steps=1, loss=plain, context_parallel="ring", tiles=2
        )
    )
