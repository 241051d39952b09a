"""On a GPU too, stock models are traced once, and checking their guards waits for nothing."""

import pytest
import torch

from tests.test_guards import Scaled, selector
from tests.zoo import ZOO

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_a_stock_model_is_traced_once(name, counting_syncs):
    make_model, make_batch = ZOO[name]
    select = selector(make_model().cuda(), make_batch(), device="cuda:0")
    assert select().guard.gap is None
    with counting_syncs() as syncs:
        assert not select().traced
    assert not syncs


def capability():
    with torch.cuda.device(torch.cuda.current_device()):
        return torch.cuda.get_device_capability()[0]


@pytest.mark.parametrize(
    ("read", "changes"), [(capability, False), (lambda: torch.cuda.memory_allocated(), True)]
)
def test_what_a_gpu_is_needs_no_guard_but_how_full_it_is_does(read, changes):
    select = selector(Scaled(read).cuda(), device="cuda:0")
    select()
    assert bool(select().traced) == changes
