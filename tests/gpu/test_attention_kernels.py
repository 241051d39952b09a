"""Which kernels attention runs on a GPU, under each kind of mask and each of torch's switches, and with what values."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardir
from shardir import Mesh
from shardir.backend.kernels.attention import choice
from shardir.backend.targets import segments
from shardir.dialects.aten.attention_masks import query_and_key
from tests.emulation import is_emulated
from tests.gpu.kernel_checks import assert_ran, assert_trains_as_eager, counting_launches
from tests.launcher import on_processes
from tests.masks import Masked, masked_batch, small_tiles
from tests.parity import eager_step, parallel_step, seeded
from tests.test_masks import decoder
from tests.zoo import ZOO

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "precision": "bf16"}
A100_ORDER = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.CUDNN_ATTENTION,
]


def both(make_model, batch, mesh, **options):
    return parallel_step(make_model, lambda: batch, mesh, **ON_GPU | options), eager_step(
        make_model
    )


def launches_of(step, eager, batch):
    with counting_launches() as launches:
        assert_trains_as_eager(step, eager, batch)
    return launches


def layer(mask, **sizes):
    def make():
        model = Masked(mask, **sizes)
        model.out.bias = (
            None  # its gradient is a sum that nearly cancels, so in bf16 it is mostly rounding
        )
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
    [
        ("causal and padding", "ring"),
        ("documents", "ring"),
        ("window", "ring"),
        ("documents", "ulysses"),
    ],
)
def test_context_parallelism_needs_no_mask_either(mask, method):
    launches = launches_under(mask, Mesh(cp=2), length=23, context_parallel=method)
    assert launches is None or (
        launches["varlen backward"] and not any("bias" in name for name in launches)
    )


def tokens(length=12, rows=4, **extras):
    ids = seeded(lambda: torch.randint(32, (rows, length)))
    return {"input_ids": ids, "labels": ids, **extras}


def padded(*spans, length=12):
    """A batch whose rows have tokens from each start to each stop. The padding has labels too, so its values count."""
    mask = torch.tensor(
        [[int(start <= at < stop) for at in range(length)] for start, stop in spans]
    )
    return tokens(length, len(spans), attention_mask=mask)


def language_model(window=None):
    return lambda: decoder(64, sliding_window=window, head_dim=8, initializer_range=0.1)


def test_one_program_runs_each_tokenizers_batch_on_the_kernel_that_suits_it(monkeypatch):
    monkeypatch.delattr("shardir.backend.kernels.attention.cuda.repeat_heads")
    ones = padded(*[(0, 12)] * 4)
    step, eager = both(language_model(), ones, Mesh(dp=2))
    attentions = (op for op in step.program.module.walk() if op.name == "aten.attention")
    assert {query_and_key(op)[1].shape[1] for op in attentions} == {
        2
    }  # the heads of keys, for 4 of queries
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
    [
        (Mesh(tp=2), {"plan": "megatron", "recompute": ["model.layers.*"]}),
        (Mesh(pp=2), {"microbatches": 2}),
    ],
    ids=["tp", "pp"],
)
@pytest.mark.parametrize("kind", ["padding", "documents"])
@pytest.mark.slow
def test_a_sliding_window_with_padding_or_documents(kind, mesh, options):
    positions = torch.arange(12) % torch.tensor([[5], [9], [12], [1]])
    batch = (
        padded((0, 12), (0, 5), (3, 10), (0, 11))
        if kind == "padding"
        else tokens(position_ids=positions)
    )
    assert_ran(
        launches_of(*both(language_model(window=4), batch, mesh, **options), batch), "varlen"
    )


@pytest.fixture
def a100(monkeypatch):
    choice._backend_for.cache_clear()
    torch._fused_sdp_choice(
        *torch.empty(3, 1, 1, 1, 8, device="cuda")
    )  # after which torch leaves the order alone
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    with sdpa_kernel(A100_ORDER, set_priority=True):
        yield
    choice._backend_for.cache_clear()


@pytest.mark.emulated_gpu
@pytest.mark.parametrize(
    ("mask", "kernel"),
    [("causal", "flash"), ("causal and padding", "varlen"), ("prefix", "efficient with a bias")],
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


@pytest.mark.parametrize(
    ("backends", "set_priority", "kernel"),
    [
        ([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION], False, "flash"),
        ([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION], True, "efficient"),
    ],
)
def test_a_model_may_choose_its_own_kernels(backends, set_priority, kernel):
    def choosing():
        model = layer("causal", heads=2)()
        model.attend = sdpa_kernel(backends, set_priority=set_priority)(model.attend)
        return model

    batch = seeded(lambda: masked_batch(3, 13))
    step, eager = both(choosing, batch, Mesh(dp=1))
    assert_ran(launches_of(step, eager, batch), kernel)
    assert f'backends = "{"efficient > flash" if set_priority else "flash | efficient"}"' in str(
        step.program
    )


def assert_masks_agree(model, around_forward):
    """The output is linear in the values' weight, so it equals that weight times its gradient if the masks agree."""
    x, present, ids = seeded(lambda: masked_batch(3, 14))
    with around_forward:
        out = model(x.half(), present, ids).float()
    (out * out.detach()).sum().backward()
    product = model.v.weight.float() * model.v.weight.grad
    assert product.sum().item() == pytest.approx(out.square().sum().item(), rel=3e-3)


@pytest.mark.parametrize(
    "switch", [nullcontext, lambda: sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)]
)
def test_a_backward_drops_what_its_forward_dropped_whatever_the_switches_are_by_then(switch):
    model = seeded(lambda: Masked("none")).half()
    model.mask = lambda m: {"attn_mask": (m.k <= m.q) & m.present[:, None, None], "dropout_p": 0.3}
    model.forward = model.attend
    shardir.distribute(model, Mesh(dp=1), device="cuda")
    with counting_launches() as launches:
        assert_masks_agree(model, switch())
    assert launches is None or any(name.startswith("varlen") for name in launches) == (
        switch is nullcontext
    )


@pytest.mark.parametrize("mask", ["causal", "causal and padding", "documents"])
def test_a_ring_drops_in_its_backward_what_its_forward_dropped(mask):
    model = seeded(lambda: Masked(mask)).half()
    model.mask = lambda m, own=model.mask: own(m) | {"dropout_p": 0.3}
    model.forward = model.attend
    shardir.distribute(model, Mesh(cp=2), device="cuda", context_parallel="ring")
    with counting_launches() as launches:
        assert_masks_agree(model, nullcontext())
    assert launches is None or {name.split()[0] for name in launches} <= {"flash", "varlen"}


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("llama", {"cudnn"}),
        ("gpt2", {"flash"}),
        ("bert", {"varlen"}),
        ("t5", {"efficient", "flash"}),
    ],
)
@pytest.mark.emulated_gpu
@pytest.mark.slow
def test_real_models(name, kernels):
    """GPT-2, BERT and T5 have dropout, BERT padding, and T5 a trained bias in its self-attention."""
    make_model, make_batch = ZOO[name]
    step = parallel_step(make_model, make_batch, Mesh(dp=1), skip_rows=False, **ON_GPU)
    with counting_launches() as launches:
        loss = step(seeded(make_batch))
    assert {name.split()[0] for name in launches if name.endswith("backward")} == kernels
    torch.testing.assert_close(
        loss.float().cpu(), eager_step(make_model)(seeded(make_batch)), rtol=0.05, atol=0
    )


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_under_inductor(dynamic, monkeypatch):
    if is_emulated():  # which has no compiler, so the traced segments run as they are
        monkeypatch.setattr(segments, "inductor_compile", lambda graph, _: graph)
        monkeypatch.setattr(
            segments.DynamicSegment, "__call__", lambda self, *inputs: self._function(*inputs)
        )
    batch = padded((0, 12), (0, 7), (2, 12), (3, 9))
    step, eager = both(
        language_model(), batch, Mesh(dp=1), backend="inductor", dynamic=dynamic, microbatches=2
    )
    assert_ran(launches_of(step, eager, batch), "varlen")
    assert_ran(launches_of(step, eager, padded(*[(0, 12)] * 4)), "cudnn")


@pytest.mark.emulated_gpu
@pytest.mark.parametrize(
    ("mask", "kernel"),
    [
        ("causal and padding", "cudnn with a bias"),
        ("documents", "cudnn with a bias"),
        ("window", "varlen"),
    ],
)
def test_what_a_cuda_graph_will_record_reads_no_mask(mask, kernel, counting_syncs):
    """The first step is the one that runs before the recording, with the same kernels."""
    batch = seeded(lambda: masked_batch(3, 13))
    step, eager = both(layer(mask), batch, Mesh(dp=1), backend="cudagraphs")
    with counting_syncs() as syncs:
        assert_ran(launches_of(step, eager, batch), kernel)
    assert not any("/backend/" in line or "transfers" in line for _, line in syncs)


def train_on_padding():
    batch = padded((0, 12), (0, 7), (2, 12), (3, 9))
    step, eager = both(language_model(window=4), batch, Mesh(dp=2))
    assert_ran(launches_of(step, eager, batch), "varlen")


@pytest.mark.emulated_gpu
@pytest.mark.slow
def test_on_processes():
    on_processes(train_on_padding)
