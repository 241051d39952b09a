"""What `export` refuses or warns of, and what it says."""

import random
import time

import numpy as np
import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from tests.frontend.models import Probe, batch
from tests.parity import sgd


def export(model, mesh=None, **options):
    return shardir.export(
        model, batch(), mesh or Mesh(dp=2), **{"optimizer": sgd(model), **options}
    )


def swallows_the_refusal(_, y):
    try:
        return y if y.sum() > 0 else -y
    except Exception:
        return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, y: y if y.sum() > 0 else -y, "depends on a tensor's values"),
        (lambda _, y: y * y.sum().item(), "depends on a tensor's values"),
        (lambda _, y: y[y > 0], "depends on a tensor's values"),
        (lambda _, y: y * y.tolist()[0][0][0], "depends on a tensor's values"),
        (lambda _, y: y if torch.rand(()) < 0.5 else -y, "depends on a tensor's values"),
        (swallows_the_refusal, "depends on a tensor's values"),
        (lambda _, y: y * random.random(), "Python's random generator"),
        (lambda _, y: y * np.random.rand(), "NumPy's random generator"),
        (lambda module, y: y * module.generator.normal(), "NumPy's random generator"),
        (lambda _, y: y * torch.rand(8, generator=torch.manual_seed(0)), "seeds a generator"),
        (lambda module, y: y * module.plain.add_(1), "register it as a buffer"),
        (lambda module, y: y * module.plain[0].add_(1), "register it as a buffer"),
        (lambda _, y: y @ y, "raised RuntimeError"),
        (lambda module, y: y * module.sparse(torch.arange(6)), "sparse=False"),
    ],
)
def test_a_forward_that_cannot_be_traced_is_refused_with_its_line(function, message):
    extras = {
        "plain": torch.zeros(1),
        "generator": np.random.default_rng(0),
        "sparse": nn.Embedding(6, 8, sparse=True),
    }
    model = Probe(function, **extras)
    weight, state = model.layer.weight, random.getstate()
    with pytest.raises(ShardirError, match=message) as raised:
        export(model)
    file, _, line = raised.value.where.rpartition(":")
    assert file.endswith("test_refusals.py") and int(line) in {
        at for *_, at in function.__code__.co_lines()
    }
    assert model.layer.weight is weight and not model.plain.any() and random.getstate() == state


def test_changed_attributes_are_named_and_put_back():
    def count(module, y):
        module.calls += 1
        module.seen.append(y)
        module.same = 1000 + module.calls - 1
        module.register_buffer("first", y.detach())
        return y

    model = Probe(count, calls=0, seen=[], same=1000)
    with pytest.raises(ShardirError, match="attributes calls, first, seen, but"):
        export(model)
    assert (model.calls, model.seen, list(model.buffers())) == (0, [], [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero": 4}, "zero=4 is not valid"),
        ({"zero": True}, "zero=True is not valid"),
        ({"zero": 1, "mesh": Mesh(tp=2)}, "needs a 'dp' axis"),
        ({"sequence_parallel": True}, "needs a 'tp' axis"),
        ({"stages": ["layer"]}, "needs a 'pp' axis"),
        ({"precision": "bfloat16"}, "did you mean 'bf16'"),
        ({"plan": "megatorn"}, "did you mean 'megatron'"),
        ({"plan": {"layre": "colwise"}}, "did you mean 'layer'"),
        ({"microbatches": 0}, "microbatches must be"),
        ({"memory_limit": "lots"}, "memory_limit must be"),
        ({"recompute": ["lyer"]}, "did you mean 'layer'"),
        ({"clip_grad_norm": -1}, "positive number"),
        ({"clip_grad_norm": 1, "optimizer": None}, "needs gradients"),
        ({"inputs": {1: "[_, _, _]"}}, "is no tensor of the batch"),
        ({"inputs": {0: "[dp]"}}, "has rank 3"),
        ({"loss": "mse"}, "must be a function"),
        ({"loss": lambda model, x: model.layer(x)}, r"scalar, but loss= returned .* \[4, 6, 8\]"),
        ({"loss": lambda model, x: x.sum()}, "depends on none"),
        ({"optimizer": sgd(nn.Linear(2, 2))}, "no parameter of the model"),
        (
            {"optimizer": torch.optim.RMSprop(nn.Linear(2, 2).parameters())},
            "RMSprop is not supported",
        ),
        ({"mesh": {"dp": 2}}, "must be a shardir.Mesh"),
    ],
)
def test_bad_keywords(options, message):
    with pytest.raises(ShardirError, match=message):
        export(Probe(), **options)


def test_models_whose_training_would_differ():
    shared = Probe(other=nn.Linear(8, 8))
    shared.other.weight.data = shared.layer.weight.data
    with pytest.raises(ShardirError, match="share memory"):
        export(shared)
    with pytest.raises(ShardirError, match=r"changes the trained parameter 'table\.weight'"):
        export(
            Probe(
                lambda module, y: y * module.table(torch.arange(6)),
                table=nn.Embedding(6, 8, max_norm=1),
            )
        )
    optimizer = sgd(hooked := Probe())
    optimizer.register_step_post_hook(print)
    with pytest.raises(ShardirError, match="step hooks"):
        export(hooked, optimizer=optimizer)
    with pytest.raises(ShardirError, match="no shape yet"):
        export(Probe(other=nn.LazyLinear(2)))


def test_a_meta_buffer_that_no_state_dict_could_supply():
    model = Probe()
    model.register_buffer("table", torch.empty(8, device="meta"), persistent=False)
    with pytest.raises(ShardirError, match="lazy_init"):
        export(model)


def test_export_refuses_a_model_that_reads_a_clock():
    with pytest.raises(
        ShardirError, match=r"test_refusals\.py:\d+: .* would keep the value that it got now"
    ):
        export(Probe(lambda module, y: y * time.time()))
