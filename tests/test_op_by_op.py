"""What cannot be traced still runs on the sharded weights, and so does generation."""

import copy
import logging
import random

import numpy as np
import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh
from shardir.session.own_loop.distribution import session_of
from tests.launcher import on_ranks
from tests.loops import adam, batch, plain
from tests.models import llama
from tests.parity import assert_close, seeded
from tests.test_own_loop import Classifier, compare, plain_loop
from tests.zoo import text


class Untraceable(Classifier):
    def __init__(self):
        super().__init__()
        self.extra = nn.Linear(6, 6)

    def forward(self, x, y=None):
        if self.training and torch.rand(()) < 0.5:  # drops a layer
            x = x + self.extra(x)
        x = x * float(np.random.uniform(0.5, 1.5)) * random.choice([1, 2])
        rows = (x[:, 0] > x[:, 0].min().item()).nonzero()[:, 0]
        return super().forward(x[rows], None if y is None else y[rows])


def with_seeded_python(loop, seed=0):
    def run(model):
        random.seed(seed if session_of(model) else 0)
        np.random.seed(seed if session_of(model) else 0)
        return loop(model)

    return run


@pytest.mark.parametrize("options", [dict(zero=3), dict(mesh=Mesh(dp=2, pp=2))], ids=["tp", "pp"])
def test_an_untraceable_model_trains(options, caplog):
    with caplog.at_level(logging.WARNING, "shardir"):
        compare(with_seeded_python(plain_loop), make_model=Untraceable, **options)
    assert caplog.text.count("op by op") <= 2 and "test_op_by_op.py" in caplog.text


def test_the_work_and_the_gradients_are_split():
    class Reading(Classifier):
        def forward(self, x, y):
            return super().forward(x / x.max().item(), y)

    model = shardir.distribute(Reading(), Mesh(dp=2), zero=2)
    output = model(*batch(0))
    output["loss"].backward()
    assert (
        output["logits"].to_local().shape == (4, 3)
        and model.up.weight.grad.to_local().numel() == 30
    )


def test_wav2vec2_trains():
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    def make_model():
        sizes = dict(
            hidden_size=16,
            intermediate_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
            vocab_size=8,
        )
        convolutions = dict(
            conv_dim=(8, 8), conv_stride=(4, 2), conv_kernel=(4, 2), num_conv_pos_embeddings=4
        )
        masks = dict(
            mask_time_prob=0.5, mask_time_length=2, layerdrop=0.3, num_conv_pos_embedding_groups=2
        )
        return Wav2Vec2ForCTC(
            Wav2Vec2Config(**sizes, **convolutions, **masks, ctc_loss_reduction="mean")
        )

    def loop(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(2):
            loss = model(torch.randn(2, 160), labels=torch.randint(1, 8, (2, 3))).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss

    compare(with_seeded_python(loop), Mesh(dp=2), make_model, zero=3)


def generate(model, seed=0, **options):
    inputs = seeded(lambda: text(2, 5))["input_ids"]
    mask = torch.tensor([[0, 1, 1, 1, 1], [1] * 5])
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "pad_token_id": 0, **options}
    return seeded(lambda: model.generate(inputs, attention_mask=mask, **options), seed)


def small():
    return seeded(lambda: llama(num_hidden_layers=1))


def test_generation_is_compiled_and_gives_eagers_tokens(caplog):
    model = shardir.distribute(small(), Mesh(tp=2), plan="megatron")
    with caplog.at_level(logging.WARNING, "shardir"):
        for options in ({}, {"do_sample": True}):
            assert torch.equal(generate(model, **options), generate(small(), **options))
    assert "op by op" not in caplog.text and session_of(model).programs.compiles <= 4
    assert (
        2 * model.model.layers[0].mlp.up_proj.weight.to_local().numel()
        == model.model.layers[0].mlp.up_proj.weight.numel()
    )


def test_generation_between_the_steps_of_parallelize():
    model, eager = small(), small()
    step, optimizer = (
        shardir.parallelize(model, seeded(text), Mesh(dp=2), optimizer=adam(model), zero=3),
        adam(eager),
    )
    for turn in range(2):
        optimizer.zero_grad()
        (loss := eager(**seeded(text, turn)).loss).backward()
        optimizer.step()
        assert_close(step(seeded(text, turn)), loss.detach())
        assert torch.equal(generate(model, num_beams=2), generate(eager, num_beams=2))


def test_a_cache_that_is_passed_by_hand_is_updated():
    def loop(model):
        ids = text(2, 6)["input_ids"]
        with torch.no_grad():
            cache = model(ids[:, :4], use_cache=True).past_key_values
            for position in (4, 5):
                output = model(ids[:, position : position + 1], past_key_values=cache)
                assert output.past_key_values is cache
                yield from (output.logits, cache.get_seq_length())

    compare(loop, Mesh(tp=2), small, plan="megatron")


def on_two_processes(rank):
    compare(with_seeded_python(plain_loop, seed=rank), Mesh(dp=2), Untraceable, zero=3)
    model = shardir.distribute(small(), Mesh(tp=2), plan="megatron")
    assert torch.equal(
        generate(model, seed=rank, do_sample=True), generate(small(), do_sample=True)
    )
    copied = copy.deepcopy(model)
    assert torch.equal(
        generate(copied, seed=rank, do_sample=True), generate(small(), do_sample=True)
    )
    model, eager = (seeded(Untraceable).eval() for _ in range(2))
    shardir.distribute(model, Mesh(dp=2), local=True)
    local = with_seeded_python(lambda m: m(*(part.split([5, 3])[rank] for part in batch(0))), rank)(
        model
    )
    assert_close(
        plain(local["loss"]), with_seeded_python(lambda m: m(*batch(0)))(eager)["loss"].detach()
    )


def test_on_real_processes():
    on_ranks(on_two_processes)
