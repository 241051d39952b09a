"""Like layers share what inductor compiles, and unlike ones never do.

Most tests run the traced graphs in place of inductor's code, which takes seconds to compile.
"""

from functools import partial

import pytest
import torch
from torch import nn

from shardir import Mesh
from shardir.backend.targets import pieces, segments
from tests.models import llama
from tests.parity import assert_parity
from tests.zoo import text


@pytest.fixture
def traces(monkeypatch):
    """The number of nodes of each segment that is traced."""
    sizes = []

    def noting(function, inputs, trace=segments.trace):
        traced = trace(function, inputs)
        sizes.append(len(traced.graph.nodes))
        return traced

    monkeypatch.setattr(segments, "trace", noting)
    monkeypatch.setattr(segments, "inductor_compile", lambda graph, _: graph)
    monkeypatch.setattr(segments, "_compiled", {})
    return sizes


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(6, 12), nn.Linear(4, 6), scale

    def forward(self, x):
        q, k, v = self.up(x)[:, None].chunk(3, -1)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, scale=self.scale[0])
        return x + self.down(mixed[:, 0]).tanh() * self.scale[1]


class Stack(nn.Sequential):
    def __init__(self, scales):
        super().__init__(*map(Scaled, scales))

    def forward(self, x):
        return super().forward(x).square().mean()


def rows(length=5):
    return torch.randn(2, length, 6)


@pytest.mark.parametrize(
    "mesh", [Mesh(dp=1), pytest.param(Mesh(tp=2), marks=pytest.mark.slow)], ids=repr
)
def test_twice_the_layers_trace_no_more(traces, monkeypatch, mesh):
    monkeypatch.setattr(pieces, "MIN_PIECE", 4)
    totals = []
    for layers in (4, 8):
        model = partial(Stack, [(0.5, 1.5)] * layers)
        assert_parity(model, rows, mesh, 1, backend="inductor", plan="megatron")
        totals.append(sum(traces))
        traces.clear()
    assert 0 < totals[1] <= totals[0]


def test_layers_that_differ_only_in_a_number_share_nothing_of_it(traces, monkeypatch):
    monkeypatch.setattr(pieces, "MIN_PIECE", 4)
    scales = [(0.5, 1.5), (0.5, 1.5), (3.0, 1.5), (0.5, -1.5), (0.5, 1.5)]
    assert_parity(partial(Stack, scales), rows, Mesh(dp=1), 1, backend="inductor")
    assert len(traces) > 2


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, dict(zero=3), dict(recompute="model.layers.*")], ids=str)
def test_a_deep_model_is_right_in_pieces(traces, options):
    model = partial(llama, num_hidden_layers=7)
    assert_parity(model, text, Mesh(dp=2), 2, backend="inductor", **options)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, {1: 16}], ids=["fixed", "dynamic"])
def test_with_inductor_itself(monkeypatch, dynamic):
    monkeypatch.setattr(pieces, "MIN_PIECE", 4)
    model = partial(Stack, [(0.5, 1.5)] * 4 + [(0.5, 2.0)])
    assert_parity(model, rows, Mesh(dp=1), 2, backend="inductor", dynamic=dynamic)
