"""Work that a step or a token does not do. It is counted, since times would be noisy."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardir
from shardir import Mesh
from shardir.backend.kernels.norms import rms_norm_gradients
from shardir.comm.simulation import simulated_comm
from shardir.dialects.dist.layout import Layout
from tests.parity import assert_close, assert_parity, seeded


def calls_of(owner, name, monkeypatch):
    """Returns a list that gets the arguments of each call of a method."""
    calls, original = [], getattr(owner, name)

    def spy(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, spy)
    return calls


class Appending(nn.Module):
    """Grows each tensor of a list, as a decoder does its KV cache."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, cache):
        return [torch.cat([each, self.layer(x)], 1) for each in cache]


@torch.no_grad()
def test_a_new_length_builds_each_layout_once_for_the_whole_cache(monkeypatch):
    layers = 12
    model, eager = shardir.distribute(seeded(Appending), Mesh(dp=2), plan={}), seeded(Appending)
    x = torch.randn(2, 1, 4)
    cache = expected = [torch.randn(2, 2, 4) for _ in range(layers)]
    built = calls_of(Layout, "of", monkeypatch)
    for _ in range(4):
        built.clear()
        cache, expected = model(x, cache), eager(x, expected)
    assert len(built) < layers
    assert_close([each.full_tensor() for each in cache], expected)


def test_a_bucket_is_packed_in_the_buffer_that_gathers_it(monkeypatch):
    gathers = calls_of(simulated_comm._Group, "all_gather", monkeypatch)

    def loss(model, x):
        return model(x).square().mean()

    assert_parity(
        lambda: nn.Linear(6, 5), lambda: torch.randn(4, 6), Mesh(dp=2), 1, zero=3, loss=loss
    )
    _, out, part, _ = gathers[0]
    assert out.numel() == 6 * 5 + 5
    assert part.untyped_storage().data_ptr() == out.untyped_storage().data_ptr()


class Allocations(TorchDispatchMode):
    """Notes the addresses of the results that have as many elements as `like`."""

    def __init__(self, like):
        super().__init__()
        self.like = like
        self.results = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        for result in results if isinstance(results, tuple) else [results]:
            if torch.is_tensor(result) and result.numel() == self.like.numel() and not op.is_view:
                self.results[result.data_ptr()] = result
        return results


def test_the_backward_of_rms_norm_allocates_only_its_result():
    x, weight = (torch.randn(shape, requires_grad=True) for shape in ((3, 5, 8), 8))
    grad = torch.randn_like(x) + 3  # with a mean, which layer norm's kernel would take out
    expected = torch.autograd.grad(torch.rms_norm(x, [8], weight, 1e-6), (x, weight), grad)
    scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    with torch.no_grad(), Allocations(x) as allocations:
        actual = rms_norm_gradients(grad, x, [8], scale, weight, [True, True])
    assert len(allocations.results) == 1
    assert_close(actual, expected)
