"""Packed steps on the GPU, where attention takes offsets."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map

import shardir
from shardir import Mesh
from tests.parity import assert_close, eager_step, parallel_step, seeded
from tests.ragged import conversations, share_skipped
from tests.test_skip_rows import DECODERS, llama, train

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:every row will be computed")]

groups = partial(conversations, 2, 3)


@pytest.mark.parametrize("name", ["llama", "mistral", "bloom"])
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_packed_step_changes_the_weights_as_eager_does(name, precision):
    make_model = DECODERS[name]
    step = parallel_step(make_model, groups, Mesh(dp=2), device="cuda", precision=precision)
    eager, start = eager_step(make_model), seeded(make_model).state_dict()
    rtol = 4 * torch.finfo(torch.bfloat16).eps if precision else 2e-4
    for seed, device in enumerate(["cpu", "cuda"]):
        batch = seeded(partial(groups, left=bool(seed)), seed)
        assert_close(
            step(tree_map(partial(torch.Tensor.to, device=device), batch)), eager(batch), rtol=rtol
        )
    weights, expected = step.full_state_dict(), eager.full_state_dict()
    errors, changes = (
        torch.cat([(one[name] - other[name]).flatten() for name in start])
        for one, other in ((weights, expected), (expected, start))
    )
    assert errors.norm() < 2 * rtol * changes.norm() and share_skipped(step) > 0.3


def test_logits_that_were_left_out_are_those_from_before_the_update():
    model = shardir.distribute(seeded(llama), Mesh(dp=2), device="cuda")
    batch = seeded(groups)
    output = train(model, torch.optim.SGD(model.parameters(), lr=1), batch)
    assert_close(output.logits.full_tensor(), seeded(llama)(**batch).logits.detach())
