"""The simulator catches what a real backend would get wrong, and survives Ctrl-C."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from shardir import Mesh, ShardirError
from shardir.backend.collectives.interface import done
from shardir.comm.simulation import simulated_comm
from shardir.comm.simulation.simulated_comm import SimulatedComm
from shardir.comm.simulation.simulator import Simulator
from tests.models import Words, words
from tests.parity import adamw, assert_close, assert_same_steps, eager_step, parallel_step, seeded

PAIR = Mesh(dp=2)
USERS = {
    "all_reduce": dict(mesh=PAIR),
    "reduce_scatter": dict(mesh=PAIR, zero=1),
    "all_gather": dict(mesh=PAIR, zero=3),
    "all_to_all": dict(
        mesh=Mesh(tp=2), plan={"embed": "colwise", "blocks.*.up": "colwise"}, sequence_parallel=True
    ),
    "recv": dict(mesh=Mesh(pp=2), microbatches=2),
}
"""For each operation, a step that needs it."""


@pytest.mark.parametrize("mutant", ["missing", "late"])
@pytest.mark.parametrize("name", USERS)
def test_a_step_with_a_missing_or_late_wait_fails(name, mutant, monkeypatch):
    step, eager = parallel_step(Words, words, **USERS[name]), eager_step(Words)
    assert_same_steps(step, eager, words, [0])
    owner = SimulatedComm if name == "recv" else simulated_comm._Group
    start, running, postponed = getattr(owner, name), SimulatedComm.running, {}

    def start_without_wait(self, *arguments):
        postponed.setdefault(threading.current_thread(), []).append(start(self, *arguments))
        return done

    @contextmanager
    def wait_at_the_end(self):
        with running(self):
            yield
            for wait in postponed.pop(threading.current_thread(), ()):
                wait()

    monkeypatch.setattr(owner, name, start_without_wait)
    if mutant == "late":
        monkeypatch.setattr(SimulatedComm, "running", wait_at_the_end)
    with pytest.raises(
        (AssertionError, ShardirError), match=r"\bnan\b|in flight|nothing waited for"
    ):
        assert_same_steps(step, eager, words, [1])


def test_an_output_is_nan_until_its_wait():
    world = Simulator(PAIR)

    def broadcast(rank):
        tensor = torch.tensor([rank + 1.0])
        wait = world.comm(rank).group(PAIR, PAIR.axes).broadcast(tensor, root=1)
        early = bool(tensor.isnan())
        wait()
        return early, float(tensor)

    assert world.run(broadcast) == [(True, 2), (False, 2)]


@pytest.mark.parametrize("role", ["input", "output", "message"])
def test_a_buffer_must_not_change_in_flight(role):
    world = Simulator(PAIR)

    def touch(rank):
        comm, buffers = (
            world.comm(rank),
            {"input": torch.ones(1), "output": torch.ones(2), "message": torch.ones(1)},
        )
        wait = comm.group(PAIR, PAIR.axes).all_gather(buffers["output"], buffers["input"], [1, 1])
        comm.recv(torch.empty(1), 0)() if rank else comm.send(buffers["message"], 1)
        buffers[role].zero_()
        wait()

    with pytest.raises(ShardirError, match=f"{role} of .* changed while it was in flight"):
        world.run(touch)


SIGNALS = []


@torch.library.custom_op("simulator_test::interrupt", mutates_args=())
def interrupt(x: torch.Tensor) -> torch.Tensor:
    while SIGNALS:
        os.kill(os.getpid(), SIGNALS.pop())
        time.sleep(0.05)
    return x.clone()


interrupt.register_fake(torch.empty_like)
interrupt.register_autograd(lambda _, grad: grad)


class Interrupted(nn.Linear):
    """Its buffer changes before the signal comes, and its weights after."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return interrupt(nn.functional.dropout(super().forward(x))).square().mean()


def rows():
    return torch.randn(4, 4)


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell starts background jobs with SIGINT ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("mesh", [Mesh(dp=1), PAIR], ids=str)
def test_ctrl_c_lets_the_step_finish(mesh):
    step, eager = (
        parallel_step(Interrupted, rows, mesh, adamw, zero=1, rng="exact"),
        eager_step(Interrupted, adamw),
    )
    threads, handler, batch = threading.active_count(), signal.getsignal(signal.SIGINT), rows()
    seeded(lambda: eager(batch))
    generator = torch.get_rng_state()
    SIGNALS.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        seeded(lambda: step(batch))
    assert (threading.active_count(), signal.getsignal(signal.SIGINT)) == (threads, handler)
    assert_close(
        (step.full_state_dict(), torch.get_rng_state()), (dict(eager.full_state_dict()), generator)
    )
    assert_same_steps(step, eager, rows)


def test_ctrl_c_at_any_time_leaves_the_old_or_the_new_state():
    step, threads = parallel_step(Words, words, PAIR, adamw, zero=1), threading.active_count()
    for trial in range(30):
        timer = threading.Timer(0.0007 * trial, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while True:
                step(words())
        timer.join()
        states = [step.local_state(rank) for rank in range(2)]
        assert (
            len(
                {
                    float(value)
                    for state in states
                    for name, value in state.items()
                    if name.endswith(".step")
                }
            )
            == 1
        )
        assert torch.equal(states[0]["embed.weight"], states[1]["embed.weight"])
        assert threading.active_count() == threads


def test_a_handler_of_sigterm_sees_a_whole_step():
    step, seen = parallel_step(Interrupted, rows, PAIR), []
    handler = signal.signal(
        signal.SIGTERM, lambda *_: seen.append(step.local_state(1)["weight"].clone())
    )
    try:
        SIGNALS.append(signal.SIGTERM)
        step(rows())
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert_close(seen, [step.full_state_dict()["weight"]], rtol=0, atol=0)


@pytest.mark.parametrize("mesh", [Mesh(dp=1), PAIR], ids=str)
def test_a_second_ctrl_c_stops_at_once(mesh, caplog):
    step, threads = parallel_step(Interrupted, rows, mesh), threading.active_count()
    before = step.full_state_dict()["weight"]
    SIGNALS.extend([signal.SIGINT] * 2)
    with pytest.raises(KeyboardInterrupt):
        step(rows())
    assert "interrupt again" in caplog.text and threading.active_count() == threads
    assert torch.equal(step.local_state(0)["weight"], before)
