"""The kernels that only CUDA has, or that take other dtypes there, written with ordinary ops."""

import warnings
from functools import partial

import torch

from tests.emulated_gpu.native import host
from tests.emulated_gpu.syncs import note_sync

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL", "CUDA")


def register(name, kernel, **options):
    with warnings.catch_warnings(action="ignore"):  # that it replaces the CPU's kernel
        _library.impl(name, kernel, **options)


def _wrap(name, wrapper):
    """Registers `wrapper`, which gets the kernel that it replaces as its first argument."""
    kernel = torch.library.get_kernel(f"aten::{name}", "CUDA")
    register(
        name,
        lambda keys, *arguments: wrapper(partial(kernel.call_boxed, keys), *arguments),
        with_keyset=True,
    )


def _rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    dims, normed = tuple(range(-len(shape), 0)), x.float() * rstd
    scaled = grad.float() * (1 if weight is None else weight.float())
    dx = (scaled - normed * (scaled * normed).mean(dims, keepdim=True)) * rstd
    return dx.to(x.dtype), (grad * normed).sum_to_size(shape).to(weight.dtype) if wanted[
        1
    ] else None


def _grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    """H100's kernel: bf16, no sync, and rows past the last offset are left as they were."""
    assert a.is_cuda and b.is_cuda and offs.is_cuda, "Expected all tensors to be on the same device"
    if a.dtype != torch.bfloat16:
        note_sync("_grouped_mm, not in bf16")
    found = aten._grouped_mm(host(a), host(b), host(offs), None, out_dtype)
    if b.ndim == 3:
        found[int(host(offs)[-1]) :] = torch.nan
    return found.to(a.device, non_blocking=True)


def _with_out_dtype(function, *arguments, out=None, **options):
    result = function(*(x.to(arguments[-1]) for x in arguments[:-1]), **options)
    return result if out is None else out.copy_(result)


def _wide(arguments):
    return [
        x.float() if isinstance(x, torch.Tensor) and x.element_size() == 2 else x for x in arguments
    ]


def _norm(kernel, *arguments):
    """CUDA keeps the statistics in fp32."""
    out, mean, rstd = kernel(*_wide(arguments))
    return out.to(arguments[0].dtype), mean, rstd


def _layer_norm_backward(kernel, *arguments):
    assert arguments[3].element_size() > 2, "expected scalar type Float"
    return tuple(x if x is None else x.to(arguments[1].dtype) for x in kernel(*_wide(arguments)))


def _batch_norm(kernel, x, weight, bias, mean, variance, is_training, momentum, eps):
    """CUDA keeps the statistics in fp32, and returns them in evaluation too."""
    wide = _wide([x, weight, bias, mean, variance])
    out, *statistics = kernel(*wide, is_training, momentum, eps)
    if not is_training:
        statistics = [wide[3].clone(), (wide[4] + eps).rsqrt()]
    for running, updated in zip((mean, variance), wide[3:], strict=True):
        if is_training and running is not updated:
            running.data.copy_(updated)
    return out.to(x.dtype), *statistics


def _batch_norm_backward(kernel, grad, x, weight, *arguments):
    assert arguments[2] is None or arguments[2].element_size() > 2, "expected scalar type Float"
    gradients = kernel(*_wide([grad, x, weight, *arguments]))
    likes = (x, *[x if weight is None else weight] * 2)
    return tuple(
        found if found is None else found.to(like.dtype)
        for found, like in zip(gradients, likes, strict=True)
    )


def _log_sigmoid(kernel, x):
    """Only the CPU's kernel fills the buffer for its backward."""
    return kernel(x)[0], x.new_empty(0)


def _log_sigmoid_backward(grad, x, _):
    return grad * torch.sigmoid(-x)


def _softmax(kernel, x, dim, half_to_float):
    return kernel(x.float() if half_to_float else x, dim, False)


def _softmax_backward(kernel, grad, out, dim, input_dtype):
    return kernel(grad, out, dim, grad.dtype).to(input_dtype)


def _histc(kernel, x, *arguments):
    """Only CUDA's takes integers."""
    return kernel(x.double(), *arguments).to(x.dtype)


def _dropout(x, p, train):
    """The CPU's kernel takes no generator, so it would draw from the host's."""
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 if train is False else 1 - p)
    return x * kept * (1 if train is False or p == 1 else 1 / (1 - p)), kept


def _gru_cell(of_input, of_hidden, hidden, input_bias=None, hidden_bias=None):
    """The workspace has all that the backward reads."""
    if input_bias is not None:
        of_input, of_hidden = of_input + input_bias, of_hidden + hidden_bias
    (*input_gates, input_new), (*hidden_gates, hidden_new) = (
        of_input.chunk(3, 1),
        of_hidden.chunk(3, 1),
    )
    reset, keep = ((a + b).sigmoid() for a, b in zip(input_gates, hidden_gates, strict=True))
    new = (input_new + reset * hidden_new).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, hidden_new], 1)


def _gru_cell_backward(grad, workspace, has_bias):
    reset, keep, new, hidden, hidden_new = workspace.chunk(5, 1)
    of_new = grad * (1 - keep) * (1 - new * new)
    gates = [of_new * hidden_new * reset * (1 - reset), grad * (hidden - new) * keep * (1 - keep)]
    of_input, of_hidden = torch.cat([*gates, of_new], 1), torch.cat([*gates, of_new * reset], 1)
    biases = (of_input.sum(0), of_hidden.sum(0)) if has_bias else (None, None)
    return of_input, of_hidden, grad * keep, *biases


def install():
    register("_thnn_fused_gru_cell", _gru_cell)
    register("_thnn_fused_gru_cell_backward", _gru_cell_backward)
    register("native_dropout", _dropout)
    register("_fused_rms_norm_backward", _rms_norm_backward)
    register("_grouped_mm", _grouped_mm)
    register("_efficientzerotensor", torch.zeros)  # the CPU's has no memory to move
    register("record_stream", lambda *_: None)
    for name in ("mm", "bmm", "addmm"):
        for overload in ("dtype", "dtype_out"):
            register(f"{name}.{overload}", partial(_with_out_dtype, getattr(torch, name)))
    _wrap("native_layer_norm", _norm)
    _wrap("native_layer_norm_backward", _layer_norm_backward)
    _wrap("native_batch_norm", _batch_norm)
    _wrap("_native_batch_norm_legit", _batch_norm)
    _wrap("_native_batch_norm_legit.no_stats", _norm)
    _wrap("native_batch_norm_backward", _batch_norm_backward)
    _wrap("log_sigmoid_forward", _log_sigmoid)
    register("log_sigmoid_backward", _log_sigmoid_backward)
    _wrap("histc", _histc)
    for name in ("_softmax", "_log_softmax"):
        _wrap(name, _softmax)
        _wrap(f"{name}_backward_data", _softmax_backward)
