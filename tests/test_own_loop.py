"""With `distribute`, a loop that was written for one device gives what it gave there."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardir
from shardir import Mesh, ShardirError
from shardir.eager.live import unreduced
from shardir.session.own_loop.distribution import session_of
from tests.launcher import on_ranks
from tests.loops import PLAN, adam, batch, plain
from tests.models import llama
from tests.parity import assert_close, seeded
from tests.zoo import text


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(6, 10), nn.Dropout(0.2), nn.Linear(10, 3)

    def forward(self, x, y=None):
        logits = self.down(self.drop(self.up(x).tanh()))
        return (
            {"logits": logits}
            if y is None
            else {"loss": functional.cross_entropy(logits, y), "logits": logits}
        )


def compare(loop, mesh=None, make_model=Classifier, **options):
    """`loop(model)` is a generator of the values that must match. Returns the distributed model."""
    mesh = mesh or Mesh(dp=2, tp=2)
    options = {"rng": "exact"} | ({"plan": PLAN} if mesh.has("tp") else {}) | options
    eager, model = seeded(make_model), shardir.distribute(seeded(make_model), mesh, **options)
    expected, actual = (
        seeded(lambda m=m: [*map(plain, loop(m)), *map(plain, m.state_dict().values())])
        for m in (eager, model)
    )
    assert len(actual) == len(expected)
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, f"value {index} of {len(expected)}")
    return model


def plain_loop(model):
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for turn, rows in enumerate((8, 8, 8, 6, 7)):
        loss = model(*batch(turn, rows))["loss"]
        optimizer.zero_grad()
        loss.backward()
        yield from (loss, model.up.weight.grad, nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        yield model.eval()(batch(9)[0])["logits"]


def accumulation(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for turn in range(6):
        loss = model(*batch(turn))["loss"]
        loss /= 3
        loss.backward()
        if turn % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def loss_outside(model):
    optimizer = torch.optim.RMSprop(model.parameters(), eps=1e-3)
    for turn in range(2):
        x, y = batch(turn)
        loss = functional.cross_entropy(model(x)["logits"] / 2, y, label_smoothing=0.1)
        (loss + 0.01 * model.up.weight.square().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def other_outputs_than_the_loss(model):
    for turn in range(2):
        output = model(*batch(turn))
        (output["loss"] + output["logits"].square().mean()).backward(retain_graph=True)
        output["logits"].sum().backward()
        yield model.up.weight.grad


def two_calls_in_one_loss(model):
    x = batch(0)[0].requires_grad_()
    first, second = model(x)["logits"], model(batch(1)[0] + x)["logits"]
    second /= 2
    (first - second).sigmoid().mean().backward()
    yield from (x.grad, model.down.bias.grad)


def scaled(model):
    optimizer, scaler = adam(model), torch.amp.GradScaler("cpu", init_scale=1024.0)
    for turn, factor in enumerate((1, torch.inf, 1)):
        scaler.scale(model(*batch(turn))["loss"] * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield scaler.get_scale()


def closure(model):
    optimizer = torch.optim.LBFGS(model.eval().parameters(), max_iter=2)

    def evaluate():
        optimizer.zero_grad()
        (loss := model(*batch(0))["loss"]).backward()
        return loss

    yield optimizer.step(evaluate)


def frozen_copy(model):
    reference, optimizer = copy.deepcopy(model).eval().requires_grad_(False), adam(model)
    for turn in range(2):
        x = batch(turn)[0]
        (loss := (model(x)["logits"] - reference(x)["logits"] + 1).square().mean()).backward()
        optimizer.step()
        yield loss


def with_values(loop):
    return lambda model: loop(model) or ()


LOOPS = [
    plain_loop,
    accumulation,
    loss_outside,
    other_outputs_than_the_loss,
    two_calls_in_one_loss,
    scaled,
]


@pytest.mark.parametrize("loop", [*LOOPS, closure, frozen_copy])
def test_a_loop_matches_eager(loop):
    compare(with_values(loop), zero=1)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_matches_eager_on_stages(loop):
    compare(with_values(loop), Mesh(dp=2, pp=2), microbatches=2, zero=[0, 3][LOOPS.index(loop) % 2])


def test_batch_norm_and_recomputation():
    def make_model():
        model = Classifier()
        model.drop = nn.Sequential(nn.BatchNorm1d(10), nn.Dropout(0.2))
        return model

    compare(other_outputs_than_the_loss, make_model=make_model, zero=3, recompute=["drop"])


def test_a_language_model_leaves_its_logits_split():
    def loop(model):
        optimizer = adam(model)
        for turn in range(3):
            inputs = seeded(text, turn)
            output = model(**inputs) if turn else model(inputs["input_ids"])
            loss = (
                output.loss
                if turn
                else functional.cross_entropy(
                    output.logits.flatten(0, 1), inputs["input_ids"].flatten()
                )
            )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            sizes.append(getattr(output.logits, "to_local", output.logits.detach)().numel())
            yield loss

    sizes = []
    compare(loop, make_model=lambda: llama(num_hidden_layers=1), plan="megatron")
    assert 2 * sizes[-1] <= sizes[0]


def test_accumulated_gradients_are_reduced_once(monkeypatch):
    reductions, reshard_all = [], unreduced.reshard_all
    monkeypatch.setattr(
        unreduced,
        "reshard_all",
        lambda *args: reductions.append(len(args[0])) or reshard_all(*args),
    )
    model = compare(with_values(accumulation), Mesh(dp=2))
    assert reductions == [4, 4]
    assert session_of(model).programs.compiles == 1


def test_a_forward_pass_that_reads_values_runs_op_by_op(caplog):
    class Branching(Classifier):
        def forward(self, x, y=None):
            return super().forward(x * 2 if x.sum().item() > 0 else x, y)

    with caplog.at_level(logging.WARNING, "shardir"):
        compare(plain_loop, make_model=Branching, zero=3)
    assert caplog.text.count("op by op") == 1 and "test_own_loop.py" in caplog.text


def train(model, optimizer, turns):
    for turn in turns:
        optimizer.zero_grad()
        model(*batch(turn))["loss"].backward()
        optimizer.step()


def resume_on_another_mesh(folder, make_optimizer, first, second, **options):
    eager = seeded(Classifier).eval()
    train(eager, make_optimizer(eager), range(4))
    model = seeded(Classifier).eval()
    optimizer = make_optimizer(model)
    train(shardir.distribute(model, first, zero=1), optimizer, range(2))
    shardir.save(folder, model, optimizer, extras={"turn": 2})
    with shardir.lazy_init():
        model = Classifier().eval()
    optimizer = make_optimizer(shardir.distribute(model, second, **options))
    train(model, optimizer, range(shardir.load(folder, model, optimizer)["turn"], 4))
    assert_close(
        {name: plain(value) for name, value in model.state_dict().items()}, dict(eager.state_dict())
    )


@pytest.mark.parametrize(
    "make_optimizer", [adam, lambda model: torch.optim.Adafactor(model.parameters())]
)
def test_a_loop_resumes_on_another_mesh(tmp_path, make_optimizer):
    resume_on_another_mesh(
        tmp_path, make_optimizer, Mesh(dp=2), Mesh(dp=2, tp=2), zero=3, plan=PLAN
    )


def test_a_step_and_a_loop_share_their_checkpoints(tmp_path):
    model, other = seeded(Classifier).eval(), seeded(Classifier, 1).eval()
    train(
        shardir.distribute(model, Mesh(dp=2), precision="bf16"), optimizer := adam(model), range(2)
    )
    shardir.save(tmp_path, model, optimizer)
    step = shardir.parallelize(
        other, batch(0), Mesh(dp=2), optimizer=adam(other), precision="bf16", zero=1
    )
    step.load(tmp_path)
    step(batch(2))
    train(model, optimizer, [2])
    assert_close(plain(model.up.weight), plain(other.up.weight))


def test_a_weight_that_changes_before_backward_is_an_error():
    model = shardir.distribute(Classifier(), Mesh(dp=2))
    first, second = (model(*batch(turn))["loss"] for turn in range(2))
    first.backward()
    adam(model).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()


def test_bad_requests_name_the_way_out():
    with pytest.raises(ShardirError, match="clip_grad_norm_"):
        shardir.distribute(Classifier(), Mesh(dp=2), clip_grad_norm=1.0)
    with pytest.raises(ShardirError, match="distributed already"):
        shardir.distribute(shardir.distribute(Classifier(), Mesh(dp=2)), Mesh(dp=2))
    with pytest.raises(ShardirError, match=r"expected a model from shardir\.distribute"):
        shardir.save("nowhere", Classifier())


def on_two_processes(rank, folder):
    for loop, mesh in zip(
        LOOPS, [Mesh(dp=2), Mesh(dp=2), Mesh(tp=2), Mesh(dp=2), Mesh(tp=2), Mesh(pp=2)], strict=True
    ):
        compare(with_values(loop), mesh)
    compare(plain_loop, Mesh(dp=2), zero=3)
    resume_on_another_mesh(folder, adam, Mesh(dp=2), Mesh(pp=2), microbatches=2)
    eager, model = (
        seeded(Classifier).eval(),
        shardir.distribute(seeded(Classifier).eval(), Mesh(dp=2), local=True),
    )
    model(*(part.split([5, 3])[rank] for part in batch(0)))["loss"].backward()
    eager(*batch(0))["loss"].backward()
    assert_close(plain(model.up.weight.grad), eager.up.weight.grad)


def test_on_real_processes(tmp_path):
    on_ranks(on_two_processes, tmp_path)
