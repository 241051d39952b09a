"""One compile for every batch shape."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import shardir
from shardir import Mesh, Program, ShardirError, Step
from shardir.backend.targets import cudagraphs, replays
from shardir.dialects.dist.symbols import symbols_of
from tests.launcher import script_on_processes
from tests.models import Words, words
from tests.parity import assert_close, assert_same_steps, eager_step, parallel_step, seeded, sgd
from tests.zoo import FAST_LINKS, ZOO, images, text

PAIRS = [(4, 32), (4, 20), (3, 17), (8, 33), (1, 9), (2, 64), (5, 7), (7, 12), (6, 2), (16, 5)]
PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
EVERYTHING = dict(microbatches=2, sequence_parallel=True, zero=3)


def train(make_model, make_batch, shapes, mesh=None, **options):
    """One step for each shape, beside eager PyTorch."""
    step = parallel_step(
        make_model, partial(make_batch, *shapes[0]), mesh or Mesh(dp=2), rng="exact", **options
    )
    eager = eager_step(make_model, **options)
    for turn, shape in enumerate(shapes):
        assert_same_steps(step, eager, partial(make_batch, *shape), [turn])
    return step


def masked_text(rows, length):
    batch = text(rows, length)
    return {**batch, "attention_mask": (batch["labels"] != -100).long()}


def pictures(rows, size):
    return {
        "pixel_values": torch.randn(rows, 3, size + 16, 2 * size + 15),
        "labels": torch.randint(10, (rows,)),
    }


def remarks(caplog):
    return [record.getMessage() for record in caplog.records if "of its own" in record.getMessage()]


@pytest.mark.parametrize(
    ("mesh", "options"),
    [(Mesh(dp=2, tp=2, pp=2), dict(plan=PLAN, **EVERYTHING)), (Mesh(dp=3, cp=2), {})],
    ids=["everything", "cp"],
)
def test_ten_shapes_with_dropout(mesh, options, caplog):
    assert train(partial(Words, 0.2), words, PAIRS, mesh, **options).compiles == 3
    assert not remarks(caplog)


def zoo_batch(name):
    return {"vit": lambda rows, _: images(rows), "resnet": pictures}.get(name, masked_text)


@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_real_architectures(name):
    assert train(ZOO[name][0], zoo_batch(name), [PAIRS[0], *PAIRS[2:6]]).compiles == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_on_every_axis(name, caplog):
    options = dict(plan="megatron", cluster=FAST_LINKS, **EVERYTHING)
    if name == "resnet":  # batch norm needs the whole batch at once
        options |= dict(microbatches=None, sequence_parallel=False)
    assert (
        train(ZOO[name][0], zoo_batch(name), PAIRS, Mesh(dp=2, tp=2, pp=2), **options).compiles <= 3
    )
    assert not remarks(caplog)


def test_rotary_tables_and_the_causal_kernel_serve_every_length():
    step = train(ZOO["llama"][0], text, [(4, 32), (4, 20), (4, 47), (4, 32)], dynamic=[1])
    attention = [op for op in step.program.module.walk() if op.name == "aten.attention"]
    assert step.compiles == 1 and all(
        op.arg("is_causal") and len(op.operands) == 3 for op in attention
    )
    with pytest.raises(ShardirError, match=r"use export\(\.\.\., dynamic"):
        Step(step.program, state=step.full_state_dict())(text(4, 20))


class Sequence(nn.Module):
    """Applies `function` to activations of the shape [rows, length, 4]."""

    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(3, 4), nn.Linear(4, 1), function

    def forward(self, x):
        return self.last(self.function(self.first(x))).square().mean()


def signal(rows, length):
    return torch.randn(rows, length, 3)


def lengths(*sizes):
    return [(4, size) for size in sizes]


@pytest.mark.parametrize(
    ("function", "sizes", "compiles"),
    [
        (lambda h: h.tanh() if h.shape[1] > 8 else h.sin(), (4, 5, 12, 7, 30, 8, 9), 3),
        (lambda h: h / math.sqrt(h.shape[1]) * h.shape[1] ** 0.3, (4, 5, 12), 2),
        (lambda h: h * (2 if isinstance(h.shape[1], int) else 3), (4, 5, 12), 2),
        (lambda h: h.unflatten(1, (-1, 4)).sum(2), (4, 8, 12, 40), 2),
        (
            lambda h: F.pad(h, (0, 0, 0, -h.shape[1] % 4)).unflatten(1, (-1, 4)).amax(2),
            (5, 6, 13, 7, 30),
            2,
        ),
        (lambda h: h[:, -6:].cumsum(1), (8, 9, 4, 20, 3), 3),
        (lambda h: h * (2 if torch.arange(h.shape[1]).sum() > 20 else 3), (4, 5, 9, 6, 12), 3),
        (lambda h: h * h[:, :, 0].squeeze().ndim, (4, 5, 1, 6), 3),
        (lambda h: F.interpolate(h.mT, scale_factor=2).mT, (4, 5, 9), 2),
        (lambda h: F.interpolate(h.mT, scale_factor=1.5, mode="linear").mT, (4, 5, 8), 2),
        (
            lambda h: torch.einsum("bsd,btd->bst", h, h).tril().softmax(-1) @ h.flip(1).roll(1, 1),
            (4, 5, 9),
            2,
        ),
    ],
    ids="branch arithmetic isinstance blocks padding window reading squeeze doubling stretching einsum".split(),  # noqa: SIM905
)
def test_python_that_looks_at_a_size(function, sizes, compiles, caplog):
    assert train(partial(Sequence, function), signal, lengths(*sizes)).compiles == compiles
    assert not remarks(caplog)


def by_position(h):
    return torch.stack([h[:, position] * position for position in range(h.shape[1])], 1)


@pytest.mark.parametrize(
    "function",
    [
        by_position,
        lambda h: h * {4: 1, 5: 2}.get(h.shape[1], 3),
        lambda h: h * len(f"{10 * h.shape[1]}"),
    ],
)
def test_code_that_needs_a_plain_size_gets_static_programs_and_one_remark(function, caplog):
    assert train(partial(Sequence, function), signal, lengths(4, 5, 12, 5)).compiles == 3
    (remark,) = remarks(caplog)
    assert "dim 1 of batch" in remark and "test_dynamic_shapes.py" in remark


def test_the_other_dims_stay_dynamic():
    assert (
        train(partial(Sequence, by_position), signal, [(4, 4), (5, 5), (7, 5), (2, 5)]).compiles
        == 2
    )


def test_a_pass_that_fails_with_symbols(monkeypatch, caplog):
    def refuse(module, *arguments):
        assert not symbols_of(module), "no symbols, please"
        return compile_program(module, *arguments)

    compile_program = shardir.session.program_cache.compile_program
    monkeypatch.setattr(shardir.session.program_cache, "compile_program", refuse)
    assert train(Words, words, lengths(4, 5, 6, 5)).compiles == 3
    (remark,) = remarks(caplog)
    assert "no symbols, please" in remark


def test_a_bad_batch_costs_no_symbols(caplog):
    step = parallel_step(Words, words, Mesh(dp=2))
    with pytest.raises(ShardirError, match="batch_size"):
        step({"ids": words(4, 7)["ids"], "labels": words(4, 9)["labels"]})
    for length in (8, 9, 10):
        step(words(4, length))
    assert step.compiles == 2 and not remarks(caplog)


def test_lengths_that_are_tied_to_each_other():
    def batch(rows, length):
        return {"ids": words(rows, length)["ids"], "labels": words(rows, length - 1)["labels"]}

    def loss(model, batch):
        return F.cross_entropy(model(batch["ids"])[:, :-1].mT, batch["labels"])

    assert train(Words, batch, lengths(4, 6, 9, 3), loss=loss).compiles == 2


def test_sizes_among_the_metrics_and_in_attributes():
    def loss(model, batch):
        model.last_shape = batch["ids"].shape
        return model(**batch), {"tokens": batch["ids"].numel(), "share": batch["ids"].shape[1] / 8}

    model = seeded(Words)
    step = shardir.parallelize(
        model, words(), Mesh(dp=2), optimizer=sgd(model), loss=loss, dynamic=[1]
    )
    for length in (6, 4, 10):
        step(words(4, length))
        assert step.metrics == {"tokens": 4 * length, "share": length / 8} and model.last_shape == (
            4,
            length,
        )
    assert step.compiles == 1


def test_evaluate_takes_the_dims_that_training_has_seen_vary():
    step, eager = train(Words, words, lengths(4, 5)), eager_step(Words)
    eager.model.load_state_dict(step.full_state_dict())
    for length in (7, 3):
        assert_close(step.evaluate(batch := words(4, length)), eager.model(**batch))
    assert step.compiles == 3


def test_dynamic_false_compiles_for_each_shape():
    assert train(Words, words, lengths(4, 5, 6), dynamic=False).compiles == 3


@pytest.mark.parametrize("dynamic", [True, {0: 16, 1: (2, 64)}, {"ids": [0, 1]}])
def test_dynamic_from_the_start(dynamic):
    assert train(Words, words, PAIRS[4:8], dynamic=dynamic).compiles == 1


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        ({2: 8}, r"names dim 2, but the shapes are \[4, 6\]"),
        ({"id": [1]}, "did you mean 'ids'"),
        ({1: (8, 2)}, "each bound in dynamic must be"),
        ("yes", "dynamic must be a bool"),
        ({1: 5}, r"dim 1 of batch\['\w+'\] is 6, but dynamic= says that it is from 1 to 5"),
    ],
)
def test_bad_dims(dynamic, message):
    with pytest.raises(ShardirError, match=message):
        parallel_step(Words, words, Mesh(dp=2), dynamic=dynamic)


@pytest.mark.slow
def test_the_memory_limit_holds_at_the_upper_bound():
    with pytest.raises(ShardirError, match="memory_limit"):
        parallel_step(Words, words, Mesh(dp=2), dynamic={1: 1 << 16}, memory_limit="1MB")
    step = train(Words, words, lengths(6, 64), dynamic={1: 64}, memory_limit="1MB")
    with pytest.raises(ShardirError, match="widen the bounds"):
        step(words(4, 65))


@pytest.mark.slow
def test_the_memory_limit_holds_for_dims_that_became_dynamic_on_their_own():
    step = train(Words, words, lengths(6, 9, 16, 12), memory_limit="1MB")
    assert step.compiles == 2
    with pytest.raises(ShardirError, match="memory_limit"):
        step(words(4, 1 << 16))


def test_a_saved_program_runs_at_any_size():
    model, eager = seeded(Words), eager_step(Words)
    program = shardir.export(
        model, words(1), Mesh(dp=2), optimizer=sgd(model), dynamic={0: None, 1: 64}
    )
    step = Step(Program.parse(str(program)), state=model.state_dict())
    for turn, shape in enumerate(PAIRS[3:7]):
        assert_same_steps(step, eager, partial(words, *shape), [turn])
    with pytest.raises(ShardirError, match="S to be from 1 to 64, but here it is 65"):
        step(words(2, 65))


def test_export_keeps_a_branch_as_a_guard_and_refuses_a_dim_that_cannot_vary():
    model = Sequence(lambda h: h.tanh() if h.shape[1] > 8 else h)
    step = Step(
        shardir.export(model, signal(2, 12), Mesh(dp=2), dynamic=[1]), state=model.state_dict()
    )
    assert_close(step(x := signal(2, 9)), model(x))
    with pytest.raises(ShardirError, match="needs S - 9 >= 0, but here S = 8"):
        step(signal(2, 8))
    with pytest.raises(
        ShardirError, match=r"test_dynamic_shapes.py:\d+: dynamic= lets dim 1 of batch vary"
    ):
        shardir.export(Sequence(by_position), signal(2, 4), Mesh(dp=2), dynamic=[1])


@pytest.mark.slow
def test_inductor_compiles_once(monkeypatch):
    from shardir.interop.private.kernels import SymbolicTrace

    compiled, compile_ = [], SymbolicTrace.compile
    monkeypatch.setattr(
        SymbolicTrace, "compile", lambda self: compiled.append(self) or compile_(self)
    )
    make_model = partial(Sequence, lambda h: h.softmax(1) * h.shape[1])
    step = train(make_model, signal, [(4, 26)], dynamic=[0, 1], backend="inductor")
    eager, count = eager_step(make_model), len(compiled)
    eager.model.load_state_dict(step.full_state_dict())
    for shape in [(6, 19), (9, 14), (4, 31)]:
        assert_same_steps(step, eager, partial(signal, *shape), [0])
    assert len(compiled) == count > 0


def test_cuda_graphs_keep_a_bounded_set_of_shapes(monkeypatch):
    """Under a mock, in which a replay computes nothing."""
    graphs = []
    cuda = {
        "CUDAGraph": lambda: graphs.append(mock.Mock()) or graphs[-1],
        "graph": mock.MagicMock(),
        "current_stream": mock.Mock(),
    }
    monkeypatch.setattr(cudagraphs, "obstacle", lambda *_: None)
    monkeypatch.setattr(replays, "MAX_SHAPES", 2)
    model = Sequence(torch.tanh)
    step = shardir.parallelize(model, signal(2, 4), Mesh(dp=1), dynamic=[1], backend="cudagraphs")
    with mock.patch.multiple(torch.cuda, **cuda):
        for length in [9, *[4, 5, 6] * 5]:
            step(signal(2, length))
    assert [graph.replay.call_count for graph in graphs] == [3, 3]
    assert cuda["graph"].call_args.kwargs["pool"] is graphs[0].pool()


def joined(parts, fills):
    longest = max(part[key].shape[1] for part in parts for key in fills)
    pad = lambda part, key: F.pad(part[key], (0, longest - part[key].shape[1]), value=fills[key])  # noqa: E731
    return {key: torch.cat([pad(part, key) for part in parts]) for key in fills}


def test_local_batches_of_different_lengths_are_padded_as_told():
    step, eager, pad = (
        parallel_step(Words, words, Mesh(dp=2)),
        eager_step(Words),
        {"ids": 3, "labels": -100},
    )
    for shapes in ([(2, 6), (2, 4)], [(1, 3), (3, 9)], [(2, 5), (0, 1)]):
        parts = [
            {key: value[:rows] for key, value in words(3, length).items()}
            for rows, length in shapes
        ]
        assert_close(step(parts, local=True, pad=pad), eager(joined(parts, pad)))
    assert_close(step.full_state_dict(), eager.full_state_dict())
    with pytest.raises(ShardirError, match="what to pad with, as in pad="):
        step([words(2, 6), words(2, 5)], local=True, pad={"ids": 0})


def test_local_batches_with_masks_give_each_row_its_own_loss():
    make_model = partial(seeded, lambda: ZOO["bert"][0]().eval())
    parts, model = [masked_text(2, 12), masked_text(2, 7)], make_model()
    step = shardir.parallelize(
        model, masked_text(4, 12), Mesh(dp=2), loss=lambda model, batch: model(**batch).loss
    )
    counts = [(part["labels"] != -100).sum() for part in parts]
    total = sum(
        make_model()(**part).loss * count for part, count in zip(parts, counts, strict=True)
    )
    assert_close(step(parts, local=True), total.detach() / sum(counts))


@pytest.mark.slow
def test_on_two_processes():
    assert script_on_processes("tests.test_dynamic_shapes", 2).count("all shapes passed") == 2


def on_real_processes():
    for mesh, options in [
        (Mesh(pp=2), dict(microbatches=3)),
        (Mesh(tp=2), dict(plan=PLAN, sequence_parallel=True)),
    ]:
        assert train(partial(Words, 0.2), words, PAIRS[1:6], mesh, **options).compiles == 2
    step, eager = train(Words, words, PAIRS[1:6], zero=3), eager_step(Words)
    eager.model.load_state_dict(step.full_state_dict())
    parts, pad = seeded(lambda: [words(2, 5), words(3, 8)]), {"ids": 0, "labels": -100}
    assert_close(
        step(parts[torch.distributed.get_rank()], local=True, pad=pad), eager(joined(parts, pad))
    )
    print("all shapes passed")


if __name__ == "__main__":
    on_real_processes()
