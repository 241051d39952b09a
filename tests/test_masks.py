"""Masks of a known structure give eager PyTorch's numbers without a tensor of all scores, and skip what they hide."""

import math

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import shardir
from shardir import Mesh
from shardir.backend.kernels.attention import tiled, tiles
from shardir.dialects.aten.attention_masks import Band, Comparison
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.passes.cost import estimate
from tests.masks import MASKS, STRUCTURED, Masked, masked_batch, small_tiles
from tests.parity import assert_parity, sgd

LENGTH = 13


def square_tensors(program, length):
    values = (result for op in program.module.walk() for result in op.results if is_tensor(result))
    return [value.type for value in values if tensor_of(value).shape[-2:] == (length, length)]


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_gives_eager_numbers(name):
    with small_tiles():
        step = assert_parity(
            lambda: Masked(name), lambda: masked_batch(3, LENGTH), Mesh(dp=2), steps=2, rng="exact"
        )
    assert bool(square_tensors(step.program, LENGTH)) == (name not in STRUCTURED)


class Crossing(nn.Module):
    def __init__(self, keys, mask):
        super().__init__()
        self.keys, self.mask, self.project = keys, mask, nn.Linear(4, 4)

    def forward(self, x):
        memory = self.project(x)[:, :, : self.keys]
        return sdpa(x[:, :, :5], memory, memory.cos(), self.mask(x)).square().mean()


@pytest.mark.parametrize("keys", [1, 3, 9])
@pytest.mark.parametrize("diagonal", [-2, 0, 4])
def test_a_band_with_other_keys_than_queries(keys, diagonal):
    def mask(x):
        return torch.ones(5, keys, dtype=torch.bool).tril(diagonal) & (
            x[:, :1, None, :keys, 0] > -1
        )

    with small_tiles():
        assert_parity(
            lambda: Crossing(keys, mask), lambda: torch.randn(2, 2, 9, 4), Mesh(dp=1), steps=1
        )


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)

    def forward(self, x, present, _):
        future = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        padding = torch.zeros(present.shape).masked_fill(~present, -math.inf)
        return (
            self.attention(x, x, x, padding, need_weights=False, attn_mask=future)[0]
            .square()
            .mean()
        )


def test_the_masks_of_torchs_own_layer():
    step = assert_parity(Encoder, lambda: masked_batch(4, LENGTH), Mesh(dp=2), steps=1)
    assert not square_tensors(step.program, LENGTH)


def decoder(length, **config):
    sizes = dict(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    config = hf.MistralConfig(
        num_hidden_layers=2, max_position_embeddings=length, use_cache=False, **sizes, **config
    )
    return hf.MistralForCausalLM(config)


def text(length, extra):
    ids, positions = torch.randint(32, (2, length)), torch.arange(length)
    extras = {
        "attention_mask": (positions >= torch.tensor([[0], [4]])).long(),
        "position_ids": torch.stack([positions % 5, positions % 9]),
    }
    return {"input_ids": ids, "labels": ids} | ({extra: extras[extra]} if extra else {})


@pytest.mark.parametrize("extra", ["attention_mask", "position_ids"])
def test_the_masks_of_transformers(extra):
    with small_tiles():
        step = assert_parity(
            lambda: decoder(64, sliding_window=6), lambda: text(LENGTH, extra), Mesh(dp=2), steps=1
        )
    assert not square_tensors(step.program, LENGTH)


def test_a_padding_mask_adds_little_to_the_predicted_peak():
    def peak(extra):
        model = decoder(8192, sliding_window=None)
        program = shardir.export(model, text(8192, extra), Mesh(dp=1), optimizer=sgd(model))
        shardir.PassManager.parse("auto-parallel").run(program)
        return estimate(program.module).peak_bytes

    assert peak("attention_mask") <= 1.02 * peak(None)


def covered(found, length):
    counts = torch.zeros(length, length, dtype=torch.long)
    for tile in found:
        counts[tile.queries.start : tile.queries.stop, tile.keys.start : tile.keys.stop] += 1
    return counts


def test_tiles_skip_what_a_window_hides():
    counts = covered(tiles.squares(256, 256, Band(-31, 0), 16, None), 256)
    assert (
        counts.max() == 1 and counts[torch.ones(256, 256, dtype=torch.bool).tril().triu(-31)].all()
    )
    assert counts.sum() < 256 * (32 + 16)


def test_tiles_skip_other_documents_and_need_no_mask_inside_one():
    ids = torch.arange(256) // 64
    grid = tiles.read_grid(
        [Comparison("eq", ids.view(1, 1, -1, 1), ids.view(1, 1, 1, -1))], 256, 256, 16
    )
    found = list(tiles.squares(256, 256, Band(), 16, grid))
    assert torch.equal(covered(found, 256).bool(), ids[:, None] == ids)
    assert not any(tile.needs_mask for tile in found)


def test_merging_with_no_keys_changes_nothing():
    out, lse = torch.tensor([[1.0], [0.0]]), torch.tensor([0.5, -math.inf])
    tiled.merge_(out, lse, torch.zeros(2, 1), torch.full((2,), -math.inf))
    assert out.tolist() == [[1.0], [0.0]] and lse.tolist() == [0.5, -math.inf]
