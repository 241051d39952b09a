"""CUDA's attention kernels, with the checks, shapes and oddities of torch's source for them.

A launch that a GPU would refuse raises here. One that would read or leave memory unset gives NaN.
"""

from collections import Counter
from contextlib import contextmanager
from itertools import pairwise

import torch

from tests.emulated_gpu.attention_choice import fused_sdp_choice
from tests.emulated_gpu.attention_math import Scores, band_bias
from tests.emulated_gpu.cuda_kernels import register
from tests.emulated_gpu.native import host

HALF = (torch.float16, torch.bfloat16)
_counters = []


@contextmanager
def counting_launches():
    """Gives a Counter of attention kernels, by names such as "flash", "varlen backward" and "cudnn with a bias"."""
    _counters.append(Counter())
    try:
        yield _counters[-1]
    finally:
        _counters.pop()


def _note(kernel, bias=None, way=""):
    for counter in _counters:
        counter[kernel + (" with a bias" if bias is not None else "") + way] += 1


def _check(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check_operands(dtypes, q, k, v, *like_out):
    """Each is `[batch, heads, length, size]`."""
    for x in (q, k, v, *like_out):
        _check(x.device == q.device and x.dim() == 4, "expected 4-dimensional tensors on one GPU")
        _check(x.dtype == q.dtype and x.dtype in dtypes, f"this kernel does not take {x.dtype}")
        _check(x.stride(-1) == 1, "the last dimension must be contiguous")
        starts = [stride for size, stride in zip(x.shape[:3], x.stride(), strict=False) if size > 1]
        offsets = (x.storage_offset(), x.shape[-1], *starts)
        _check(
            not any(offset * x.element_size() % 16 for offset in offsets),
            "misaligned address or head size",
        )
    _check(
        k.shape[:3] == v.shape[:3] and q.shape[::3] == k.shape[::3],
        "the operands' shapes do not match",
    )
    _check(q.shape[1] % k.shape[1] == 0, "the key's heads must divide the query's")
    _check(
        all(x.shape == (*q.shape[:3], v.shape[3]) for x in like_out),
        "the output's shape does not match",
    )


def _check_lse(lse, shape):
    _check(lse.is_cuda and lse.dtype == torch.float32, "logsumexp must be fp32, on the GPU")
    _check(
        lse.shape == shape and lse.is_contiguous(),
        f"logsumexp is read as a contiguous {list(shape)}",
    )


def _draw_seed(dropout_p, device):
    return int(host(torch.randint(1 << 31, (), device=device))) if dropout_p else 0


def _like(like, values):
    result = torch.empty_like(like)
    host(result).copy_(values)
    return result


def _by_position(q, values):
    """A new output, with the heads of one position side by side."""
    return _like(q.new_empty(values.transpose(1, 2).shape).transpose(1, 2), values)


def _on(device, values):
    return _like(torch.empty(values.shape, dtype=values.dtype, device=device), values)


# Flash


def _segments(q, k, cum_q, cum_k):
    """The slices of the queries and of the keys that attend to each other."""
    _check((cum_q is None) == (cum_k is None), "both offsets must be set, or neither")
    if cum_q is None:
        return [(slice(0, q.shape[2]), slice(0, k.shape[2]))]
    sides = []
    for offsets, x in ((cum_q, q), (cum_k, k)):
        _check(
            offsets.dtype == torch.int32 and offsets.device == q.device,
            "offsets must be int32, on the GPU",
        )
        _check(
            offsets.shape == cum_q.shape[:1] and offsets.is_contiguous(),
            "offsets must be contiguous, and alike",
        )
        ends = host(offsets).tolist()
        _check(1 < len(ends) <= 65536, "the number of sequences must be positive, and fit the grid")
        _check(
            ends == sorted(ends) and ends[0] >= 0 and ends[-1] <= x.shape[2],
            "illegal memory access",
        )
        sides.append([slice(*pair) for pair in pairwise(ends)])
    return list(zip(*sides, strict=True))


def _window(max_k, is_causal, left, right):
    """The sides as the kernel gets them. Once one is set, the other is at most `max_k`."""
    left, right = (
        -1 if side is None or side >= max_k else side for side in (left, 0 if is_causal else right)
    )
    if left < 0 and right <= 0:
        return None, right if right == 0 else None
    return tuple(max_k if side < 0 else side for side in (left, right))


def _flash_parts(q, k, v, cum, longest, dropout_p, is_causal, scale, window, seed):
    """Yields each segment's slices and scores. The diagonal ends at the segment's last query and key."""
    _check(q.shape[3] == v.shape[3] <= 256, "flash needs one head size, of at most 256")
    _check(torch.cuda.get_device_capability() >= (8, 0), "flash needs an Ampere GPU or newer")
    max_q, max_k = (q.shape[2], k.shape[2]) if cum[0] is None else longest
    left, right = _window(max_k, is_causal, *window)
    for index, (rows, keys) in enumerate(_segments(q, k, *cum)):
        lengths = rows.stop - rows.start, keys.stop - keys.start
        _check(lengths[0] <= max_q and lengths[1] <= max_k, "a sequence is longer than the grid")
        _check(
            max_q > 1 or lengths[0] == 1 or q.shape[1] == k.shape[1],
            "decoding needs one query a sequence",
        )
        own = lengths[1] - lengths[0]
        bias = band_bias(
            *lengths, None if left is None else own - left, None if right is None else own + right
        )
        tensors = host(q)[:, :, rows], host(k)[:, :, keys], host(v)[:, :, keys]
        yield rows, keys, Scores(*tensors, bias, scale, dropout_p, f"flash {seed} {index}")


def _as_batch(cum_q, *tensors):
    """`[batch, length, heads, size]`, or with offsets `[length, heads, size]`, as `[batch, heads, length, size]`."""
    return [(x if cum_q is None else x[None]).transpose(1, 2) for x in tensors]


def _flash_forward(
    q, k, v, cum_q, cum_k, max_q, max_k, dropout_p, is_causal, return_debug_mask, **options
):
    _note("flash" if cum_q is None else "varlen")
    window = options.pop("window_size_left", None), options.pop("window_size_right", None)
    scale = options.pop("scale", None)
    assert not return_debug_mask and all(value is None for value in options.values()), (
        "not emulated"
    )
    result = torch.empty_like(q)
    q, k, v, out = _as_batch(cum_q, q, k, v, result)
    _check_operands(HALF, q, k, v)
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    seed = _draw_seed(dropout_p, q.device)
    parts = _flash_parts(
        q, k, v, (cum_q, cum_k), (max_q, max_k), dropout_p, is_causal, scale, window, seed
    )
    for rows, _, scores in parts:
        host(out)[:, :, rows], host(lse)[:, :, rows] = scores.forward(without_keys=torch.inf)
    state = _on(q.device, torch.tensor([seed, 0], dtype=torch.uint64, device="cpu"))
    return result, lse if cum_q is None else lse[0], state, state.new_empty(()), q.new_empty(0)


def _flash_backward(
    grad, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, dropout_p, is_causal, state, _, **options
):
    _note("flash" if cum_q is None else "varlen", way=" backward")
    window = options.get("window_size_left"), options.get("window_size_right")
    results = tuple(map(torch.empty_like, (q, k, v)))
    q, k, v, grad, out, *gradients = _as_batch(
        cum_q, q, k, v, grad.contiguous(), out.contiguous(), *results
    )
    _check_operands(HALF, q, k, v, grad, out)
    _check_lse(lse, q.shape[:3] if cum_q is None else q.shape[1:3])
    _check(
        not dropout_p or (state.is_cuda and state.dtype == torch.uint64),
        "the state must be uint64, on the GPU",
    )
    seed = host(state).tolist()[0] if dropout_p else 0
    settings = dropout_p, is_causal, options.get("scale"), window, seed
    for rows, keys, scores in _flash_parts(q, k, v, (cum_q, cum_k), (max_q, max_k), *settings):
        found = scores.backward(*(host(x)[:, :, rows] for x in (grad, out, lse.view(q.shape[:3]))))
        for gradient, part, values in zip(gradients, (rows, keys, keys), found, strict=False):
            host(gradient)[:, :, part] = values
    return results


def _dense_flash(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    lengths = q.shape[2], k.shape[2]
    arguments = (
        *_as_batch(None, q, k, v),
        None,
        None,
        *lengths,
        dropout_p,
        is_causal,
        return_debug_mask,
    )
    out, lse, *rest = _flash_forward(*arguments, scale=scale)
    return out.transpose(1, 2), lse, None, None, *lengths, *rest


def _dense_flash_backward(grad, q, k, v, out, *rest, scale=None):
    return tuple(
        _as_batch(None, *_flash_backward(*_as_batch(None, grad, q, k, v, out), *rest, scale=scale))
    )


# cuDNN and the memory-efficient kernel, whose diagonals start at the first query and key


def _biased_scores(q, k, v, bias, dropout_p, is_causal, scale, stream):
    total = band_bias(q.shape[2], k.shape[2], None, 0 if is_causal else None)
    if bias is not None:
        _check(
            bias.dtype == q.dtype and bias.device == q.device,
            "the bias must have the query's dtype and device",
        )
        _check(
            bias.dim() == 4 and bias.stride(-1) == 1,
            "the bias needs 4 dimensions, and the last one contiguous",
        )
        total = total + host(bias)
    return Scores(host(q), host(k), host(v), total, scale, dropout_p, stream)


def _cudnn_scores(q, k, v, bias, dropout_p, is_causal, scale, seed):
    _check(
        max(q.shape[3], v.shape[3]) <= 128 and k.shape[2] > 1, "cuDNN has no plan for this shape"
    )
    return _biased_scores(q, k, v, bias, dropout_p, is_causal, scale, f"cudnn {seed}")


def _cudnn(
    q,
    k,
    v,
    bias,
    compute_log_sumexp,
    dropout_p=0.0,
    is_causal=False,
    return_debug_mask=False,
    *,
    scale=None,
):
    """Like some of its versions, it makes NaN of a row whose scores are all minus infinity."""
    _note("cudnn", bias)
    _check_operands(HALF, q, k, v)
    seed = _draw_seed(dropout_p, q.device)
    values, lse = _cudnn_scores(q, k, v, bias, dropout_p, is_causal, scale, seed).forward(
        without_keys=torch.nan
    )
    out = _like(q, values) if q.shape == values.shape else _by_position(q, values)
    lse = _on(q.device, lse[..., None]) if compute_log_sumexp else None
    philox = (_on(q.device, torch.tensor(number, device="cpu")) for number in (seed, 0))
    return out, lse, None, None, q.shape[2], k.shape[2], *philox, None


def _cudnn_backward(
    grad,
    q,
    k,
    v,
    out,
    lse,
    seed,
    _,
    bias,
    _q,
    _k,
    max_q,
    max_k,
    dropout_p,
    is_causal,
    *,
    scale=None,
):
    _note("cudnn", bias, " backward")
    _check_operands(HALF, q, k, v, grad, out)
    _check_lse(lse, (*q.shape[:3], 1))
    _check((max_q, max_k) == (q.shape[2], k.shape[2]), "the lengths do not match the operands")
    _check(
        not dropout_p or (seed.is_cuda and seed.dtype == torch.int64),
        "the seed must be int64, on the GPU",
    )
    scores = _cudnn_scores(
        q, k, v, bias, dropout_p, is_causal, scale, int(host(seed)) if dropout_p else 0
    )
    return tuple(map(_like, (q, k, v), scores.backward(host(grad), host(out), host(lse)[..., 0])))


def _efficient_scores(q, k, v, bias, dropout_p, is_causal, scale, seed):
    _check(q.shape[1] == k.shape[1], "the memory-efficient kernel takes no grouped heads")
    if bias is not None:
        _check(
            bias.shape == (*q.shape[:3], k.shape[2]), "the bias must have the shape of the scores"
        )
        _check(
            not any(stride * bias.element_size() % 16 for stride in bias.stride()[:3]),
            "the bias is misaligned",
        )
    return _biased_scores(q, k, v, bias, dropout_p, is_causal, scale, f"efficient {seed}")


def _efficient(q, k, v, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    """Its seed stays on the host, and the rows of its `lse` are padded to a multiple of 32."""
    _note("efficient", bias)
    _check_operands((*HALF, torch.float32), q, k, v)
    seed = _draw_seed(dropout_p, q.device)
    values, lse = _efficient_scores(q, k, v, bias, dropout_p, is_causal, scale, seed).forward(
        without_keys=0
    )
    lse = torch.nn.functional.pad(lse, (0, -lse.shape[-1] % 32), value=torch.inf)
    philox = (torch.tensor(number, device="cpu") for number in (seed, 0))
    return (
        _by_position(q, values),
        _on(q.device, lse if compute_log_sumexp else lse[..., :0]),
        *philox,
    )


def _efficient_backward(
    grad, q, k, v, bias, out, lse, seed, _, dropout_p, wanted, is_causal=False, *, scale=None
):
    _note("efficient", bias, " backward")
    _check_operands((*HALF, torch.float32), q, k, v, grad.contiguous(), out)
    _check(
        out.transpose(1, 2).is_contiguous(),
        "the output is read with the heads of one position side by side",
    )
    _check_lse(lse, (*q.shape[:2], q.shape[2] + -q.shape[2] % 32))
    _check(not dropout_p or seed.is_cpu, "outside a CUDA graph, the seed is read on the host")
    scores = _efficient_scores(
        q, k, v, bias, dropout_p, is_causal, scale, int(seed) if dropout_p else 0
    )
    *gradients, of_bias = scores.backward(host(grad), host(out), host(lse)[..., : q.shape[2]])
    return *(_by_position(q, x) for x in gradients), _on(q.device, of_bias.to(q.dtype)) if wanted[
        3
    ] else None


def install():
    register("_fused_sdp_choice", fused_sdp_choice)
    register("_flash_attention_forward", _flash_forward)
    register("_flash_attention_backward", _flash_backward)
    for name, forward, backward in (
        ("flash", _dense_flash, _dense_flash_backward),
        ("cudnn", _cudnn, _cudnn_backward),
        ("efficient", _efficient, _efficient_backward),
    ):
        register(f"_scaled_dot_product_{name}_attention", forward)
        register(f"_scaled_dot_product_{name}_attention_backward", backward)
