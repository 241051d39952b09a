"""Assertions, graph breaks and vision-language models on the GPU, from batches on the host."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardir
from shardir import Mesh
from shardir.eager.live.tensor import ref_of
from tests import test_assertions, test_graph_breaks
from tests.loops import adam, plain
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


class Glued(test_graph_breaks.Selecting):
    """Its Python reads weights of its own and of a part, and passes some to the parts."""

    def __init__(self):
        super().__init__(layers=2)
        self.queries = nn.Parameter(torch.randn(10, 4))

    def forward(self, x):
        first, second = self.blocks
        x = x / x.max().item() + self.queries[: len(x)]
        mixed = first(self.queries[:4]) + first(self.queries + 1).mean()
        x = checkpoint(second, first(x) @ mixed, use_reentrant=False)
        return (self.head(x) + x @ self.head.weight.T).square().mean()


def accumulating(model, device):
    optimizer = adam(model)
    for turn in range(4):
        (loss := model(test_graph_breaks.rows(turn, 8).to(device))).backward()
        yield loss
        if turn % 2:
            yield nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    with torch.no_grad():
        yield model(test_graph_breaks.rows(9, 8).to(device))
    yield from model.parameters()


ALL = ["optimizer", "weights", "activations"]
OFFLOADS = {
    "optimizer": dict(mesh=Mesh(dp=2), offload=["optimizer"], zero=1),
    "one device": dict(mesh=Mesh(dp=1), offload=ALL),
    "zero0": dict(mesh=Mesh(dp=2), offload=ALL),
    "zero3": dict(mesh=Mesh(dp=2, tp=2), offload=ALL, zero=3, plan=test_graph_breaks.PLAN),
    "limit": dict(mesh=Mesh(dp=2), offload=ALL, memory_limit="1MB"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", OFFLOADS)
def test_offload_reaches_the_parts_and_the_python(case, device):
    options = OFFLOADS[case]
    model = shardir.distribute(seeded(Glued), device=device, **options)
    runs = (accumulating(each, device) for each in (model, seeded(Glued).to(device)))
    assert_close(*(list(map(plain, run)) for run in runs))
    for parameter in model.parameters():
        assert ref_of(parameter).storage.best.is_on_host == ("weights" in options["offload"])
        assert ref_of(parameter.grad).storage.best.is_on_host
    assert ", ".join(options["offload"]) in shardir.report_of(model)


@pytest.mark.parametrize("name", ["llava", "qwen"])
def test_a_vision_language_model(name, device):
    make_model, make_batch = MODELS[name]
    batches = [seeded(partial(make_batch, counts)) for counts in COUNTS[:2]]
    assert_trains_as_eager(make_model, batches, device, zero=3)
