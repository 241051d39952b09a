"""Loops that change something between steps get eager PyTorch's losses and weights."""

import copy
import itertools
import logging
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import shardir
from shardir import Mesh, ShardirError, ShardirWarning
from shardir.session import program_cache
from tests.launcher import on_ranks
from tests.loops import PLAN, Net, Run, adam, batch, compare

SCALE = 1.0


def float_attribute(run):
    run.start()
    for rows in (8, 8, 5):
        run.model.temperature /= 2
        run.train(make_batch=lambda turn, rows=rows: batch(turn, rows))


def buffers_filled(run):
    run.start()
    for value in (0.5, 2.0, 3.0):
        run.train()
        run.model.gain.fill_(value)
        run.model.shift[1] = value
    run.train()


def buffers_replaced(run):
    run.start()
    for value in (0.5, 2.0):
        run.train()
        run.model.gain, run.model.shift = torch.tensor(value), torch.tensor([value, 0, 1])
    run.train()


def tensor_in_closure(run):
    weight = torch.tensor(1.0)
    run.start(loss=lambda model, batch: model(*batch) * weight)
    for value in (0.5, 2.0):
        run.train()
        weight.fill_(value)
    run.train()
    weight = torch.tensor(3.0)
    run.train()


def tensor_read_by_python(run):
    switch = torch.tensor(0)
    run.start(loss=lambda model, batch: model(*batch) * (2 if switch.item() else 1))
    for _ in range(3):
        run.train()
        switch.copy_(1 - switch)


def global_variable(run):
    global SCALE
    SCALE = 1.0
    run.start(loss=lambda model, batch: model(*batch) * SCALE)
    run.train()
    SCALE = 3.0
    run.train()


def objects_in_closure(run):
    config = types.SimpleNamespace(weights={"main": [1.0]}, table=np.ones(2))
    run.start(
        loss=lambda model, batch: model(*batch) * config.weights["main"][0] * float(config.table[1])
    )
    run.train()
    config.weights["main"][0] = 2.0
    run.train()
    config.table[1] = 0.25
    run.train()


def unfreezing(run):
    run.model.up.requires_grad_(False)
    run.start()
    run.train(2)
    run.model.up.requires_grad_(True)
    run.train(2)
    run.model.down.requires_grad_(False)
    run.train(2)


def new_group(run):
    run.start(torch.optim.SGD(run.model.down.parameters(), lr=0.1, momentum=0.9))
    run.train(2)
    run.optimizer.add_param_group({"params": run.model.up.parameters(), "lr": 0.05})
    run.train(2)


def momentum_begins(run):
    run.start(torch.optim.SGD(run.model.parameters(), lr=0.1))
    run.train(2)
    run.optimizer.param_groups[0]["momentum"] = 0.9
    run.train(2)


def weights_written(run):
    run.start()
    run.train()
    with torch.no_grad():
        run.model.up.weight.mul_(0.5)
        run.model.down.weight[1].zero_()
        run.model.up.weight[:, 2:4] += 1
    run.train()
    run.model.up.bias.data.clamp_(-0.1, 0.1)
    run.model.down.weight.data = run.model.down.weight.data * 2
    run.train()
    torch.manual_seed(7)
    run.model.down.reset_parameters()
    run.train()


def average_by_hand(run):
    averages = [torch.zeros_like(parameter) for parameter in run.model.parameters()]
    run.start()
    for _ in range(3):
        run.train()
        with torch.no_grad():
            for average, parameter in zip(averages, run.model.parameters(), strict=True):
                average.mul_(0.9).add_(parameter, alpha=0.1)
    run.see(*averages)


def averaged_model(run):
    run.start()
    averages = [
        AveragedModel(run.model),
        AveragedModel(run.model, multi_avg_fn=get_ema_multi_avg_fn(0.5)),
    ]
    for _ in range(3):
        run.train()
        for average in averages:
            average.update_parameters(run.model)
    with torch.no_grad():
        run.see(*(average(*batch(0)) for average in averages))


def teacher_that_follows(run):
    def loss(model, batch):
        return model(*batch) + (model.up(batch[0]) - teacher.up(batch[0])).square().mean()

    teacher = Net().requires_grad_(False)
    run.start(loss=loss)
    run.train()
    teacher = copy.deepcopy(run.model).requires_grad_(False)
    for _ in range(3):
        run.train()
        with torch.no_grad():
            torch._foreach_lerp_(list(teacher.parameters()), list(run.model.parameters()), 0.3)


def states_restored(run):
    run.start()
    assert not run.optimizer.state_dict()["state"]
    run.train(2)
    weights, state = copy.deepcopy((run.model.state_dict(), run.optimizer.state_dict()))
    run.see(*(value for entries in state["state"].values() for value in entries.values()))
    run.train(2)
    run.model.load_state_dict(weights)
    run.optimizer.load_state_dict(state)
    run.train(2)
    run.optimizer.state.clear()
    run.train()
    run.optimizer.state[run.model.up.weight]["exp_avg"].zero_()
    run.train()


def hooks(run):
    run.start()
    run.train()
    with run.model.norm.register_forward_hook(lambda module, args, output: output * 2):
        run.train()
    with run.model.up.weight.register_hook(lambda gradient: gradient * 0):
        run.train()
    run.train()


def new_head(run):
    run.start()
    run.train()
    torch.manual_seed(3)
    run.model.down = nn.Sequential(nn.Linear(10, 4), nn.Linear(4, 3))
    run.optimizer.param_groups[0]["params"][-2:] = []
    run.optimizer.add_param_group({"params": run.model.down.parameters()})
    run.train(2)


def pruning(run):
    run.start()
    run.train()
    prune.l1_unstructured(run.model.norm, "weight", 0.3)
    run.train(2)
    run.see(run.model.norm.weight)
    prune.remove(run.model.norm, "weight")
    run.train(2)


def parametrization(run):
    run.start()
    run.train()
    parametrize.register_parametrization(run.model.norm, "weight", nn.Softplus())
    run.train(2)


def loss_that_keeps_a_history(run):
    history = []

    def loss(model, batch):
        history.append((value := model(*batch)).detach())
        return value

    run.start(loss=loss)
    run.train(5)
    run.see(*history)


LOOPS = [
    *[
        float_attribute,
        buffers_filled,
        buffers_replaced,
        tensor_in_closure,
        tensor_read_by_python,
        global_variable,
    ],
    *[
        objects_in_closure,
        unfreezing,
        new_group,
        momentum_begins,
        weights_written,
        average_by_hand,
        averaged_model,
    ],
    *[
        teacher_that_follows,
        states_restored,
        hooks,
        pruning,
        parametrization,
        loss_that_keeps_a_history,
    ],
]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_change_takes_effect(loop):
    compare(loop, zero=3)


@pytest.mark.sampled(count=6)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_change_takes_effect_on_stages(loop):
    compare(loop, mesh=Mesh(dp=2, pp=2), zero=1, microbatches=2)


def test_a_module_can_be_replaced():
    compare(new_head, mesh=Mesh(dp=2), zero=3)


def on_two_processes(rank):
    for loop in (
        buffers_filled,
        tensor_in_closure,
        unfreezing,
        weights_written,
        averaged_model,
        states_restored,
    ):
        compare(loop, mesh=Mesh(dp=2), zero=3)
    for loop in (new_group, teacher_that_follows, pruning, loss_that_keeps_a_history):
        compare(loop, mesh=Mesh(pp=2), microbatches=2)


def changes_on_one_rank(rank):
    weight = torch.ones(())
    changes = {
        "trace of the model": lambda model: setattr(model, "temperature", 1.0),
        "writes to 'up.weight'": lambda model: model.up.weight.data.mul_(2),
        "checksum of loss.weight": lambda model: weight.add_(1),
        "taking in replaced tensors": lambda model: setattr(model, "gain", torch.ones(())),
    }
    for message, change in changes.items():
        run = Run(Net(), Mesh(dp=2))
        run.start(loss=lambda model, batch: model(*batch) * weight)
        run.train()
        if rank == 0:
            change(run.model)
        with pytest.raises(ShardirError, match=message):
            run.train()
        weight.fill_(1)


@pytest.mark.parametrize(
    "scenario", [pytest.param(on_two_processes, marks=pytest.mark.slow), changes_on_one_rank]
)
def test_on_real_processes(scenario):
    on_ranks(scenario)


def test_modes_switch_dropout_and_batch_norm():
    def make_model():
        model = Net()
        model.norm = nn.Sequential(nn.BatchNorm1d(10), nn.Dropout(0.3))
        return model

    def loop(run):
        run.start()
        for training in (True, False, True, False):
            run.model.train(training)
            run.train()

    assert compare(loop, make_model, plan=PLAN).step.compiles == 2


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads = (
            nn.Linear(6, 6),
            nn.ModuleDict({"a": nn.Linear(6, 3), "b": nn.Linear(6, 3)}),
        )
        self.counter = types.SimpleNamespace(calls=0)

    def forward(self, x, y, task=None):
        if task is None:
            self.counter.calls += 1
            task = "ab"[self.counter.calls % 2]
        return nn.functional.cross_entropy(self.heads[task](self.body(x).tanh()), y)


def test_the_batch_picks_a_head():
    def loop(run):
        run.start(example=(*batch(0), "a"))
        run.train(5, lambda turn: (*batch(turn), "ab"[turn % 2]))

    assert compare(loop, Heads, zero=2).step.compiles == 2


def test_a_forward_pass_that_counts_its_calls_runs_once_a_step(caplog):
    def loop(run):
        run.start()
        run.train(9)
        run.see(run.model.counter.calls)

    with caplog.at_level(logging.WARNING, "shardir"):
        assert compare(loop, Heads, dynamic=False).step.compiles == 2
    assert caplog.text.count("model.counter.calls keeps changing") == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_gives_no_warning():
    def make_model():
        model = Net()
        nn.utils.weight_norm(model.up)
        return model

    def loop(run):
        run.start()
        run.train(3)
        run.see(run.model.up.weight)

    assert compare(loop, make_model).step.compiles == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", ShardirWarning)
        shardir.export(make_model(), batch(0), Mesh(dp=2))


def started(loss=None, **options):
    run = Run(Net(), Mesh(dp=2), **options)
    run.start(loss=loss)
    return run


def test_a_validation_loop_is_sent_to_evaluate():
    run = started()
    with torch.no_grad(), pytest.raises(ShardirError, match=r"step\.evaluate"):
        run.train()


def test_compiling_again_and_again_warns_once_and_keeps_few_programs(monkeypatch):
    def loop(run):
        run.start(loss=lambda model, batch: model(*batch) * len(model.name))
        for length in (*range(2, 10), 2):
            run.model.name = "x" * length
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                run.train()
            messages.extend(str(warning.message) for warning in caught)

    def make_model():
        model = Net()
        model.name = "x"
        return model

    messages = []
    monkeypatch.setattr(program_cache, "MAX_PROGRAMS", 3)
    assert compare(loop, make_model, Mesh(dp=1)).step.compiles == 10
    assert len(messages) == 1 and "model.name" in messages[0]


def test_an_attribute_with_a_computed_name_is_followed():
    def loop(run):
        run.model.scale0 = 1.0
        run.start(
            loss=lambda model, batch: model(*batch) * getattr(model, f"scale{batch[0].ndim - 2}")
        )
        for scale in (1.0, 1.0, 1.0, 1.0, 2.0, 3.0):
            run.model.scale0 = scale
            run.train()

    compare(loop, mesh=Mesh(dp=1))


def test_what_cannot_be_followed_is_refused():
    scales = itertools.count(1)
    with pytest.raises(ShardirError, match="iterator"):
        started(lambda model, batch: model(*batch) * next(scales))
    model = Net()
    row = model.up.weight.detach()[0]
    with pytest.raises(ShardirError, match=r"view of 'up\.weight'"):
        shardir.parallelize(
            model, batch(0), Mesh(dp=2), optimizer=adam(model), loss=lambda m, b: m(*b) + row.sum()
        )


def test_a_large_teacher_stays_out_of_the_program():
    teacher = nn.Linear(6, 1 << 19).requires_grad_(False)

    def loop(run):
        run.start(loss=lambda model, batch: model(*batch) * teacher(batch[0]).square().mean())
        run.train(2)

    assert len(str(compare(loop, mesh=Mesh(dp=2)).step.program)) < 100_000


def test_a_program_with_small_captured_tensors_runs_without_its_model():
    weight = torch.tensor(0.5)
    run = started(lambda model, batch: model(*batch) * weight)
    alone = shardir.Step(
        shardir.Program.parse(str(run.step.program)), state=run.step.full_state_dict()
    )
    assert alone(batch(1)) == run.step(batch(1))


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_checkpoints_follow_the_state_as_it_grows(tmp_path, precision):
    def frozen_run(mesh, **options):
        torch.manual_seed(0)
        run = Run(Net(), mesh, precision=precision, **options)
        run.model.up.requires_grad_(False)
        run.start()
        return run

    first, second = frozen_run(Mesh(dp=2), zero=1), frozen_run(Mesh(dp=2), zero=3)
    first.train()
    first.model.up.requires_grad_(True)
    first.train(2)
    first.step.save(tmp_path)
    second.step.load(tmp_path)
    assert second.optimizer.state[second.model.up.weight]["step"] == 2
    second.model.up.requires_grad_(True)
    for run in (first, second):
        run.step(batch(9))
    torch.testing.assert_close(second.step.full_state_dict(), first.step.full_state_dict())
