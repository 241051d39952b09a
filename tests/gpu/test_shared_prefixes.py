"""Packed trees of tokens take few launches of the variable-length kernel, with the right values."""

import random

import pytest
import torch

from shardir.backend.kernels.attention.kernel import Operands
from shardir.backend.kernels.attention.masked import kernel_for
from shardir.backend.kernels.attention.varlen import Segmented
from shardir.dialects.aten.attention_masks import Band, Comparison
from shardir.interop.private.sdpa_backends import allowed_backends
from tests.trees_of_tokens import (
    CAUSAL,
    Segment,
    assert_close,
    comparisons_of,
    known_masks,
    random_masks,
    random_operands,
    random_tree,
    reference,
    settings,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def checked_kernel(counting_syncs):
    def check(band, comparisons, note=""):
        """Returns the kernel for these masks, once it has given the right values without a wait."""
        device = torch.device("cuda", 0)
        x, grad = random_operands(comparisons, torch.float16)
        moved = [Comparison(name, q.cuda(), k.cuda()) for name, q, k in comparisons]
        operands = Operands(x.q.cuda(), x.k.cuda(), x.v.cuda(), None, None, moved)
        sent_grad = grad.cuda()
        with counting_syncs() as syncs:
            known = known_masks(band, comparisons, device)
            own = settings(backends=allowed_backends(device))
            kernel, operands = kernel_for(operands, band, known, own)
            out, lse = kernel.forward(operands)
            gradients = kernel.backward(operands, sent_grad, out, lse)
        assert not syncs, note
        assert_close([out, *gradients], reference(x, grad, band), 5e-3, note)
        return kernel

    return check


def launch_count(trees, window=None, band=CAUSAL):
    return len(known_masks(band, comparisons_of(trees, 3, window), "cuda").launches)


def test_random_trees_give_the_numbers_of_a_dense_mask(checked_kernel):
    kernels = []
    for seed in range(30):
        torch.manual_seed(seed)
        kernels.append(checked_kernel(*random_masks(random.Random(seed), 6), f"seed {seed}"))
    assert sum(isinstance(kernel, Segmented) for kernel in kernels) >= 20


def test_answers_under_a_window_see_copies_of_their_prompt(checked_kernel):
    torch.manual_seed(0)
    answers = tuple(Segment(length) for length in (3, 9, 1, 5, 7, 2, 8, 4))
    kernel = checked_kernel(CAUSAL, comparisons_of([Segment(10, answers)] * 2, 2, window=6))
    assert len(kernel.launches) <= 3
    assert any(launch.copied_keys is not None for launch in kernel.launches)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_each_level_of_prefixes_takes_one_launch(depth):
    for seed in range(40):
        draw = random.Random(seed)
        trees = [random_tree(draw, depth, draw.choice([5, 40])) for _ in range(3)]
        trees = [tree._replace(length=tree.length + 4, left=draw.randrange(4)) for tree in trees]
        assert launch_count(trees) == depth, f"seed {seed}"
        assert launch_count(trees, window=1000) == depth, f"seed {seed}"
        assert launch_count(trees, window=4) <= 2 * depth - 1, f"seed {seed}"


def test_an_encoder_takes_one_launch():
    trees = [Segment(5, right=2), Segment(1), Segment(9, left=3)]
    assert launch_count(trees, band=Band()) == 1


def test_answers_of_one_token_are_not_taken_for_positions():
    assert launch_count([Segment(10, (Segment(1),) * 16)] * 3) == 2


def test_five_hundred_segments_in_one_tree():
    prompt = Segment(12, tuple(Segment(length) for length in range(1, 10)))
    assert launch_count([Segment(20, (prompt,) * 50)]) == 3
