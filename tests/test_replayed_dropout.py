"""Restoring torch's generator repeats dropout under the default `rng`, as it does in eager PyTorch."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardir
from shardir import Mesh
from tests.parity import assert_close, seeded
from tests.twins import mlp, rows


def by_state(call, device):
    module = torch.cuda if device == "cuda" else torch
    state = module.get_rng_state()
    first = call()
    call()
    module.set_rng_state(state)
    return first, call()


def by_fork(call, device):
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if device == "cuda" else []):
        first = call()
    return first, call()


def by_seed(call, device):
    return seeded(call, 5), seeded(call, 5)


def check_replays(device, mesh):
    model = shardir.distribute(mlp(0.5), mesh, device=device)
    step = shardir.parallelize(mlp(0.5), rows(count=16), mesh, device=device)
    for call in (lambda: model(rows(count=16)), lambda: step(rows(count=16))):
        seen = []
        for restore in (by_state, by_fork, by_seed):
            first, second = restore(call, device)
            assert torch.equal(first, second)
            seen += [first, call()]
        assert len({float(output.sum().detach()) for output in seen}) == len(seen)


def test_each_way_to_restore_the_generator():
    check_replays("cpu", Mesh(dp=2))


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": Mesh(dp=2, tp=2), "zero": 3, "plan": {"0": "colwise", "3": "rowwise"}},
        {"mesh": Mesh(dp=2), "microbatches": 2, "recompute": ["2"]},
    ],
    ids=["tp", "microbatches"],
)
def test_a_pass_without_gradients_is_repeated_by_one_with(options):
    model, x = shardir.distribute(mlp(0.5), **options), rows(count=16).requires_grad_()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        cached = model(x)
    gradients = []
    for call in (model, lambda x: checkpoint(model, x, use_reentrant=True)):
        with torch.random.fork_rng(devices=[]):
            output = call(x)
            assert torch.equal(output, cached)
            model(x)
            output.square().sum().backward()
        gradients.append(model[0].weight.grad.full_tensor())
        model.zero_grad()
    assert_close(*gradients)


def test_two_models_draw_independently():
    first = mlp(0.5)
    second = copy.deepcopy(first)
    for model in (first, second):
        shardir.distribute(model, Mesh(dp=2))
    assert not torch.equal(first(rows()), second(rows()))


@pytest.mark.parametrize("calls", [0, 2])
def test_a_resumed_run_draws_what_the_first_did(calls, tmp_path):
    first, second = (shardir.distribute(mlp(0.5), Mesh(dp=2)) for _ in range(2))
    for seed in range(calls):
        seeded(lambda: (first(rows()), second(rows())), seed)
    shardir.save(tmp_path, first)
    expected = first(rows())
    shardir.load(tmp_path, second)
    assert torch.equal(seeded(lambda: second(rows())), expected)
