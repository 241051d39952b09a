"""Comparing a parallel step with eager PyTorch, in the simulator or on real processes."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext

import torch

import shardir
from tests.launcher import ROOT, script_on_processes  # noqa: F401

torchrun = script_on_processes

RTOL, ATOL = 2e-4, 1e-5


def sgd(model):
    """The default, since Adam hides a gradient that is off by a constant factor."""
    return torch.optim.SGD(model.parameters(), lr=0.1)


def adamw(model):
    """With a large eps: Adam would otherwise blow the rounding noise of a zero gradient up to a whole step."""
    return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)


def seeded(make: Callable, seed: int = 0):
    torch.manual_seed(seed)
    return make()


def call(model, batch):
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


class Eager:
    """The one-device step, with the interface of `shardir.Step`."""

    def __init__(self, model, optimizer, loss=None, clip_grad_norm=None):
        self.model, self.optimizer, self.loss, self.clip = model, optimizer, loss, clip_grad_norm
        self.grad_norm = None

    def __call__(self, batch):
        output = self.loss(self.model, batch) if self.loss else call(self.model, batch)
        loss = output if isinstance(output, torch.Tensor) else output.loss
        self.optimizer.zero_grad()
        loss.backward()
        if self.clip is not None:
            self.grad_norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        self.optimizer.step()
        return loss.detach()

    def full_state_dict(self):
        return self.model.state_dict()


def eager_step(make_model, optimizer=sgd, *, loss=None, clip_grad_norm=None, **_) -> Eager:
    model = seeded(make_model)
    return Eager(model, optimizer(model), loss, clip_grad_norm)


def parallel_step(make_model, make_batch, mesh, optimizer=sgd, *, lazy=False, **options):
    torch.manual_seed(0)
    with shardir.lazy_init() if lazy else nullcontext():
        model = make_model()
    return shardir.parallelize(
        model, seeded(make_batch), mesh, optimizer=optimizer(model), **options
    )


def assert_close(actual, expected, what="", rtol=RTOL, atol=ATOL):
    torch.testing.assert_close(
        actual,
        expected,
        rtol=rtol,
        atol=atol,
        check_device=False,
        msg=lambda text: f"{what}: {text}",
    )


def assert_same_steps(step, eager, make_batch, turns=range(3), **tolerances):
    """Runs both on the same batches and under the same seeds, and compares losses, norms, weights and buffers."""
    for turn in turns:
        batch = seeded(make_batch, 100 + turn)
        expected = seeded(lambda batch=batch: eager(batch), 200 + turn)
        actual = seeded(lambda batch=batch: step(batch), 200 + turn)
        assert_close(actual, expected, f"the loss of step {turn}", **tolerances)
        if eager.grad_norm is not None:
            assert_close(
                step.grad_norm, eager.grad_norm, f"the gradient norm of step {turn}", **tolerances
            )
    assert_close(
        dict(step.full_state_dict()), dict(eager.full_state_dict()), "the state", **tolerances
    )


def assert_parity(
    make_model, make_batch, mesh, steps=3, optimizer=sgd, *, rtol=RTOL, atol=ATOL, **options
):
    """Trains beside eager PyTorch and returns the step.

    `optimizer` is a function of the model, `lazy=True` builds the model under `lazy_init`, and the other
    options go to `parallelize`.
    """
    step = parallel_step(make_model, make_batch, mesh, optimizer, **options)
    eager = eager_step(make_model, optimizer, **options)
    assert_same_steps(step, eager, make_batch, range(steps), rtol=rtol, atol=atol)
    return step
