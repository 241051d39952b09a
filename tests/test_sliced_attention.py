"""Packed trees of tokens run on the CPU in a few slices, with the numbers of a dense mask."""

import random
from unittest import mock

import pytest
import torch

from shardir import Mesh
from shardir.backend.kernels.attention import masked, slices
from shardir.backend.kernels.attention.kernel import as_last, merge_
from shardir.backend.kernels.attention.masked import kernel_for
from shardir.backend.kernels.attention.rectangles import rectangles_of
from shardir.backend.kernels.attention.sliced import Sliced
from shardir.backend.kernels.attention.tiled import Tiled
from shardir.dialects.aten.attention_masks import RELATIONS, Band, Comparison
from tests.masks import Masked, masked_batch, small_tiles
from tests.parity import assert_parity
from tests.trees_of_tokens import (
    CAUSAL,
    Segment,
    assert_close,
    comparisons_of,
    dense_mask,
    known_masks,
    random_masks,
    random_operands,
    reference,
    settings,
    size_of,
)

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2e-2}


def run(x, grad, band, known):
    kernel, x = kernel_for(x, band, known, settings())
    out, lse = kernel.forward(x)
    return kernel, [out, *kernel.backward(x, grad, out, lse)]


def assert_cover(band, comparisons, note):
    size = size_of(comparisons)
    counts = torch.zeros(size, dtype=torch.long)
    for row, queries, keys, own in rectangles_of(size, band, comparisons):
        part = counts[row, queries.start : queries.stop, keys.start : keys.stop]
        diagonals = torch.tensor(keys) - torch.tensor(queries)[:, None]
        lowest = -size.queries if own.lowest is None else own.lowest
        highest = size.keys if own.highest is None else own.highest
        part += (lowest <= diagonals) & (diagonals <= highest)
    assert torch.equal(counts, dense_mask(band, comparisons)[:, 0].long()), note


def test_rectangles_hold_each_visible_score_once():
    for seed in range(60):
        assert_cover(*random_masks(random.Random(seed), 6), f"seed {seed}")


def test_rectangles_suit_any_relation_and_any_numbers():
    def numbers(draw, length):
        rises = [draw.choice([0, 1, 2, -3]) for _ in range(5)]
        steps = [rises[at * 5 // length] for at in range(length)]
        return torch.tensor([steps, steps[::-1]]).cumsum(1) + draw.randint(-3, 3)

    for seed in range(100):
        draw = random.Random(seed)
        queries, keys = draw.randint(1, 12), draw.randint(1, 12)
        comparisons = [
            Comparison(
                draw.choice(RELATIONS),
                numbers(draw, queries).view(2, 1, -1, 1),
                numbers(draw, keys).view(2, 1, 1, -1),
            )
            for _ in range(draw.randint(1, 2))
        ]
        band = Band(draw.choice([None, -4, 1]), draw.choice([None, 0, 3]))
        assert_cover(band, comparisons, f"seed {seed}")


@pytest.fixture(params=["joined", "apart", "in strips"])
def arrangement(request, monkeypatch):
    """Scales the thresholds down, so that short segments take each of the ways."""
    monkeypatch.setattr(masked, "beats_tiles", lambda *_: True)
    if request.param != "joined":
        monkeypatch.setattr(slices, "_CALL_PRODUCTS", 256)
        monkeypatch.setattr(slices, "_LANES", 4)
    if request.param == "in strips":
        monkeypatch.setattr(slices, "_SHORT_STRIP", 2)
        monkeypatch.setattr(slices, "_FEW_KEYS", 5)
        monkeypatch.setattr(slices, "_STRIP", 3)
        monkeypatch.setattr(slices, "_MAX_MASKED_KEYS", 7)


def test_random_trees_give_the_numbers_of_a_dense_mask(arrangement):
    for seed in range(45):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        band, comparisons = random_masks(draw, draw.choice([3, 12]))
        dtype = draw.choice(list(TOLERANCES))
        x, grad = random_operands(comparisons, dtype)
        kernel, found = run(x, grad, band, known_masks(band, comparisons))
        assert not isinstance(kernel, Tiled)
        assert_close(found, reference(x, grad, band), TOLERANCES[dtype], f"seed {seed}")
        assert all(t.dtype == dtype and t.transpose(1, 2).is_contiguous() for t in found)
        is_blind = ~dense_mask(band, comparisons).any(-1, keepdim=True)
        assert not any((t * is_blind).any() for t in found[:2])


def test_tiles_give_the_same_numbers_and_memory_order():
    for seed in range(10):
        torch.manual_seed(seed)
        band, comparisons = random_masks(random.Random(seed), 4)
        x, grad = random_operands(comparisons, torch.float32)
        with small_tiles():
            kernel, found = run(x, grad, band, None)
        assert isinstance(kernel, Tiled)
        assert_close(found, reference(x, grad, band), TOLERANCES[torch.float32], f"seed {seed}")
        assert all(t.transpose(1, 2).is_contiguous() for t in found)


def test_parts_of_the_keys_merge_as_in_a_ring(arrangement):
    def hop(x, band, start, stop):
        own = [each._replace(by_key=each.by_key[..., start:stop]) for each in x.comparisons]
        part = x._replace(k=x.k[:, :, start:stop], v=x.v[:, :, start:stop], comparisons=own)
        band = band.between(0, start)
        return kernel_for(part, band, known_masks(band, own), settings(is_part=True))

    for seed in range(15):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        band, comparisons = random_masks(draw, 8)
        x, grad = random_operands(comparisons, torch.float64)
        keys = x.k.shape[2]
        middle = draw.choice([0, draw.randint(0, keys), keys // 2])
        hops = hop(x, band, 0, middle), hop(x, band, middle, keys)
        (out, lse), other = (kernel.forward(part) for kernel, part in hops)
        merge_(out, lse, *other)
        gradients = [kernel.backward(part, grad, out, as_last(lse)) for kernel, part in hops]
        dq, dk, dv = zip(*gradients, strict=True)
        found = out, sum(dq), torch.cat(dk, 2), torch.cat(dv, 2)
        assert_close(found, reference(x, grad, band), TOLERANCES[torch.float64], f"seed {seed}")


@pytest.mark.parametrize("empty", [0, 1, 2])
def test_an_empty_dim_gives_empty_results(empty):
    comparisons = comparisons_of([Segment(3), Segment(4)])
    x, grad = random_operands(comparisons, torch.float32)
    q, grad = (t.narrow(empty, 0, 0) for t in (x.q, grad))
    k, v = (t if empty == 2 else t.narrow(empty, 0, 0) for t in (x.k, x.v))
    if empty != 1:
        comparisons = [
            each._replace(by_query=each.by_query.narrow(empty, 0, 0)) for each in comparisons
        ]
    x = x._replace(q=q, k=k, v=v, comparisons=comparisons)
    _, found = run(x, grad, CAUSAL, known_masks(CAUSAL, comparisons))
    assert [t.shape for t in found] == [t.shape for t in (q, q, k, v)]
    assert not any(t.any() for t in found)


def slices_for(comparisons):
    return known_masks(CAUSAL, comparisons).slices(torch.empty(1, 8, 1, 32))


def test_a_prompt_is_read_by_one_call_for_all_its_answers():
    found = slices_for(comparisons_of([Segment(128, (Segment(64),) * 8)] * 2, filler=7))
    assert len(found) == 2 * (1 + 8)
    assert all(each.mask is None for each in found)


def test_tiny_examples_share_calls():
    assert len(slices_for(comparisons_of([Segment(4)] * 120))) <= 12


def test_many_short_rows_stay_with_tiles():
    ids = (torch.arange(16) // 5).expand(64, 1, 1, 16)
    assert slices_for([Comparison("eq", ids.mT, ids)]) is None


@pytest.mark.parametrize("window", [None, 4096])
def test_the_masks_of_long_examples_grow_only_with_their_length(window):
    found = slices_for(comparisons_of([Segment(9001, (Segment(3001),) * 2)], window=window))
    assert sum(each.mask.numel() for each in found if each.mask is not None) < 15003 * 1024


@pytest.mark.parametrize("mesh", [Mesh(dp=1), Mesh(cp=2)], ids=["whole", "ring"])
def test_a_step_works_out_its_slices_once_for_both_passes(mesh):
    def spy(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    with (
        spy(masked, "slices_of") as arranged,
        spy(Sliced, "forward") as forward,
        spy(Sliced, "backward") as backward,
    ):
        assert_parity(lambda: Masked("documents"), lambda: masked_batch(2, 40), mesh, steps=2)
    assert arranged.call_count == forward.call_count == backward.call_count > 0
