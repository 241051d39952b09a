"""What models do, traced and trained beside eager PyTorch."""

import collections
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardir
from shardir import Mesh
from shardir.dialects.dist.origin import origin_of
from shardir.interop import trees
from tests.frontend.models import Probe, batch, ops_of
from tests.parity import assert_close, assert_parity, seeded, sgd
from tests.zoo import GQA, ZOO, text


def writes_through_views(_, y):
    y = y.clone()
    y[:, 0] *= 2
    y.transpose(0, 2)[1].mul_(y[0, 0, 0].detach().clone())
    y.view(-1)[::3] = 0
    y.diagonal(0, 1, 2).add_(3)
    y.unfold(2, 2, 2)[0].neg_()
    return y.unsqueeze_(0).transpose_(1, 2)


def assigns_under_masks(module, y):
    y = y.clone()
    y[y > 0.3] = 0.5
    y[:, y[0] < -0.5] = 1
    y[y[..., 0] < 0] = module.layer.bias
    return y


def changes_buffers(module, y):
    module.buffer_mean = 0.9 * module.buffer_mean + 0.1 * y.detach().mean((0, 1))
    module.buffer_count[1] += 1
    return y - module.buffer_mean * module.buffer_count.sum()


def writes_to_out(_, y):
    torch.add(y.detach(), 1, out=(resized := torch.empty(0)))
    return y * torch.sin(resized, out=torch.empty_like(y))


def penalises_gradient(_, y):
    return y * torch.autograd.grad(y.tanh().pow(2).sum(), y, create_graph=True)[0]


def draws(_, y):
    torch.rand(3)
    noise = torch.randn_like(y.transpose(0, 1)).transpose(0, 1) + torch.bernoulli(
        y.detach().sigmoid()
    )
    return F.dropout(y)[..., torch.randperm(8)] + noise * torch.randint(5, (8,))


def checkpoints_dropout(module, y):
    return checkpoint(
        lambda z: F.dropout(module.layer(F.dropout(z))), y, use_reentrant=False
    ) + F.dropout(y)


def checkpoints_with_reentry(module, y):
    return checkpoint(lambda z: F.dropout(module.layer(z)), y, use_reentrant=True)


def branches_on_constants(_, y):
    return (
        y[:, torch.arange(6) % 2 == 0]
        * int(torch.arange(4).sum())
        * torch.from_numpy(np.arange(8.0)).float()
    )


def rotates(_, y):
    pairs = torch.view_as_complex(y.view(4, 6, 4, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones(4), torch.arange(4.0)).conj() * 1j)


def has_losses(_, y):
    classes, soft = torch.arange(32).view(4, 8) % 6, y.detach().cos().abs()
    return (
        F.cross_entropy(y, classes, weight=torch.arange(6.0), label_smoothing=0.1, ignore_index=2)
        + F.cross_entropy(y[0, 0], torch.tensor(3))
        + F.mse_loss(y, y.flip(0))
        + F.binary_cross_entropy(y.sigmoid(), soft)
        + F.binary_cross_entropy_with_logits(y, soft, pos_weight=torch.full((8,), 2.0))
    )


def with_layer(layer):
    return Probe(lambda module, y: trees.flatten(module.extra(y))[0][0], extra=layer)


FUNCTIONS = (
    *(
        writes_through_views,
        assigns_under_masks,
        writes_to_out,
        penalises_gradient,
        draws,
        checkpoints_dropout,
    ),
    *(checkpoints_with_reentry, branches_on_constants, rotates, has_losses),
)
MODELS = {
    **{function.__name__: lambda function=function: Probe(function) for function in FUNCTIONS},
    "buffers": lambda: Probe(
        changes_buffers, buffer_mean=torch.zeros(8), buffer_count=torch.zeros(2, dtype=int)
    ),
    "as_strided": lambda: Probe(lambda _, y: y.transpose(0, 1).as_strided((3, 4), (5, 2), 3)),
    "distribution": lambda: Probe(
        lambda _, y: torch.distributions.Normal(y, y.exp()).log_prob(y.flip(1))
    ),
    "lstm": lambda: with_layer(nn.LSTM(8, 4, batch_first=True)),
    "instance_norm": lambda: with_layer(
        nn.InstanceNorm1d(6, affine=True, track_running_stats=True)
    ),
    "spectral_norm": lambda: with_layer(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
}


@pytest.mark.parametrize("name", MODELS)
def test_trains_as_eager_does(name):
    assert_parity(MODELS[name], batch, Mesh(dp=2), steps=2, plan={}, rng="exact")


def test_a_parameter_held_by_a_closure_gets_its_gradient():
    def make():
        model = Probe()
        weight = model.layer.weight
        model.function = lambda _, y: y + weight.pow(2).sum()
        model.layer.bias.register_hook(lambda gradient: gradient * 3)
        return model

    assert_parity(make, batch, Mesh(dp=2), plan={})


def test_the_default_dtype_of_the_trace_stays_in_the_program():
    model, x = (
        Probe(lambda _, y: y + torch.arange(8) / 3 + torch.ones(8)).double(),
        batch().double(),
    )
    torch.set_default_dtype(torch.float64)
    try:
        expected, program = model(x), shardir.export(model, x, Mesh(dp=2))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(shardir.Step(program, state=model.state_dict())(x), expected, rtol=1e-12, atol=0)


def test_experts_that_use_grouped_products():
    config = hf.MixtralConfig(**GQA | {"num_hidden_layers": 1}, num_local_experts=4)
    assert_parity(lambda: hf.MixtralForCausalLM(config), text, Mesh(dp=2), steps=1, plan={})


@pytest.mark.parametrize(
    ("name", "operands", "is_causal"), [("llama", 3, True), ("qwen3", 4, False)]
)
def test_attention_gets_unrepeated_heads_and_a_mask_only_if_it_needs_one(name, operands, is_causal):
    model = ZOO[name][0]()
    program = shardir.export(model, ZOO[name][1](), Mesh(dp=2), optimizer=sgd(model))
    forward, backward = (
        ops_of(program, "aten.attention")[0],
        ops_of(program, "aten.attention_backward")[0],
    )
    assert (len(forward.operands), forward.arg("is_causal")) == (operands, is_causal)
    assert (
        forward.operands[1].type.get_shape()
        == backward.results[1].type.get_shape()
        == (4, 2, 32, 16)
    )
    assert origin_of(backward)[:2] == ("backward", "model.layers.1.self_attn")
    assert origin_of(backward)[2:] == origin_of(forward)[2:] != ("", 0)


@pytest.mark.parametrize(
    ("diagonal", "tril", "is_causal"), [(0, None, True), (1, 1, False), (6, None, False)]
)
def test_a_constant_mask_is_folded(diagonal, tril, is_causal):
    def attend(_, y):
        return F.scaled_dot_product_attention(
            *[y[:, None]] * 3, torch.ones(6, 6, dtype=bool).tril(diagonal)
        )

    (op,) = ops_of(
        assert_parity(lambda: Probe(attend), batch, Mesh(dp=2), steps=1).program, "aten.attention"
    )
    assert (len(op.operands), op.arg("tril"), op.arg("is_causal")) == (3, tril, is_causal)


def test_a_causal_table_is_folded_though_no_op_shows_its_structure():
    def attend(_, y):
        table = torch.tensor([[key <= query for key in range(6)] for query in range(6)])
        return F.scaled_dot_product_attention(*[y[:, None]] * 3, table)

    (op,) = ops_of(
        assert_parity(lambda: Probe(attend), batch, Mesh(dp=2), steps=1).program, "aten.attention"
    )
    assert len(op.operands) == 3 and op.arg("is_causal")


def test_export_changes_nothing_and_is_repeatable():
    model, x = seeded(MODELS["buffers"]), batch()
    model.extra = nn.Dropout()
    model.function = lambda module, y: module.extra(changes_buffers(module, y))
    tensors, generators = (
        dict(model.state_dict(keep_vars=True)),
        (torch.get_rng_state(), random.getstate()),
    )
    texts = [str(shardir.export(model, x, Mesh(dp=2), optimizer=sgd(model))) for _ in range(2)]
    assert texts[0] == texts[1] == str(shardir.Program.parse(texts[0]))
    assert all(tensors[name] is tensor for name, tensor in model.state_dict(keep_vars=True).items())
    assert torch.equal(generators[0], torch.get_rng_state()) and generators[1] == random.getstate()
    assert (
        not model.buffer_count.any()
        and model.layer.weight.grad is None
        and not model._forward_hooks
    )


def test_outputs_keep_their_structure():
    Pair = collections.namedtuple("Pair", "first second")
    model, x = Probe(), batch()
    model.forward = lambda x, scale: {"pair": Pair(model.layer(x) * scale, None), "same": [x, 3]}
    expected = model(x, 2)
    found = shardir.parallelize(model, (x, 2), Mesh(dp=2))((x, 2))
    assert type(found["pair"]) is Pair
    assert_close(found, expected)


def test_a_type_named_in_a_program_is_never_imported():
    output = trees.unflatten(
        {"kind": "dict", "keys": ("cmd",), "items": ({"kind": "tensor"},), "type": "os.system"}, [1]
    )
    assert output.cmd == output["cmd"] == output[0] == 1
