"""Assertions, graph breaks and vision-language models on the GPU, from batches on the host."""

from functools import partial

import pytest

import shardir
from shardir import Mesh
from tests import test_assertions, test_graph_breaks
from tests.loops import plain
from tests.parity import assert_close, seeded, sgd
from tests.vision_language import COUNTS, MODELS

pytestmark = pytest.mark.gpu


def assert_trains_as_eager(make_model, batches, device, **options):
    eager = seeded(make_model).to(device)
    model = shardir.distribute(seeded(make_model), Mesh(dp=2), device=device, **options)
    optimizers = [sgd(eager), sgd(model)]
    for batch in batches:
        outputs = [eager(**{key: x.to(device) for key, x in batch.items()}), model(**batch)]
        losses = [getattr(output, "loss", output) for output in outputs]
        assert_close(*map(plain, losses))
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(*(list(map(plain, each.parameters())) for each in (model, eager)))
    return model


def test_a_failed_check_does_no_harm(device):
    check = test_assertions.by_raise
    test_assertions.assert_a_bad_batch_does_no_harm(check, ValueError, Mesh(dp=2), device=device)


def test_parts_under_a_limit(device):
    batches = [{"x": test_graph_breaks.rows(turn)} for turn in range(2)]
    model = assert_trains_as_eager(test_graph_breaks.Selecting, batches, device, memory_limit="1MB")
    assert "program 1" in shardir.report_of(model)


@pytest.mark.parametrize("name", ["llava", "qwen"])
def test_a_vision_language_model(name, device):
    make_model, make_batch = MODELS[name]
    batches = [seeded(partial(make_batch, counts)) for counts in COUNTS[:2]]
    assert_trains_as_eager(make_model, batches, device, zero=3)
