"""`lazy_init` gives the weights of eager construction, bit for bit."""

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh
from shardir.frontend.tracing.lazy import is_lazy, materialize
from tests.frontend.models import Probe, batch, ops_of
from tests.parity import assert_close, seeded
from tests.zoo import ZOO


def lazily(make):
    torch.manual_seed(0)
    with shardir.lazy_init():
        return make()


def assert_starts_as(lazy, eager):
    assert all(map(is_lazy, lazy.parameters()))
    step = shardir.parallelize(lazy, batch().to(eager.layer.weight.dtype), Mesh(dp=2), plan={})
    assert_close(step.full_state_dict(), dict(eager.state_dict()), rtol=0, atol=0)


def initialised_in_many_ways():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    model = Probe(
        layers=layers,
        table=nn.Embedding(7, 8, padding_idx=2),
        gain=nn.Parameter(torch.linspace(0, 1, 8)),
    )
    nn.init.orthogonal_(model.layer.weight)
    model.layer.bias.data = torch.rand(8) * torch.linspace(0, 1, 3).tolist()[1]
    with torch.random.fork_rng():
        torch.manual_seed(4)
        nn.init.trunc_normal_(model.table.weight[3:], std=1.5)
    model.gain.data.add_(torch.randn(8, generator=torch.Generator().manual_seed(3))).mul_(
        torch.randn(8)
    )
    nn.init.xavier_normal_(layers.layers[0].linear2.weight.T)
    layers.layers[1].linear1.weight.data[:, :3].normal_()
    return model


def test_views_copies_seeds_and_private_generators():
    assert_starts_as(lazily(initialised_in_many_ways), seeded(initialised_in_many_ways))


def test_a_second_block_draws_on_and_later_changes_count():
    eager = seeded(Probe)
    eager.other = nn.Linear(3, 3)
    lazy = lazily(Probe)
    with shardir.lazy_init():
        lazy.other = nn.Linear(3, 3)
    assert_starts_as(lazy.bfloat16(), eager.bfloat16())


def test_the_default_dtype_at_construction_counts():
    def make():
        torch.set_default_dtype(torch.float64)
        try:
            return Probe(gain=nn.Parameter(torch.randn(20) + torch.arange(20) / 3))
        finally:
            torch.set_default_dtype(torch.float32)

    assert_starts_as(lazily(make), seeded(make))


@pytest.mark.parametrize("name", ZOO)
def test_the_recorded_initializers_of_the_zoo(name):
    lazy, eager = lazily(ZOO[name][0]).state_dict(), seeded(ZOO[name][0]).state_dict()
    assert_close(materialize(list(lazy.values())), list(eager.values()), rtol=0, atol=0)


def test_a_model_far_larger_than_memory_exports():
    model = lazily(lambda: Probe(huge=nn.Linear(1 << 20, 1 << 20)))
    program = shardir.export(model, batch(), Mesh(dp=2))
    assert len(ops_of(program, "aten.uniform")) == 4 and not ops_of(program, "dist.given")
