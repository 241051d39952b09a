"""Which kernels attention runs on a GPU, under each kind of mask and each of torch's switches, and with what values."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardir
from shardir import Mesh
from shardir.backend.kernels.attention import choice
from tests.gpu.kernel_checks import assert_ran, assert_trains_as_eager, counting_launches
from tests.masks import Masked, masked_batch, small_tiles
from tests.parity import eager_step, parallel_step, seeded
from tests.test_masks import decoder

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "precision": "bf16"}
A100_ORDER = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION]


def both(make_model, batch, mesh, **options):
    return parallel_step(make_model, lambda: batch, mesh, **ON_GPU | options), eager_step(make_model)


def launches_of(step, eager, batch):
    with counting_launches() as launches:
        assert_trains_as_eager(step, eager, batch)
    return launches


def layer(mask, **sizes):
    def make():
        model = Masked(mask, **sizes)
        model.out.bias = None  # its gradient is a sum that nearly cancels, so in bf16 it is mostly rounding
        return model

    return make


def launches_under(mask, mesh, length=13, **options):
    batch = seeded(lambda: masked_batch(3, length))
    with small_tiles():
        return launches_of(*both(layer(mask), batch, mesh, **options), batch)


@pytest.mark.parametrize(
    ("mask", "kernel"),
    [
        ("none", "cudnn"),
        ("causal", "cudnn"),
        ("window", "varlen"),
        ("window on both sides", "varlen"),
        ("padding", "varlen"),
        ("padding of both", "varlen"),
        ("causal and padding", "varlen"),
        ("documents", "varlen"),
        ("sum of two", "varlen"),
        ("prefix", "cudnn with a bias"),
        ("causal and any other", "cudnn with a bias"),
        ("learned bias", "efficient with a bias"),
    ],
)
def test_the_kernel_for_each_mask(mask, kernel):
    assert_ran(launches_under(mask, Mesh(dp=1)), kernel)


@pytest.mark.parametrize(
    ("mask", "method"),
    [("causal and padding", "ring"), ("documents", "ring"), ("window", "ring"), ("documents", "ulysses")],
)
def test_context_parallelism_needs_no_mask_either(mask, method):
    launches = launches_under(mask, Mesh(cp=2), length=23, context_parallel=method)
    assert launches is None or (launches["varlen backward"] and not any("bias" in name for name in launches))


def tokens(length=12, rows=4, **extras):
    ids = seeded(lambda: torch.randint(32, (rows, length)))
    return {"input_ids": ids, "labels": ids, **extras}


def padded(*spans, length=12):
    """A batch whose rows have tokens from each start to each stop. The padding has labels too, so its values count."""
    mask = torch.tensor([[int(start <= at < stop) for at in range(length)] for start, stop in spans])
    return tokens(length, len(spans), attention_mask=mask)


def language_model(window=None):
    return lambda: decoder(64, sliding_window=window, head_dim=8, initializer_range=0.1)


def test_one_program_runs_each_tokenizers_batch_on_the_kernel_that_suits_it():
    ones = padded(*[(0, 12)] * 4)
    step, eager = both(language_model(), ones, Mesh(dp=2))
    assert launches_of(step, eager, ones) == launches_of(step, eager, tokens())
    assert_ran(launches_of(step, eager, ones), "cudnn")
    for batch in (
        padded((0, 12), (0, 7), (0, 3), (0, 9)),
        padded((0, 12), (5, 12), (2, 12), (11, 12)),
        padded((2, 9), (0, 0), (1, 12), (4, 5)),
        padded((0, 17), (3, 15), (0, 2), (1, 9), (0, 17), (2, 17), length=17),
    ):
        assert_ran(launches_of(step, eager, batch), "varlen")
    holes = padded(*[(0, 30)] * 4, length=30)
    holes["attention_mask"][:, 1::2] = 0
    assert_ran(launches_of(step, eager, holes), "cudnn with a bias")


@pytest.mark.parametrize(
    ("mesh", "options"),
    [(Mesh(tp=2), {"plan": "megatron", "recompute": ["model.layers.*"]}), (Mesh(pp=2), {"microbatches": 2})],
    ids=["tp", "pp"],
)
@pytest.mark.parametrize("kind", ["padding", "documents"])
def test_a_sliding_window_with_padding_or_documents(kind, mesh, options):
    positions = torch.arange(12) % torch.tensor([[5], [9], [12], [1]])
    batch = padded((0, 12), (0, 5), (3, 10), (0, 11)) if kind == "padding" else tokens(position_ids=positions)
    assert_ran(launches_of(*both(language_model(window=4), batch, mesh, **options), batch), "varlen")


@pytest.fixture
def a100(monkeypatch):
    choice._backend_for.cache_clear()
    torch._fused_sdp_choice(*torch.empty(3, 1, 1, 1, 8, device="cuda"))  # after which torch leaves the order alone
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    with sdpa_kernel(A100_ORDER, set_priority=True):
        yield
    choice._backend_for.cache_clear()


@pytest.mark.emulated_gpu
@pytest.mark.parametrize(
    ("mask", "kernel"), [("causal", "flash"), ("causal and padding", "varlen"), ("prefix", "efficient with a bias")]
)
def test_an_a100_has_another_order(mask, kernel, a100):
    assert_ran(launches_under(mask, Mesh(dp=1)), kernel)


def test_torchs_switches_hold_from_the_next_step_on():
    batch = seeded(lambda: masked_batch(3, 13))
    step, eager = both(layer("causal and padding", heads=2), batch, Mesh(dp=1))

    def launches_with(backends, **options):
        def on_gpu(batch):
            with sdpa_kernel(backends, **options):
                return step(batch)

        on_gpu.full_state_dict = step.full_state_dict
        return launches_of(on_gpu, eager, batch)

    efficient_first = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]
    assert_ran(launches_with(efficient_first), "varlen")
    assert_ran(launches_with(efficient_first, set_priority=True), "efficient with a bias")
    assert_ran(launches_with(SDPBackend.CUDNN_ATTENTION), "cudnn with a bias")
    assert_ran(launches_with(SDPBackend.MATH))


@pytest.mark.parametrize("switch", [nullcontext, lambda: sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)])
def test_a_backward_drops_what_its_forward_dropped_whatever_the_switches_are_by_then(switch):
    """The output is linear in the values' weight, so it equals that weight times its gradient if the masks agree."""
    model = seeded(lambda: Masked("none")).half()
    model.mask = lambda m: {"attn_mask": (m.k <= m.q) & m.present[:, None, None], "dropout_p": 0.3}
    model.forward = model.attend
    shardir.distribute(model, Mesh(dp=1), device="cuda")
    x, present, ids = seeded(lambda: masked_batch(3, 13))
    with counting_launches() as launches:
        with switch():
            out = model(x.half(), present, ids).float()
        (out * out.detach()).sum().backward()
    weight = model.v.weight
    torch.testing.assert_close(
        (weight.float() * weight.grad).sum().item(), out.square().sum().item(), rtol=3e-3, atol=0
    )
    assert launches is None or any(name.startswith("varlen") for name in launches) == (switch is nullcontext)
