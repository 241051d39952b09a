"""A save from a signal handler holds exactly one step, whenever and wherever the signal arrives."""

import itertools
import os
import random
import signal
import sys
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shardir
from shardir import Mesh, ShardirError
from shardir.comm.in_step import signals
from tests.launcher import on_ranks
from tests.parity import adamw, assert_close, seeded

DP = Mesh(dp=2)


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 4))

    def forward(self, x):
        return super().forward(x).square().mean()


class Run:
    """A loop that counts its steps and saves the count, as one that resumes would."""

    def __init__(self):
        self.model = seeded(Net)
        self.done = 0

    def advance(self):
        self.train(torch.randn(8, 4, generator=torch.Generator().manual_seed(self.done)))
        self.done += 1


class Fused(Run):
    """One call of `parallelize`'s step."""

    def __init__(self, mesh):
        super().__init__()
        self.optimizer = adamw(self.model)
        self.step = mesh and shardir.parallelize(
            self.model, torch.ones(8, 4), mesh, optimizer=self.optimizer, zero=3
        )

    def train(self, batch):
        if self.step:
            return self.step(batch)
        self.model(batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, path):
        self.step.save(path, extras=self.done)

    def load(self, path):
        self.done = self.step.load(path)


class OwnLoop(Run):
    """The user's loop, with accumulation, clipping and two optimizers."""

    def __init__(self, mesh):
        super().__init__()
        self.optimizers = [
            adamw(self.model[0]),
            torch.optim.RMSprop(list(self.model.parameters())[2:], 1e-3, eps=1e-4),
        ]
        if mesh:
            shardir.distribute(self.model, mesh, zero=3)

    def train(self, batch):
        for half in batch.chunk(2):
            self.model(half).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def save(self, path):
        shardir.save(path, self.model, self.optimizers, extras=self.done)

    def load(self, path):
        self.done = shardir.load(path, self.model, self.optimizers)


def state_of(run):
    return {name: tensor.detach().clone() for name, tensor in run.model.state_dict().items()}


def assert_as_on_one_device(run):
    eager = type(run)(None)
    while eager.done < run.done:
        eager.advance()
    assert_close(state_of(run), state_of(eager), atol=1e-4)


def send(number=signal.SIGTERM):
    os.kill(os.getpid(), number)


def saves_at_random_times(rank, kind, folder, count):
    """The signal reaches one rank, the other, or both at different times."""
    run = kind(DP)
    saves = []
    signal.signal(
        signal.SIGTERM, lambda *_: (run.save(folder / str(len(saves))), saves.append(run.done))
    )
    states = {}
    rng = random.Random(0)
    for _ in range(4):
        run.advance()
    while (before := len(saves)) < count:
        delays = [rng.uniform(0, 0.03), rng.uniform(0, 0.03)]
        timer = threading.Timer(delays[rank], send)
        if rank in rng.choice([[0], [1], [0, 1]]):
            timer.start()
        while len(saves) == before:
            states[run.done] = state_of(run)
            run.advance()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    states[run.done] = state_of(run)
    for index, done in enumerate(saves):
        run.load(folder / str(index))
        assert run.done == done
        assert_close(state_of(run), states[done], rtol=0, atol=0)
        assert index > 0 or assert_as_on_one_device(run) is None
        run.advance()  # which shows the optimizer's state
        assert_close(state_of(run), states[done + 1], rtol=0, atol=0)


@pytest.mark.parametrize("kind", [Fused, OwnLoop])
@pytest.mark.parametrize("count", [4, pytest.param(100, marks=pytest.mark.slow)])
def test_saves_from_a_handler_hold_exactly_one_step(kind, count, tmp_path):
    on_ranks(saves_at_random_times, kind, tmp_path, count, timeout=900)


def a_flag_is_set_on_all_ranks_in_one_step(rank, run):
    stops = []
    earlier = signal.signal(signal.SIGUSR1, lambda *_: stops.append("chained"))
    run.advance()
    chained = signal.signal(
        signal.SIGUSR1, lambda *arguments: (stops.append(run.done), chained(*arguments))
    )
    run.advance()
    if rank == 1:
        send(signal.SIGUSR1)
        send(signal.SIGUSR1)  # as from both a scheduler and torchrun
    assert not stops
    run.advance()
    assert stops == [run.done - 1, "chained"]
    signal.signal(signal.SIGUSR1, earlier)


def ctrl_c_raises_on_all_ranks(rank, run, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        for turn in itertools.count():
            run.advance()
            if (rank, turn) == (0, 1):
                send(signal.SIGINT)
    run.save(folder)
    assert_as_on_one_device(run)
    send(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        send(signal.SIGINT)


def a_rank_that_saves_alone_is_joined(rank, run, folder, number):
    """A timer's handler runs at once, and any other when the rank has made no call for a while."""
    saves = []
    signal.signal(number, lambda *_: (run.save(folder), saves.append(run.done)))
    run.advance()
    if rank == 1:
        send(number)
        while not saves:
            time.sleep(0.01)
    run.advance()
    assert saves == [run.done - 1]
    run.load(folder)
    assert_as_on_one_device(run)


def a_handler_that_no_step_has_seen_is_joined(rank, run, folder):
    saves = []
    signal.signal(signal.SIGUSR2, lambda *_: (run.save(folder), saves.append(run.done)))
    if rank == 0:
        send(signal.SIGUSR2)
    run.advance()
    assert saves == [run.done - 1]


def a_timeout_stays_on_its_rank(rank, run):
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    run.advance()
    if rank == 0:
        with pytest.raises(ZeroDivisionError):
            send(signal.SIGALRM)
    run.advance()


def a_save_inside_a_step_is_refused(run, folder):
    refused = pytest.raises(ShardirError, match="save was called in the middle of an update")
    with refused, run.step._session.world.in_step("an update") as call:
        call.writes = True
        run.save(folder)
    run.load(folder)


def a_signal_after_the_last_step(rank, run, folder):
    signal.signal(signal.SIGTERM, lambda *_: (run.save(folder / "at exit"), sys.exit(1)))
    run.advance()
    if rank == 1:
        send()


def each_kind_of_handler(rank, folder):
    signals.PATIENCE_SECONDS = 0.5
    run = Fused(DP)
    a_flag_is_set_on_all_ranks_in_one_step(rank, run)
    ctrl_c_raises_on_all_ranks(rank, run, folder)
    for number in (signal.SIGTERM, signal.SIGALRM):
        a_rank_that_saves_alone_is_joined(rank, run, folder, number)
    a_handler_that_no_step_has_seen_is_joined(rank, run, folder)
    a_timeout_stays_on_its_rank(rank, run)
    a_save_inside_a_step_is_refused(run, folder)
    a_signal_after_the_last_step(rank, run, folder)


def test_each_kind_of_handler(tmp_path):
    on_ranks(each_kind_of_handler, tmp_path)
    assert (tmp_path / "at exit/.metadata").exists()


def with_a_loader_whose_workers_are_killed_too(rank, folder):
    """torchrun sends SIGTERM to each rank's whole process group."""
    os.setsid()
    run = Fused(DP)
    signal.signal(signal.SIGTERM, lambda *_: (run.save(folder), os._exit(0)))
    for _ in DataLoader(range(1000), num_workers=1, multiprocessing_context="fork"):
        run.advance()
        if run.done == 3:
            os.killpg(os.getpid(), signal.SIGTERM)
            time.sleep(0.3)
    raise AssertionError("the handler has not run")


def test_the_death_of_a_loaders_workers_does_not_prevent_the_save(tmp_path):
    on_ranks(with_a_loader_whose_workers_are_killed_too, tmp_path)
    run = Fused(DP)
    run.load(tmp_path)
    assert run.done == 3
    assert_as_on_one_device(run)


@pytest.fixture
def on_sigterm():
    before = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, lambda *_: handler())
    signal.signal(signal.SIGTERM, before)


def test_in_one_process_a_handler_waits_for_a_save(on_sigterm, tmp_path, monkeypatch):
    run = Fused(DP)
    on_sigterm(lambda: run.step.save(tmp_path, extras="from the handler"))
    replace = os.replace
    monkeypatch.setattr(
        os, "replace", lambda *paths: (monkeypatch.undo(), send(), send(), replace(*paths))
    )
    run.save(tmp_path)
    assert run.step.load(tmp_path) == "from the handler"


def test_in_one_process_a_handler_waits_for_the_loops_optimizer(on_sigterm, tmp_path):
    class Interrupted(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(parameter.grad)
                send()

    model = shardir.distribute(seeded(Net), DP, zero=3)
    optimizer = Interrupted(model.parameters(), {})
    saves = []
    on_sigterm(lambda: saves.append(shardir.save(tmp_path, model)))
    model(torch.randn(8, 4)).backward()
    optimizer.step()
    other = shardir.distribute(Net(), DP)
    shardir.load(tmp_path, other)
    assert len(saves) == 1
    assert_close(dict(other.state_dict()), dict(model.state_dict()), rtol=0, atol=0)
