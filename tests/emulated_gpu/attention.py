"""CUDA's attention kernels, written with ordinary ops."""

import torch

from tests.emulated_gpu.cuda_kernels import register
from tests.emulated_gpu.native import host


def _scores(q, k, bias, is_causal, scale, from_bottom=False):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = q.float() @ k.float().mT * (scale or q.shape[-1] ** -0.5) + (0 if bias is None else bias)
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril(
        from_bottom * (k.shape[2] - q.shape[2])
    )
    return scores.masked_fill(~seen, -torch.inf) if is_causal else scores


def _kept(shape, p, seed, device):
    drawn = torch.rand(shape, generator=torch.Generator().manual_seed(int(host(seed).flatten()[0])))
    return ((drawn >= p) / (1 - p)).to(device, non_blocking=True) if p else 1


def _attend(q, k, v, bias, p, is_causal, scale, from_bottom=False):
    assert q.dtype == k.dtype == v.dtype and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    scores = _scores(q, k, bias, is_causal, scale, from_bottom)
    lse = scores.logsumexp(-1).nan_to_num(neginf=0)
    seed = torch.randint(1 << 31, (), device=q.device) if p else torch.zeros((), dtype=torch.int64, device=q.device)
    weights = (scores - lse[..., None]).exp() * _kept(scores.shape, p, seed, q.device)
    out = weights @ v.float().repeat_interleave(q.shape[1] // v.shape[1], 1)
    return out.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2), lse, seed


def _attend_backward(grad, q, k, v, bias, out, lse, p, is_causal, scale, seed, from_bottom=False):
    repeats, scale = q.shape[1] // k.shape[1], scale or q.shape[-1] ** -0.5
    weights = (_scores(q, k, bias, is_causal, scale, from_bottom) - lse[..., : q.shape[2], None]).exp()
    kept = _kept(weights.shape, p, seed, q.device) if p else 1
    keys, values, grad = k.float().repeat_interleave(repeats, 1), v.float().repeat_interleave(repeats, 1), grad.float()
    ds = weights * (grad @ values.mT * kept - (grad * out).sum(-1, keepdim=True))
    dk, dv = (x.unflatten(1, (-1, repeats)).sum(2) for x in (ds.mT @ q.float() * scale, (weights * kept).mT @ grad))
    return [torch.empty_like(like).copy_(x) for x, like in ((ds @ keys * scale, q), (dk, k), (dv, v))] + [
        ds.to(q.dtype)
    ]


def _flash(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[-1] % 8 == 0
    out, lse, seed = _attend(q, k, v, None, dropout_p, is_causal, scale, True)
    return out, lse, None, None, q.shape[2], k.shape[2], seed, seed.clone(), q.new_empty(0)


def _flash_backward(grad, q, k, v, out, lse, _q, _k, _mq, _mk, p, is_causal, seed, _offset, *, scale=None):
    return tuple(_attend_backward(grad, q, k, v, None, out, lse, p, is_causal, scale, seed, True)[:3])


def _efficient(q, k, v, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    assert q.shape[1] == k.shape[1] and (bias is None or bias.dtype == q.dtype)
    out, lse, seed = _attend(q, k, v, bias, dropout_p, is_causal, scale)
    return out, torch.nn.functional.pad(lse, (0, -lse.shape[-1] % 32)), seed, seed.clone()


def _efficient_backward(grad, q, k, v, bias, out, lse, seed, _offset, p, wanted, is_causal=False, *, scale=None):
    *found, dbias = _attend_backward(grad, q, k, v, bias, out, lse, p, is_causal, scale, seed)
    return *found, dbias if wanted[3] else None


def install():
    register("_scaled_dot_product_flash_attention", _flash)
    register("_scaled_dot_product_flash_attention_backward", _flash_backward)
    register("_scaled_dot_product_efficient_attention", _efficient)
    register("_scaled_dot_product_efficient_attention_backward", _efficient_backward)
