"""TRL's head, which works in chunks on one device, runs in tiles by default."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from trl.trainer.utils import add_fused_lm_head

import shardir
from shardir import Mesh
from shardir.frontend.tracing import tiled_heads
from shardir.interop.private.trl_tracing import _is_first_maximum
from shardir.passes.tiling import tile
from tests.parity import assert_close, seeded
from tests.test_startup import LiveBytes

FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def model_with_head(vocabulary, outputs=FIELDS, **config):
    sizes = dict(
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    model = seeded(lambda: LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **sizes, **config)))
    add_fused_lm_head(model, outputs=outputs, temperature=0.7)
    return model


def results(model, rows, length):
    """Returns the head's outputs with and without gradients, and the gradients of a loss that reads two of them."""
    tokens = seeded(lambda: torch.randint(200, (rows, length)))
    batch = dict(input_ids=tokens, labels=tokens.masked_fill(tokens < 30, -100), fused_lm_head=True)
    output = model(**batch)
    (output.log_probs.sum(-1).exp2().mean() + output.loss - output.entropy.mean()).backward()
    found = {name: output[name] for name in FIELDS} | {
        name: p.grad for name, p in model.named_parameters()
    }
    model.zero_grad()
    with torch.no_grad():
        found["evaluated"] = model(**batch).log_probs
    return {name: getattr(x, "full_tensor", x.detach)() for name, x in found.items()}


@pytest.fixture
def tilings(monkeypatch):
    """The number of tiles of each head that is compiled, where 16 rows make a tile."""
    counts, tile_regions = [], tile.tile_regions

    def spy(step, chosen):
        counts.extend(count for region, count in chosen.items() if "lm_head" in region.modules)
        tile_regions(step, chosen)

    monkeypatch.setattr(tiled_heads, "TILE_LOGITS", 16 * 256)
    monkeypatch.setattr(tile, "tile_regions", spy)
    return counts


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("mesh", "options", "config", "count"),
    [
        (Mesh(dp=2), dict(zero=3), dict(tie_word_embeddings=True, final_logit_softcapping=2.0), 4),
        slow(Mesh(dp=2, tp=2), dict(plan="megatron"), dict(logit_scale=0.5), 2),
        (Mesh(pp=2), dict(microbatches=2), {}, 4),
        slow(Mesh(dp=2), dict(tiles={"lm_head": 3}), dict(unpadded_vocab_size=250), 3),
    ],
)
def test_a_tiled_head_gives_what_trls_chunks_give(mesh, options, config, count, tilings):
    model = shardir.distribute(model_with_head(256, **config), mesh, **options)
    assert_close(results(model, 4, 33), results(model_with_head(256, **config), 4, 33))
    assert (
        len(tilings) > 1 and set(tilings) <= {count, 8 // mesh.size_of("dp")} and count in tilings
    )


def test_of_equal_logits_the_first_is_the_best():
    logits = torch.tensor([[1.0, 3.0, 3.0, 2.0]]).expand(4, 4)
    assert _is_first_maximum(logits, torch.arange(4)).tolist() == [False, True, False, False]


@pytest.mark.slow
def test_the_tiles_follow_the_size_of_the_batch(tilings):
    eager = model_with_head(256)
    model = shardir.distribute(model_with_head(256), Mesh(dp=2), skip_rows=False)
    for rows, length, count in [
        (2, 4, None),
        (2, 6, None),
        (2, 100, 8),
        (2, 120, None),
        (3, 100, 10),
    ]:
        tilings.clear()
        assert_close(results(model, rows, length), results(eager, rows, length))
        assert set(tilings) == {count} - {None}, (rows, length)


@pytest.mark.slow
def test_8000_tokens_peak_under_half_their_logits():
    model = shardir.distribute(
        model_with_head(65536, ("log_probs", "entropy", "is_top1")), Mesh(dp=1)
    )
    tokens = torch.randint(65536, (16, 501))
    model(input_ids=tokens, labels=tokens, fused_lm_head=True)  # which compiles
    with LiveBytes() as live:
        model(input_ids=tokens, labels=tokens, fused_lm_head=True).loss.backward()
    print(f"the peak is {live.peak / (8000 * 65536 * 4):.2f} of the logits")
    assert 0.05 < live.peak / (8000 * 65536 * 4) <= 0.5


def test_a_head_with_few_labels_takes_fewer_tiles_until_it_outgrows_them(tilings):
    model, eager = shardir.distribute(model_with_head(256), Mesh(dp=1)), model_with_head(256)
    tokens = seeded(lambda: torch.randint(200, (4, 32)))
    for labelled in (2, 3, 12):
        labels = tokens.masked_fill(torch.arange(32) < 32 - labelled, -100)
        batch = dict(input_ids=tokens, labels=labels, fused_lm_head=True)
        assert_close(model(**batch).loss, eager(**batch).loss)
    assert tilings == [8, 8]  # the dense form and the second packed one: the first needs no tiles
