"""Offsets and windows stand for just the masks that they were read from, whatever those hold."""

import math
import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardir.backend.kernels.attention.kernel import KernelSettings, Operands
from shardir.backend.kernels.attention.masked import KnownMasks, kernel_for
from shardir.backend.kernels.attention.rectangles import ScoresSize
from shardir.dialects.aten.attention_masks import Band, Comparison
from shardir.interop.private.sdpa_backends import allowed_backends

pytestmark = pytest.mark.gpu


def random_masks(draw, rows, queries, keys):
    """A band, padding and comparisons, of the kinds that models make and of others."""
    band = Band(
        draw.choice([None, None, -draw.randrange(6), draw.randrange(3)]),
        draw.choice([None, 0, 0, -1, 2]),
    )
    at = torch.arange(max(queries, keys))
    present = torch.stack(
        [(at >= draw.randrange(4)) & (at < keys - draw.randrange(5)) for _ in range(rows)]
    )[:, :keys]
    present[0, draw.randrange(keys)] &= draw.random() < 0.7
    ids = (torch.rand(rows, len(at)) < 0.2).cumsum(1)
    positions = (at - torch.searchsorted(ids, ids)) * draw.choice([1, 1, 3])
    relations = [
        ("eq", ids % draw.choice([2, 99]), 0),
        (draw.choice(["le", "lt"]), positions, 0),
        (draw.choice(["ge", "gt"]), positions, draw.randrange(5)),
    ][: draw.randrange(4)]
    comparisons = [
        Comparison(name, x[:, None, :queries, None] - by, x[:, None, None, :keys])
        for name, x, by in relations
    ]
    return band, present[:, None, None] if draw.random() < 0.6 else None, comparisons


def dense(band, present, comparisons, queries, keys):
    seen = torch.ones(queries, keys, dtype=torch.bool)
    seen = seen.triu(-queries if band.lowest is None else band.lowest).tril(
        keys if band.highest is None else band.highest
    )
    for name, by_query, by_key in comparisons:
        seen = seen & getattr(torch, name)(by_key, by_query)
    return seen if present is None else seen & present


def on_gpu(q, k, v, grad, band, present, comparisons):
    """The name of the kernel's class, the output, and the gradients."""
    device = torch.device("cuda", 0)
    known = KnownMasks(
        device, ScoresSize(len(q), q.shape[2], k.shape[2]), band, comparisons, present
    )
    moved = [
        Comparison(name, by_query.cuda(), by_key.cuda()) for name, by_query, by_key in comparisons
    ]
    x = Operands(
        q.cuda(), k.cuda(), v.cuda(), None if present is None else present.cuda(), None, moved
    )
    kernel, x = kernel_for(
        x, band, known, KernelSettings(scale=0.5, backends=allowed_backends(device))
    )
    out, lse = kernel.forward(x)
    return type(kernel).__name__, [
        t.cpu() for t in (out, *kernel.backward(x, grad.cuda(), out, lse))
    ]


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
def test_random_masks_give_eager_values_at_every_position(backend):
    names = []
    for seed in range(200 if backend == "FLASH_ATTENTION" else 30):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        rows, queries, size = draw.randint(1, 3), draw.randint(1, 14), draw.choice([4, 8, 8])
        keys = draw.choice([queries, queries, draw.randint(1, 14)])
        q, grad = torch.randn(2, rows, queries, 4, size).half().transpose(2, 3)
        k, v = torch.randn(2, rows, 2, keys, size).half()
        masks = random_masks(draw, rows, queries, keys)
        with sdpa_kernel(getattr(SDPBackend, backend)):
            name, found = on_gpu(q, k, v, grad, *masks)
        names.append(name)
        exact = [x.double().requires_grad_() for x in (q, k, v)]
        with sdpa_kernel(SDPBackend.MATH):
            seen = dense(*masks, queries, keys)
            out = torch.nn.functional.scaled_dot_product_attention(
                *exact, seen, scale=0.5, enable_gqa=True
            )
        for ours, theirs in zip(
            found, [out, *torch.autograd.grad(out, exact, grad.double())], strict=True
        ):
            error = (ours - theirs).abs().max().nan_to_num(math.inf)
            assert error <= 5e-3 * max(theirs.abs().max(), 1), f"seed {seed}, {name}"
    assert (
        names.count("Segmented") > 150 if backend == "FLASH_ATTENTION" else "Segmented" not in names
    )
