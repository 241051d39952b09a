"""Any optimizer in `parallelize` gives eager PyTorch's weights, with its state sharded, and through a checkpoint."""

import copy
from functools import partial

import pytest
import torch
from torch import optim
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.optimization import Adafactor

import shardir
from shardir import Mesh, ShardirError
from shardir.eager.live import shared_out
from tests.launcher import on_ranks
from tests.loops import PLAN, Net, batch, plain
from tests.parity import assert_close, seeded


class Lion(optim.Optimizer):
    """Written by hand, with a smooth sign. It replaces its state at each step, and counts in Python."""

    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (
                parameter for parameter in group["params"] if parameter.grad is not None
            ):
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                momentum = state.get("momentum", torch.zeros(parameter.shape))
                trust = min(parameter.norm().item(), 2.0) / state["count"]
                parameter.data.sub_(
                    (0.9 * momentum + 10 * parameter.grad).tanh(), alpha=group["lr"] * trust
                )
                state["momentum"] = 0.9 * momentum + parameter.grad


class Decaying(optim.AdamW):
    def step(self, closure=None):
        super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.99)


def hooked(parameters):
    optimizer = optim.AdamW(parameters := list(parameters), lr=0.01, eps=1e-3)
    optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_value_(parameters, 0.02))
    return optimizer


def muon_and_adam(parameters):
    matrices, vectors = (
        [p for p in parameters if (p.ndim == 2) == wanted] for wanted in (True, False)
    )
    return [optim.Muon(matrices, lr=0.01), optim.AdamW(vectors, lr=0.01, eps=1e-3)]


OPTIMIZERS = {
    "Adadelta": optim.Adadelta,
    "Adafactor": optim.Adafactor,
    "Adagrad": lambda parameters: optim.Adagrad(parameters, eps=1e-3),
    "Adamax": lambda parameters: optim.Adamax(parameters, eps=1e-3, foreach=True),
    "ASGD": optim.ASGD,
    "NAdam": lambda parameters: optim.NAdam(parameters, eps=1e-3),
    "RAdam": lambda parameters: optim.RAdam(parameters, foreach=True),
    "RMSprop": lambda parameters: optim.RMSprop(parameters, eps=1e-3, centered=True, momentum=0.5),
    "Rprop": optim.Rprop,
    "transformers' Adafactor": lambda parameters: Adafactor(parameters, beta1=0.9),
    "by hand": Lion,
    "subclass": lambda parameters: Decaying(parameters, lr=0.01, eps=1e-3),
    "hooked": hooked,
    "Muon and AdamW": muon_and_adam,
}


def listed(optimizer):
    return optimizer if isinstance(optimizer, list) else [optimizer]


def train_eagerly(model, optimizer, turn, clip=None):
    model.zero_grad()
    (loss := model(*batch(turn))).backward()
    if clip:
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
    for each in listed(optimizer):
        each.step()
    return loss.detach()


def step_of(make, mesh, seed=0, **options):
    model = seeded(Net, seed)
    optimizer = make(list(model.parameters()))
    plan = PLAN if mesh.has("tp") else "auto"
    return shardir.parallelize(
        model, batch(0), mesh, optimizer=optimizer, plan=plan, **options
    ), optimizer


def through_a_checkpoint(make, first, second, folder):
    eager = seeded(Net)
    optimizer = make(list(eager.parameters()))
    # Muon orthogonalises in bf16, where a gradient's last digit can change the rounding.
    tolerance = {"atol": 2e-4} if make is muon_and_adam else {}
    step, _ = step_of(make, **first)
    for turn in range(4):
        if turn == 2:
            step.save(folder)
            step, _ = step_of(make, seed=1, **second)
            step.load(folder)
        assert_close(
            step(batch(turn)), train_eagerly(eager, optimizer, turn), f"loss {turn}", **tolerance
        )
    assert_close(step.full_state_dict(), dict(eager.state_dict()), **tolerance)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_matches_eager_through_a_checkpoint(name, tmp_path):
    zero = 1 + 2 * (list(OPTIMIZERS).index(name) % 2)
    first, second = (
        dict(mesh=Mesh(dp=2, tp=2), zero=zero),
        dict(mesh=Mesh(dp=2, pp=2), zero=4 - zero, microbatches=2),
    )
    through_a_checkpoint(OPTIMIZERS[name], first, second, tmp_path)


@pytest.mark.parametrize("name", ["Adagrad", "NAdam", "by hand", "Muon and AdamW"])
def test_zero_shards_the_state(name):
    step, optimizer = step_of(OPTIMIZERS[name], Mesh(dp=2), zero=1)
    step(batch(0))
    entries = [entry for each in listed(optimizer) for entry in each.state.values()]
    states = [
        value
        for entry in entries
        for value in entry.values()
        if torch.is_tensor(value) and value.ndim == 2
    ]
    assert states and all(2 * state.to_local().numel() == state.numel() for state in states)
    assert any(name.startswith("up.weight.") for name in step.local_state())


def test_masters_keep_small_updates_and_clipping_applies():
    def make(parameters):
        return optim.RMSprop(parameters, lr=1e-5, eps=1e-3)

    step, _ = step_of(make, Mesh(dp=2), zero=1, precision="bf16", clip_grad_norm=0.01)
    eager = seeded(Net)
    start, optimizer = copy.deepcopy(eager.state_dict()), make(eager.parameters())
    for turn in range(3):
        step(batch(turn))
        train_eagerly(eager, optimizer, turn, clip=0.01)
    change, expected = (
        step.full_state_dict()["up.weight"] - start["up.weight"],
        eager.up.weight - start["up.weight"],
    )
    assert (change - expected).norm() < 8 * torch.finfo(torch.bfloat16).eps * expected.norm()


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        return func(*args, **(kwargs or {}))


def muon_on_two_processes(rank):
    products, finish = Products(), shared_out.SharedOut.finish
    shared_out.SharedOut.finish = lambda self: (
        products.__enter__() and (finish(self), products.__exit__(*[None] * 3))
    )
    for zero in (0, 3):
        step, _ = step_of(muon_and_adam, Mesh(dp=2), zero=zero)
        eager = seeded(Net)
        optimizer, products.count = muon_and_adam(list(eager.parameters())), 0
        for turn in range(2):
            assert_close(step(batch(turn)), train_eagerly(eager, optimizer, turn), atol=2e-4)
        assert (
            products.count == 2 * 5 * 3
        )  # steps, iterations and products, for one of the two matrices


def test_muons_matrices_are_shared_out():
    on_ranks(muon_on_two_processes)


def test_another_optimizers_checkpoint_is_refused(tmp_path):
    step, _ = step_of(optim.RMSprop, Mesh(dp=1))
    step(batch(0))
    step.save(tmp_path)
    for other in (optim.NAdam, optim.AdamW):
        with pytest.raises(ShardirError, match="another optimizer"):
            step_of(other, Mesh(dp=1))[0].load(tmp_path)


def test_an_optimizer_that_needs_a_closure_is_sent_to_distribute():
    with pytest.raises(ShardirError, match=r"LBFGS needs a closure; use shardir\.distribute"):
        step_of(optim.LBFGS, Mesh(dp=1))


@pytest.mark.parametrize("is_shared", [False, True], ids=["a new layer", "a shared layer"])
def test_a_second_optimizer_never_gets_the_moments_of_the_first(is_shared):
    def loop(prepare):
        model = prepare(seeded(Net))

        def train(*optimizers):
            for turn in range(2):
                for optimizer in optimizers:
                    model.zero_grad()
                    model(*batch(turn)).backward()
                    optimizer.step()

        adam = partial(optim.Adam, lr=0.01, eps=1e-4)
        first = adam(model.down.parameters())
        train(first)
        if is_shared:
            train(first, second := adam(model.up.parameters()))
            second.add_param_group({"params": model.down.parameters()})
        else:
            model.down = seeded(partial(torch.nn.Linear, 10, model.down.out_features))
            second = adam(model.down.parameters())
        train(second, first)
        return plain(model.down.weight)

    assert_close(loop(partial(shardir.distribute, mesh=Mesh(dp=2), zero=1)), loop(lambda x: x))
