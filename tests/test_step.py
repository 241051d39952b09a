"""What `Step` and `parallelize` promise, on small models in the simulator."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, Program, ShardirError, Step
from tests.models import Weighted, Words, words
from tests.parity import (
    Eager,
    adamw,
    assert_close,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)

GRID = Mesh(dp=2, tp=2)


def pair(mesh=GRID, optimizer=sgd, model=Words, **options):
    options = {"plan": "megatron", **options}
    return parallel_step(model, words, mesh, optimizer, **options), eager_step(
        model, optimizer, **options
    )


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, dampening=0.5)


def two_groups(model):
    matrices, vectors = (
        [p for p in model.parameters() if (p.dim() > 1) == wide] for wide in (True, False)
    )
    return torch.optim.AdamW(
        [{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr=0.01, eps=1e-4
    )


def test_schedulers_drive_the_step():
    model = seeded(Words)
    optimizer, eager = two_groups(model), eager_step(Words, two_groups)
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(o, [0.05, 0.02], 6)
        for o in (optimizer, eager.optimizer)
    ]
    step = shardir.parallelize(model, words(), Mesh(dp=2), optimizer=optimizer)
    for turn in range(4):
        assert_same_steps(step, eager, words, [turn])
        with warnings.catch_warnings(action="error"):
            for scheduler in schedulers:
                scheduler.step()


def test_a_program_refuses_a_change_of_the_optimizers_structure():
    model = Words()
    program = shardir.export(model, words(), Mesh(dp=1), optimizer=(optimizer := sgd(model)))
    step = shardir.Step(program, state=model.state_dict(), optimizer=optimizer)
    optimizer.param_groups[0]["momentum"] = 0.9
    with pytest.raises(ShardirError, match="momentum left zero"):
        step(words())


@pytest.mark.parametrize("optimizer", [momentum, two_groups])
def test_training_carries_on_from_an_optimizers_state(optimizer):
    eager = eager_step(Words, optimizer)
    eager(words())
    model, warm = copy.deepcopy((eager.model, eager.optimizer))
    step = shardir.parallelize(model, words(), GRID, optimizer=warm, plan="megatron", zero=1)
    assert_same_steps(step, eager, words)


def test_the_step_takes_the_models_memory_and_keeps_its_objects():
    model = Words()
    model(**words()).backward()
    held, storages = (
        list(model.parameters()),
        [weakref.ref(p.untyped_storage()) for p in model.parameters()],
    )
    had_gradient = [p.grad is not None for p in held]
    step = shardir.parallelize(model, words(), Mesh(dp=2), optimizer=sgd(model))
    gc.collect()
    assert all(hasattr(tensor, "full_tensor") for tensor in model.state_dict().values())
    assert not any(storage() for storage in storages)
    assert [p.grad is not None for p in held] == had_gradient
    step(words())
    assert all(p is q and p.grad is None for p, q in zip(held, model.parameters(), strict=True))


def test_a_model_on_the_meta_device_is_refused():
    with pytest.raises(ShardirError, match="meta device"):
        shardir.parallelize(Words().to("meta"), words(), Mesh(dp=2))


@pytest.mark.parametrize(
    "bad", [{"plan": {"nothing": "colwise"}}, {"backend": "tvm"}, {"device": "tpu"}]
)
def test_a_failed_compile_leaves_the_model_as_it_was(bad):
    eager = eager_step(Words, adamw)
    eager(words())
    before = copy.deepcopy((eager.model.state_dict(), eager.optimizer.state_dict()["state"]))
    with pytest.raises(ShardirError):
        shardir.parallelize(eager.model, words(), GRID, optimizer=eager.optimizer, **bad)
    assert_close(
        (eager.model.state_dict(), eager.optimizer.state_dict()["state"]), before, rtol=0, atol=0
    )


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (GRID, {"plan": "auto", "clip_grad_norm": 0.5}),
        (GRID, {"zero": 3, "microbatches": 2, "lazy": True}),
        (Mesh(dp=2, pp=2), {"zero": 1, "microbatches": 2}),
    ],
)
def test_new_shapes_and_evaluate_share_the_state(mesh, options):
    step, eager = pair(mesh, adamw, **options)
    tensors = [step.local_state(rank) for rank in range(4)]
    for turn, shape in enumerate([(4, 6), (3, 5), (1, 9), (3, 5)]):
        assert_same_steps(step, eager, lambda shape=shape: words(*shape), [turn])
    ids = words(5)["ids"]
    assert_close(step.evaluate(ids), eager.model(ids))
    for rank, before in enumerate(tensors):
        assert all(tensor is before[name] for name, tensor in step.local_state(rank).items())


def test_evaluate_is_in_eval_mode_and_leaves_training_alone():
    losses, batch = [], words()
    for evaluates in (False, True):
        step, eager = pair(model=lambda: Words(dropout=0.5))
        if evaluates:
            assert_close(step.evaluate(batch), eager.model.eval()(**batch))
        losses.append([step(batch) for _ in range(2)])
    assert losses[0] == losses[1]


def test_a_new_shape_traces_the_model_as_it_is():
    model = seeded(lambda: Words(dropout=0.5))
    step = shardir.parallelize(model, words(), Mesh(dp=2), optimizer=sgd(model), rng="exact")
    model.eval()
    assert_same_steps(step, eager_step(lambda: Words(dropout=0.5).eval()), lambda: words(3))
    assert not model.training


def test_a_loss_may_hold_on_to_parameters():
    def build():
        model = seeded(Words)
        decayed = list(model.blocks.parameters())
        return (
            model,
            sgd(model),
            lambda model, batch: model(**batch) + sum(p.square().sum() for p in decayed),
        )

    model, optimizer, loss = build()
    step = shardir.parallelize(model, words(), Mesh(dp=2), optimizer=optimizer, loss=loss)
    assert_same_steps(step, Eager(*build()), lambda: words(3))


@pytest.mark.parametrize("counts", [(2, 2), (2, 1), (1, 3), (3, 0)])
def test_local_rows(counts):
    step, eager = pair(Mesh(dp=2, cp=2, ranks=[2, 0, 3, 1]))
    batch = words(sum(counts))
    parts = [{key: value.split(counts)[at] for key, value in batch.items()} for at in range(2)]
    assert_close(step(parts, local=True), eager(batch))
    assert_close(step.full_state_dict(), eager.full_state_dict())


def test_local_rows_that_do_not_fit_together():
    step, _ = pair(Mesh(dp=2))
    with pytest.raises(ShardirError, match=r"only in their number of rows.*\[2, 6\].*\[2, 5\]"):
        step([words(2, 6), words(2, 5)], local=True)
    with pytest.raises(ShardirError, match="a list of 2 batches"):
        step(words(), local=True)


def test_without_an_optimizer_the_step_returns_the_whole_output():
    model, ids = Words(), words(3)["ids"]
    expected = model(ids)
    step = shardir.parallelize(model, ids, GRID, plan="megatron")
    assert_close(step(ids), expected)
    assert step.grad_norm is None


def test_a_parsed_program_has_one_shape_and_needs_its_state():
    eager = eager_step(Words, adamw)
    program = Program.parse(
        str(shardir.export(eager.model, words(), GRID, optimizer=eager.optimizer))
    )
    text = str(program)
    with pytest.raises(ShardirError, match="pass state="):
        Step(program)
    step = Step(program, state=eager.model.state_dict())
    assert str(program) == text
    assert_same_steps(step, eager, words)
    with pytest.raises(ShardirError, match=r"int64\[3, 6\].*one shape.*int64\[4, 6\]"):
        step(words(3))
    with pytest.raises(ShardirError, match="one mode"):
        step.evaluate(words())


def test_given_state_overrides_the_recorded_initializers():
    with shardir.lazy_init():
        lazy = Words()
    eager, optimizer = eager_step(Words), sgd(lazy)
    step = Step(
        shardir.export(lazy, words(), GRID, optimizer=optimizer),
        state=eager.model.state_dict(),
        optimizer=optimizer,
    )
    optimizer.param_groups[0]["lr"] = eager.optimizer.param_groups[0]["lr"] = 0.5
    assert_same_steps(step, eager, words)


def test_a_main_program_takes_and_returns_whole_tensors():
    text = """
    dist.mesh @m = <x = 2>
    func.func @main(%a: !dist.tensor<5x3xf32, @m, [_, x]>, %b: tensor<3x2xf32>) -> (tensor<5x2xf32>, tensor<5x3xf32>) {
      %c = aten.mm(%a, %b) : tensor<5x2xf32>
      %d = aten.relu(%a) : tensor<5x3xf32>
      func.return %c, %d : tensor<5x2xf32>, tensor<5x3xf32>
    }"""
    step, a, b = Step(Program.parse(text)), torch.randn(5, 3), torch.randn(3, 2)
    assert_close(step(a, b), (a @ b, a.relu()))
    with pytest.raises(ShardirError, match=r"takes \(float32\[5, 3\], float32\[3, 2\]\)"):
        step(a)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("shift"), "missing 'shift'"),
        (lambda state: state.update(extra=torch.ones(1)), "unexpected 'extra'"),
        (lambda state: state.update(gain=torch.ones(3)), r"'gain' has the shape \[3\]"),
        (lambda state: state.update(gain=[1.0]), "'gain' is not one"),
        (lambda state: state.update(gain=state["gain"].to("meta")), "no values for 'gain'"),
        (
            lambda state: state.update({"head.weight": state["head.weight"] + 1}),
            "tied in the model, but differ",
        ),
    ],
)
def test_a_bad_state_dict_changes_nothing(change, message, shared_step):
    before, state = shared_step.full_state_dict(), dict(Words().state_dict())
    change(state)
    with pytest.raises(ShardirError, match=message):
        shared_step.load_state_dict(state)
    assert_close(shared_step.full_state_dict(), before, rtol=0, atol=0)


@pytest.fixture(scope="module")
def shared_step():
    return pair()[0]


def test_full_state_dict_gives_copies_and_keeps_ties(shared_step):
    state = shared_step.full_state_dict()
    assert state["head.weight"] is state["embed.weight"]
    state["shift"].zero_()
    assert shared_step.full_state_dict()["shift"].all()


def test_loading_refreshes_the_masters():
    model, ones = Weighted(w=[0.0, 0.0]), torch.ones(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    step = shardir.parallelize(
        model, ones, Mesh(dp=2), optimizer=optimizer, precision="bf16", zero=1
    )
    step.load_state_dict({"w": ones})
    assert step(ones) == 2
    assert step.full_state_dict()["w"].tolist() == step.local_state(1)["w"].tolist() == [1, 1]


def test_a_split_weight_has_split_masters_and_moments():
    model, x = nn.Linear(4, 8, bias=False), torch.ones(2, 4)
    options = {
        "plan": {"weight": "[m, _]"},
        "precision": "bf16",
        "loss": lambda model, x: model(x).sum(),
    }
    step = shardir.parallelize(model, x, Mesh(m=2), optimizer=adamw(model), **options)
    step(x)
    for rank in range(2):
        shards = {name: tensor for name, tensor in step.local_state(rank).items() if tensor.dim()}
        assert shards.keys() == {"weight", "weight.master", "weight.exp_avg", "weight.exp_avg_sq"}
        assert all(
            t.shape == (4, 4) and t.untyped_storage().nbytes() == t.nbytes for t in shards.values()
        )


def test_frozen_and_unused_parameters_do_not_decay():
    def model():
        return nn.ModuleDict({"used": Words(), "unused": nn.Linear(3, 3)})

    step, eager = pair(GRID, adamw, model, loss=lambda model, batch: model.used(**batch), zero=2)
    assert_same_steps(step, eager, words)
    for name in ("unused.weight", "used.gain"):
        assert torch.equal(step.full_state_dict()[name], seeded(model).state_dict()[name])


def test_the_gradient_norm_counts_split_and_replicated_weights_once():
    def loss(model, x):
        return (model.a * torch.tensor([3.0, 4.0])).sum() + (model.b * 12 * x).sum()

    model, x = Weighted(a=[0.0, 0.0], b=[0.0]), torch.ones(1)
    step = shardir.parallelize(
        model, x, Mesh(m=2), optimizer=sgd(model), loss=loss, plan={"a": "[m]"}, clip_grad_norm=1
    )
    step(x)
    assert step.grad_norm == 13


def test_accumulation_is_not_rescaled():
    model, x = Weighted(w=0.0), torch.ones(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    step = shardir.parallelize(
        model, x, Mesh(dp=1), optimizer=optimizer, loss=lambda m, x: (m.w * x).sum(), microbatches=2
    )
    step(x)
    assert step.full_state_dict()["w"] == -2


def test_a_long_compile_shows_progress(monkeypatch, capsys):
    from shardir.support import progress

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.001)
    pair(Mesh(dp=1))
    assert "shardir: tracing the model (" in capsys.readouterr().err
