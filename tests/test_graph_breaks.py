"""Where a module cannot be traced, its Python runs and its submodules are compiled."""

import copy
import gc
import logging
import pickle
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardir
from benchmarks.race import weighed
from shardir import Mesh, ShardirError
from shardir.dialects.module import body_ops
from shardir.session.own_loop.distribution import loop_of, session_of
from shardir.support.errors import MemoryLimitError
from tests.launcher import on_ranks
from tests.loops import adam, plain
from tests.parity import assert_close, seeded
from tests.test_assertions import OwnError, assert_a_bad_batch_does_no_harm, by_raise
from tests.test_own_loop import compare
from tests.test_vision_language import training as vision_training
from tests.vision_language import COUNTS, qwen, qwen_batch
from tests.zoo import ZOO, text

PLAN = {"*.up": "colwise", "*.down": "rowwise"}


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.up, self.drop = nn.Linear(width, 8 * width), nn.Dropout(dropout)
        self.down = nn.Linear(8 * width, width)

    def forward(self, x):
        return x + self.down(self.drop(self.up(x).tanh()))


class Selecting(nn.Module):
    """Keeps the rows that its data picks, so no trace can stand for it."""

    def __init__(self, layers=3, width=4, dropout=0.0, call=lambda block, x: block(x)):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.head, self.call = nn.Linear(width, 2), call

    def forward(self, x):
        x = x[x[:, 0] > x[:, 0].min()]
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x).square().mean()


def rows(turn, count=9, width=4):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(turn))


def training(model):
    optimizer = adam(model)
    for turn, count in enumerate((9, 7, 12)):
        (loss := model(rows(turn, count))).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def programs_of(model):
    return [each.module for each in session_of(model).programs._programs.values()]


def test_repeated_parts_share_a_compile_and_the_report_shows_them(caplog):
    with caplog.at_level(logging.WARNING, "shardir.remarks"):
        model = compare(training, make_model=Selecting, plan=PLAN, zero=3)
    assert len(re.findall(r"test_graph_breaks.py:\d+: remark: .*are compiled", caplog.text)) == 1
    report = shardir.report_of(model)
    assert re.search(r"\(the model\) +Python +test_graph_breaks.py:\d+", report)
    assert re.search(r"blocks\.\{[01]-2\} +program", report) and "all_gather" in report.programs[0]
    assert model.blocks[2].up.weight.to_local().numel() == 4 * 32 // 4
    deeper = compare(training, make_model=lambda: Selecting(layers=5), plan=PLAN, zero=3)
    assert session_of(deeper).compiles == session_of(model).compiles


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "mark"),
    [
        (dict(tiles=2), "dist.tiles"),
        (dict(recompute="blocks.*"), "aten.tanh"),
        (dict(plan="megatron", mesh=Mesh(tp=2)), "dist.all_reduce"),
    ],
    ids=["tiles", "recompute", "megatron"],
)
def test_options_reach_the_parts(options, mark):
    def marks(**options):
        model = compare(training, **{"mesh": Mesh(dp=1), "make_model": Selecting} | options)
        return sum(op.name == mark for each in programs_of(model) for op in body_ops(each))

    assert marks(**options) > marks()


@pytest.mark.slow
def test_a_mesh_that_is_left_out():
    model = shardir.distribute(seeded(Selecting))
    assert_close(list(map(plain, training(model))), list(map(plain, training(seeded(Selecting)))))


def test_what_no_part_can_honour_is_refused():
    with pytest.raises(ShardirError, match=r"breaks.py:\d+: .*microbatches= cannot"):
        shardir.distribute(Selecting(), Mesh(dp=2), microbatches=2)(rows(0))
    with pytest.raises(ShardirError, match=r"breaks.py:\d+: 0 would .*recompute= cannot"):
        shardir.distribute(nn.Sequential(Selecting()), Mesh(dp=2), recompute="0")(rows(0))
    with pytest.raises(ShardirError, match="tiles= cannot"):
        shardir.distribute(Reading(), Mesh(dp=2), tiles=2)(rows(0))


class Reading(nn.Module):
    """Calls none of its submodules."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return x @ self.layer.weight * x.max().item()


def in_place(block, x):
    x = x.clone()
    x += block.requires_grad_(False).down(x.repeat(1, 8))
    y = x.repeat(1, 8)
    y *= block.down(y).detach().mean()
    return x + y[:, :4]


def with_slope(block, x):
    x = x if x.requires_grad else x.requires_grad_()
    y = block(block(x))
    return y + torch.autograd.grad(y.square().sum(), x, create_graph=True)[0] / 10


CALLS = {
    "checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "reentrant": lambda block, x: checkpoint(block, x.requires_grad_(), use_reentrant=True),
    "twice": lambda block, x: block(block(x)),
    "in place": in_place,
    "second order": with_slope,
}


@pytest.mark.sampled(count=2, keep=["checkpoint", "second order"])
@pytest.mark.parametrize("name", CALLS)
def test_python_may_do_with_a_part_what_it_does_in_eager(name):
    dropout = 0.2 if name == "twice" else 0.0
    model = compare(training, Mesh(dp=2), lambda: Selecting(1, 4, dropout, CALLS[name]), zero=3)
    assert re.search(r"blocks\S+ +program", shardir.report_of(model))


class Part(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.layer, self.run = nn.Linear(4, 4), run
        self.register_buffer("count", torch.ones(4))

    def forward(self, x):
        return self.run(self, x)


def around(run, call):
    """A model whose Python does `call(part, x)`, with a part that does `run(part, x)`."""
    model = Selecting(0, call=call)
    model.blocks.append(Part(run))
    return model


def writing_to_the_first(part, x):
    x = x + 1
    first, second = part(x)
    first += 1
    return x + second + part.count


ALIASES = {
    "argument": lambda part, x: (x, part.layer(2 * x)),
    "view of an argument": lambda part, x: (x[:, :2], part.layer(2 * x)),
    "view of an output": lambda part, x: ((y := part.layer(2 * x))[:, :2], y),
    "buffer": lambda part, x: (part.count, part.layer(2 * x)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ALIASES)
def test_a_write_to_an_output_reaches_what_shares_its_memory(name):
    model = compare(training, Mesh(dp=2), lambda: around(ALIASES[name], writing_to_the_first))
    how = "program" if name == "argument" else r"Python +test_graph_breaks.py:\d+"
    assert re.search(rf"blocks\.0 +{how}", shardir.report_of(model))


@pytest.mark.slow
def test_the_python_can_catch_what_a_part_raises():
    def checking(part, x):
        part.count += 1
        if x.abs().max() > 0:
            raise OwnError
        return part.layer(x)

    def catching(part, x):
        try:
            return part(x)
        except OwnError:
            return part.layer(x) * part.count

    compare(training, Mesh(dp=2), lambda: around(checking, catching))


@pytest.mark.slow
def test_a_failed_check_in_a_part_does_no_harm():
    def checking(part, x):
        by_raise(x)
        return part.layer(x)

    def loop(model):
        with pytest.raises(ValueError, match="too large"):
            model(rows(0) * 1e4)
        yield from training(model)

    model = compare(loop, Mesh(dp=2), lambda: around(checking, nn.Module.__call__), zero=3)
    assert re.search(r"blocks\.0 +program", shardir.report_of(model))


def test_a_second_order_gradient_through_dropout_is_refused():
    model = shardir.distribute(Selecting(1, dropout=0.5, call=with_slope), Mesh(dp=2))
    with pytest.raises(ShardirError, match=r"create_graph=True .* draws random numbers"):
        model(rows(0))


@pytest.mark.slow
def test_hooks_changes_and_copies_see_the_model_as_it_is():
    def loop(model):
        seen = []
        model.blocks[0].register_forward_hook(lambda _, x, y: seen.append(y.max().item()))
        yield model(rows(0))
        model.blocks[1].up.weight = model.blocks[0].up.weight
        model.blocks[2].forward = lambda x: 2 * Block.forward(model.blocks[2], x)
        yield from training(model)
        yield from seen

    compare(loop, Mesh(dp=2), Selecting)
    model = shardir.distribute(seeded(lambda: Selecting(call=nn.Module.__call__)), Mesh(dp=2))
    expected = plain(model(rows(0)))
    assert_close(plain(copy.deepcopy(model)(rows(0))), expected)
    assert_close(plain(pickle.loads(pickle.dumps(model))(rows(0))), expected)


@pytest.mark.slow
def test_a_broken_model_still_collects_its_layers_outputs():
    def make_model():
        model = ZOO["mixtral"][0]()
        model.model.norm.register_forward_hook(lambda _, x, y: y / y.abs().max().item())
        return model

    def loop(model):
        for collects in (False, True, True):
            output = model(**text(), output_router_logits=collects)
            output.loss.backward()
            yield from (output.loss, model.model.layers[0].mlp.gate.weight.grad)

    compare(loop, Mesh(dp=2), make_model)


def wide():
    return seeded(lambda: Selecting(layers=6, width=16))


def step_under(limit, mesh):
    model = shardir.distribute(wide(), mesh, memory_limit=limit)
    optimizer = adam(model)

    def step(x):
        (loss := model(x)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step.model = model
    return step


def many_rows(turn):
    return rows(turn, 513, 16)


@pytest.mark.slow
def test_a_limit_is_kept_across_the_parts():
    _, free = weighed(lambda: step_under(None, Mesh(dp=1)), many_rows)
    limit = int(0.65 * free)
    step, peak = weighed(lambda: step_under(limit, Mesh(dp=1)), many_rows)
    assert peak <= limit and loop_of(step.model).breaks.budget.paused.dropped
    eager = wide()
    optimizer = adam(eager)
    for turn in range(3):
        optimizer.zero_grad()
        eager(many_rows(turn)).backward()
        optimizer.step()
    assert_close(list(map(plain, step.model.parameters())), list(map(plain, eager.parameters())))
    with pytest.raises(ShardirError, match="memory_limit"):
        step_under(limit // 3, Mesh(dp=1))(many_rows(0))


@pytest.mark.slow
def test_a_smaller_batch_fits_after_one_that_was_refused():
    step = step_under("1MB", Mesh(dp=1))
    gc.disable()  # the refusal's traceback is in a cycle, with the batch
    try:
        with pytest.raises(MemoryLimitError):
            step(rows(0, 10_000, 16))
        assert_close(step(rows(0, 9, 16)), wide()(rows(0, 9, 16)).detach())
    finally:
        gc.enable()


def test_with_room_no_call_after_the_first_runs_twice():
    step = step_under("1GB", Mesh(dp=2))
    budget = loop_of(step.model).breaks.budget
    step(many_rows(0))
    dropped = budget.paused.dropped
    step(many_rows(1))
    assert budget.paused.dropped == dropped and session_of(step.model).programs.zero == 3


def on_two_processes(rank):
    compare(training, Mesh(dp=2), Selecting, zero=3)
    compare(training, Mesh(tp=2), Selecting, plan=PLAN, memory_limit="1MB")
    compare(training, Mesh(dp=2), lambda: Selecting(call=CALLS["checkpoint"]), memory_limit=50_000)
    compare(training, Mesh(dp=2), Selecting, offload=["optimizer", "weights", "activations"])
    with pytest.raises(MemoryLimitError, match="are left for this program"):  # only rank 0 plans
        step_under(206_000, Mesh(dp=2))(rows(0, 9, 16))


@pytest.mark.slow
def test_on_real_processes():
    on_ranks(on_two_processes)


def checkpoints_local_rows(rank):
    for name in ("checkpoint", "reentrant"):
        eager, model = (seeded(partial(Selecting, 2, 4, 0.2, CALLS[name])) for _ in range(2))
        shardir.distribute(model, Mesh(dp=2), local=True, rng="exact")
        for each, x in ((eager, rows(0)), (model, rows(0).split(5)[rank])):
            torch.manual_seed(0)
            each(x).backward()
        assert_close(*([plain(p.grad) for p in each.parameters()] for each in (model, eager)))


@pytest.mark.slow
def test_a_checkpoint_repeats_a_part_on_the_global_batch():
    on_ranks(checkpoints_local_rows)


@pytest.mark.slow
def test_with_a_worker():
    with shardir.start(2, automatic=False):
        compare(training, Mesh(dp=2), Selecting, memory_limit="1MB")
        assert_a_bad_batch_does_no_harm(by_raise, ValueError, Mesh(dp=2))
        compare(vision_training(qwen_batch, COUNTS[:2]), Mesh(dp=2), qwen)
