"""A loop that keeps meeting new shapes does not keep growing, and what it drops is freed."""

import gc
import weakref

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh
from shardir.eager.live import recent
from shardir.support import caches


def objects_after(rounds, steps):
    """The number of Python objects after each round of steps, in which an accuracy is computed from live logits."""
    model = nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 32))
    shardir.distribute(model, Mesh(tp=2), plan={"1.weight": "[tp, _]", "1.bias": "[tp]"})
    for turn in range(rounds * steps):
        tokens = torch.randint(32, (2, 3 + turn))
        logits = model(tokens)
        assert logits.to_local().shape[-1] == 16
        (logits[:, :-1].argmax(-1) == tokens[:, 1:]).float().mean()
        if turn % steps == steps - 1:
            caches.note_new_shape()
            gc.collect()
            yield len(gc.get_objects())


def test_objects_stop_growing_under_small_limits(monkeypatch):
    monkeypatch.setattr(recent, "MIN_KEPT", 4)
    monkeypatch.setattr(caches, "MAX_NEW_SHAPES", 1)
    _, first, last = objects_after(rounds=3, steps=12)
    assert (
        last - first < 12 * 100
    )  # the programs of a step have over 1,000, and the last shapes keep a few each


@pytest.mark.slow
def test_objects_stop_growing():
    counts = list(objects_after(rounds=10, steps=100))
    assert max(counts[6:]) < max(counts[2:6]) + 20_000


def test_there_is_room_for_a_call_that_needs_many_programs():
    programs, built = recent.Recent(), []
    for _ in range(2):
        programs.start_call()
        for key in range(3 * recent.MIN_KEPT):
            programs.get(key, lambda: built.append(None))
    assert len(built) == 3 * recent.MIN_KEPT


class Logging(nn.Module):
    """Keeps an output as an attribute. With `reads`, it cannot be traced."""

    def __init__(self, reads):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
        self.reads = reads

    def forward(self, x):
        loss = self.layers(-x if self.reads and x.sum().item() > 0 else x).square().mean()
        self.last_loss = loss
        return loss


def trained_and_dropped(how):
    """Returns weak references to a model and to one of its shards."""
    model = Logging(reads=how == "op by op")
    optimizer = torch.optim.Adam(model.parameters())
    x = torch.randn(4, 4)
    if how == "parallelize":
        shardir.parallelize(model, x, Mesh(dp=2), optimizer=optimizer)(x)
    else:
        shardir.distribute(model, Mesh(dp=2))
        model(x).backward()
        optimizer.step()
    weight = model.layers[0].weight
    weight.detach().nonzero()  # an op that no program can run
    return weakref.ref(model), weakref.ref(weight.to_local().untyped_storage())


@pytest.mark.parametrize("how", ["parallelize", "distribute", "op by op"])
def test_a_model_that_is_dropped_is_freed(how):
    references = trained_and_dropped(how)
    while gc.collect():  # each collection frees tensors, which may have held other cycles
        pass
    assert [reference() for reference in references] == [None, None]
