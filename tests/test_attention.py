"""Attention stays one op, forward and backward, whatever its arguments, and its dropout is drawn alike in both."""

import re
from contextlib import nullcontext

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import shardir
from shardir import Mesh
from shardir.backend.kernels.attention import blockwise
from shardir.passes.cost import estimate
from tests.gpu.kernel_checks import DROPOUTS, check_dropout
from tests.parity import assert_close, assert_parity, parallel_step, sgd
from tests.zoo import ZOO


class Attend(nn.Module):
    """`function(q, k, v, bias)` on tensors of shape [rows, 4, 6, 8]. The values come from one weight alone."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.qk, self.v = nn.Linear(8, 64), nn.Linear(8, 32, bias=False)
        self.bias = nn.Parameter(torch.randn(4, 6, 6))

    def forward(self, x):
        q, k, v = (
            t.unflatten(-1, (4, 8)).transpose(1, 2) for t in (*self.qk(x).chunk(2, -1), self.v(x))
        )
        out = self.function(q, k, v, self.bias)
        return (out * torch.arange(out.shape[-1]).cos()).mean() + 0 * (self.bias.sum() + q.sum())


def rows():
    return torch.randn(4, 6, 8)


def ops_of(program):
    return [op for op in program.module.walk() if op.name.startswith("aten.")]


def assert_fused(program):
    names = [op.name for op in ops_of(program)]
    assert names.count("aten.attention") >= names.count("aten.attention_backward") > 0
    assert "aten.bmm" not in names and "aten._safe_softmax" not in names


CALLS = {
    "dropout": lambda q, k, v, bias: sdpa(q, k, v, dropout_p=0.3, is_causal=True),
    "learned bias": lambda q, k, v, bias: sdpa(q, k, v, bias),
    "bias and dropout": lambda q, k, v, bias: sdpa(q, k, v, bias[0, 0], dropout_p=0.3),
    "boolean mask": lambda q, k, v, bias: sdpa(q, k, v, bias > 1, dropout_p=0.3),
    "grouped heads": lambda q, k, v, bias: sdpa(
        q, k[:, :2], v[:, :2], dropout_p=0.3, enable_gqa=True
    ),
    "narrow values": lambda q, k, v, bias: sdpa(q, k[:, :, :5], v[:, :, :5, :3], scale=-0.5),
    "shared queries": lambda q, k, v, bias: sdpa(q[:1, :1], k, v, dropout_p=0.3),
    "rank 2": lambda q, k, v, bias: sdpa(q[0, 0], k[1, 0], v[2, 0], bias[0], dropout_p=0.3),
    "rank 3": lambda q, k, v, bias: sdpa(q[:, 0], k[:, 1], v[:, 2], bias, dropout_p=0.3),
    "rank 5": lambda q, k, v, bias: sdpa(
        *(t.unflatten(1, (2, 2)) for t in (q, k, v)), bias.view(2, 2, 6, 6), 0.3
    ),
    "dropout after": lambda q, k, v, bias: torch.dropout(
        sdpa(q, k, v, bias) + sdpa(q, k, v), 0.5, True
    ),
    "checkpoint": lambda q, k, v, bias: checkpoint(sdpa, q, k, v, bias, 0.3, use_reentrant=False),
}


@pytest.mark.parametrize("name", CALLS)
def test_attention_is_one_op_and_gives_eager_numbers(name):
    assert_fused(
        assert_parity(lambda: Attend(CALLS[name]), rows, Mesh(dp=2), steps=1, rng="exact").program
    )


@pytest.mark.parametrize(
    "backend", ["MATH", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "FLASH_ATTENTION"]
)
def test_the_program_does_not_depend_on_sdpa_kernel(backend):
    def text(context):
        torch.manual_seed(0)
        model = Attend(CALLS["bias and dropout"])
        with context:
            return str(shardir.export(model, rows(), Mesh(dp=2), optimizer=sgd(model)))

    assert text(sdpa_kernel(getattr(SDPBackend, backend))) == text(nullcontext())


def test_a_gradient_penalty_differentiates_attention_twice():
    def penalized(q, k, v, bias):
        (slope,) = torch.autograd.grad(
            sdpa(q, q, v, bias, 0.3).square().sum(), q, create_graph=True
        )
        return slope.square()

    assert_parity(lambda: Attend(penalized), rows, Mesh(dp=2), steps=1, rng="exact")


def test_bad_arguments_get_torchs_error_and_the_function_is_left_as_it_was():
    model = Attend(lambda q, k, v, bias: sdpa(q, k, v.double()))
    with pytest.raises(shardir.ShardirError, match="same dtype"):
        shardir.export(model, rows(), Mesh(dp=2))
    q = torch.randn(1, 1, 4, 8, requires_grad=True)
    assert "FlashAttention" in sdpa(q, q, q).grad_fn.name()


def test_a_mask_with_is_causal_is_taken_or_refused_as_this_torch_does():
    def model():
        return Attend(lambda q, k, v, bias: sdpa(q, k, v, bias[None].detach(), is_causal=True))

    try:
        model()(rows())
    except RuntimeError as error:
        with pytest.raises(shardir.ShardirError, match=re.escape(str(error))):
            shardir.export(model(), rows(), Mesh(dp=2))
    else:
        assert_fused(assert_parity(model, rows, Mesh(dp=2), steps=1).program)


def assert_masks_agree(step):
    """The loss is linear in the values' weight, so it equals that weight times its gradient if the masks agree."""
    for _ in range(2):
        before = step.full_state_dict()["v.weight"].clone()
        loss = step(rows())
        gradient = (before - step.full_state_dict()["v.weight"]) / 0.1
        assert_close((before * gradient).sum(), loss, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("dropout", {"dp": 3, "cp": 2}, {}),
        ("grouped heads", {"tp": 2}, {"plan": {"qk": "colwise", "v": "colwise"}}),
        ("bias and dropout", {"dp": 2}, {"microbatches": 2, "recompute": ["0"]}),
        ("checkpoint", {"dp": 2}, {"zero": 3}),
        ("rank 2", {"dp": 2}, {}),
    ],
)
def test_the_backward_drops_what_the_forward_dropped(name, sizes, options):
    def model():
        inner = Attend(CALLS[name])
        return Wrapper(inner) if "recompute" in options else inner

    step = parallel_step(model, rows, Mesh(**sizes), **options)
    assert_fused(step.program)
    assert "aten.bernoulli" not in str(step.program)
    assert_masks_agree(step)


class Wrapper(nn.Sequential):
    """Makes the whole of a model a submodule, which `recompute` can name. Its weights keep their names."""

    def __init__(self, inner):
        super().__init__()
        self.v = inner.v
        self.add_module("0", inner)

    def forward(self, x):
        return self.get_submodule("0")(x)


@pytest.mark.parametrize("case", DROPOUTS, ids=str)
def test_dropout_on_the_cpu(case, monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK_QUERIES", 24)
    monkeypatch.setattr(blockwise, "BLOCK_SCORES", 1)
    check_dropout(case, "cpu")


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_real_models_keep_no_matrix_of_scores(name):
    model = ZOO[name][0]()
    program = shardir.export(model, ZOO[name][1](), Mesh(dp=2), optimizer=sgd(model))
    assert_fused(program)
    assert all(op.is_random for op in ops_of(program) if op.name.startswith("aten.attention"))


@pytest.mark.slow
def test_attention_dropout_adds_little_to_the_predicted_peak_of_gpt2():
    def peak(attn_pdrop):
        with shardir.lazy_init():
            model = hf.GPT2LMHeadModel(hf.GPT2Config(attn_pdrop=attn_pdrop, use_cache=False))
        ids = torch.zeros(16, 1024, dtype=torch.long)
        optimizer = torch.optim.AdamW(model.parameters())
        program = shardir.export(
            model, {"input_ids": ids, "labels": ids}, Mesh(dp=1), optimizer=optimizer
        )
        shardir.PassManager.parse("auto-parallel").run(program)
        return estimate(program.module).peak_bytes

    assert peak(0.1) <= 1.1 * peak(0.0)
