"""Checks of kernels that run on any device. They need only torch and xdsl."""

import math
from contextlib import nullcontext

import torch
from torch.testing import assert_close

from shardir.backend.random_streams import RandomStreams
from shardir.interop.dtypes import DTYPES
from tests.emulation import is_emulated
from tests.test_backend import rank_of

DROPOUTS = [
    # dtype, heads, groups, length, causal, with a learned bias
    ("bf16", 4, 2, 64, True, False),
    ("f16", 4, 2, 36, True, False),
    ("bf16", 2, 2, 32, False, True),
    ("f32", 4, 1, 33, True, False),
    ("f64", 2, 1, 33, False, True),
]
DROPOUT_KERNELS = ["cudnn", "flash", "efficient", "efficient", None]
"""What each of them runs on an H100."""
DROPOUT_P = 0.25


def dropout_program(dtype, heads, groups, length, causal, biased):
    """Attention and its backward on two shards of the batch. Heads are as wide as the sequence is long."""

    def split(*shape, of=dtype):
        return f"!dist.tensor<4x{'x'.join(map(str, shape))}x{of}, @m, [x{', _' * len(shape)}]>"

    q, k, bias = (
        split(heads, length, length),
        split(groups, length, length),
        split(1, length, length),
    )
    lse = split(heads, length, of=dtype if dtype == "f64" else "f32")
    args = f"{{is_causal = {str(causal).lower()}, scale = 0.25, dropout_p = {DROPOUT_P}, site = 0}}"
    mask, names, types = (
        ", %bias" * biased,
        "%dq, %dk, %dv" + ", %db" * biased,
        f"{q}, {k}, {k}" + f", {bias}" * biased,
    )
    return f"""func.func @main(%g: {q}, %q: {q}, %k: {k}, %v: {k}, %bias: {bias}) -> ({q}, {types}) {{
        %out, %lse = aten.attention(%q, %k, %v{mask}) {args} : {q}, {lse}
        {names} = aten.attention_backward(%g, %q, %k, %v, %out, %lse{mask}) {args} : {types}
        func.return %out, {names} : {q}, {types} }}"""


def dropout_inputs(case):
    """The values are the identity, so the output shows which weights were dropped."""
    name, heads, groups, length, *_ = case
    torch.manual_seed(0)
    g, q, k, bias = (
        torch.randn(2, count, length, length) / 2 for count in (heads, heads, groups, 1)
    )
    return [x.to(DTYPES[name]) for x in (g, q, k, torch.eye(length).repeat(2, groups, 1, 1), bias)]


def check_dropout(case, device, backend="eager"):
    """Over several steps, results follow the formula with the forward's mask, and only replicas share that mask."""
    inputs, masks = dropout_inputs(case), {}
    default_state = torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state()
    for rank in (0, 1, 2):
        compiled, _ = rank_of(
            dropout_program(*case), rank, "x = 2, y = 2", backend, device, rng=RandomStreams(seed=3)
        )
        for step in range(3):
            results = [x.cpu() for x in compiled.step(*(x.to(device) for x in inputs))]
            masks[rank, step] = results[0] != 0
            _assert_follows_the_formula(case, inputs, results, masks[rank, step])
    assert all(torch.equal(masks[0, step], masks[1, step]) for step in range(3))
    assert len({masks[rank, step].numpy().tobytes() for rank in (0, 2) for step in range(3)}) == 6
    assert torch.equal(
        default_state, torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state()
    )


def _assert_follows_the_formula(case, inputs, results, kept):
    name, heads, groups, length, causal, biased = case
    g, q, k, v, bias = (x.double().requires_grad_() for x in inputs)
    hidden = torch.ones(length, length, dtype=torch.bool).triu(1) & causal
    scores = q @ k.repeat_interleave(heads // groups, 1).mT * 0.25 + bias * biased
    weights = scores.masked_fill(hidden, -math.inf).softmax(-1) * kept / (1 - DROPOUT_P)
    out = weights @ v.repeat_interleave(heads // groups, 1)
    expected = [out, *torch.autograd.grad(out, [q, k, v, bias][: 3 + biased], g)]
    assert abs(kept[..., ~hidden].float().mean() - (1 - DROPOUT_P)) < 0.03
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(
            ours.double(),
            theirs,
            rtol=0,
            atol=20 * torch.finfo(DTYPES[name]).eps * theirs.abs().max().item(),
        )


def counting_launches():
    """The emulator's counter of attention kernels. A card has none, and gives None."""
    if not is_emulated():
        return nullcontext()
    from tests.emulated_gpu.attention import counting_launches

    return counting_launches()


def assert_ran(launches, *kernels):
    """Just these kernels ran, each of them forward and backward."""
    if launches is not None:
        assert set(launches) == {kernel + way for kernel in kernels for way in ("", " backward")}, (
            launches
        )


def assert_trains_as_eager(step, eager, batch, error=0.06):
    """One step in bf16, which has 8 bits, changes each weight as fp32 does, to within `error` of the change's norm."""
    before = {name: x.to("cpu", copy=True) for name, x in step.full_state_dict().items()}
    eager.model.load_state_dict(before)
    assert_close(step(batch).float().cpu(), eager(batch), rtol=error, atol=0)
    expected = eager.full_state_dict()
    for name, after in step.full_state_dict().items():
        found = (after.cpu() - expected[name]).norm() / (
            (expected[name] - before[name]).norm() + 1e-6
        )
        assert found <= error, f"{name} is off by {found:.1%} of its change"
