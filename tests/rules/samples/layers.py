"""Losses, norms, convolutions and pooling."""

import torch

from shardir.dialects.aten import spatial
from tests.rules.samples.base import SAMPLES, aten, call, ints, own, real, samples, unit


def nll_calls(op):
    """With no reduction, a sum and a mean; with an ignored target that is a class, and one that is not."""
    space = (2, 2) if "2d" in str(op) else ()
    for reduction, ignored, weight in [(0, -100, None), (2, 4, unit(6)), (1, -100, unit(6))]:
        target = ints(6, 5, *space)
        target[1] = ignored
        yield real(5, 6, *space), target, weight, reduction, ignored


@samples("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(op):
    return (call(op, *arguments) for arguments in nll_calls(op))


@samples("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(op):
    for arguments in nll_calls(op):
        loss, total = getattr(aten, str(op)[5:].replace("backward", "forward"))(*arguments)
        yield call(op, real(*loss.shape), *arguments, total)


@samples("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss")
def pointwise_losses(op):
    return (call(op, real(3, 5), real(3, 5), reduction) for reduction in range(3))


@samples("binary_cross_entropy", "binary_cross_entropy_with_logits")
def binary_losses(op):
    return (
        call(op, unit(3, 5), unit(3, 5), unit(5), reduction=reduction) for reduction in range(3)
    )


@samples(
    "mse_loss_backward",
    "smooth_l1_loss_backward",
    "huber_loss_backward",
    "soft_margin_loss_backward",
)
@samples("binary_cross_entropy_backward")
def pointwise_losses_backward(op):
    extra = {
        aten.smooth_l1_loss_backward: {"beta": 0.3},
        aten.huber_loss_backward: {"delta": 0.3},
    }.get(op, {})
    for reduction in range(3):
        yield call(
            op,
            real() if reduction else real(3, 5),
            unit(3, 5),
            unit(3, 5),
            reduction=reduction,
            **extra,
        )


@samples("multi_margin_loss", "multi_margin_loss_backward")
def margin_losses(op):
    for reduction in range(3):
        grad = [real() if reduction else real(3)] if "backward" in str(op) else []
        yield call(
            op, *grad, real(3, 4), ints(4, 3), 2, 0.5, unit(4) if reduction else None, reduction
        )


@samples("multilabel_margin_loss_forward")
def multilabel_margin_loss(op):
    return (call(op, real(3, 4), ints(4, 3, 4, low=-1), reduction) for reduction in range(3))


@samples("multilabel_margin_loss_backward")
def multilabel_margin_loss_backward(op):
    for reduction in range(3):
        arguments = real(3, 4), ints(4, 3, 4, low=-1), reduction
        loss, is_target = aten.multilabel_margin_loss_forward(*arguments)
        yield call(op, real(*loss.shape), *arguments, is_target)


@samples("native_layer_norm")
def layer_norm():
    yield call(aten.native_layer_norm, real(3, 5, 4), [4], real(4), real(4), 1e-5)
    yield call(aten.native_layer_norm, real(3, 5, 4), [5, 4], None, real(5, 4), 1e-5)


@samples("native_layer_norm_backward")
def layer_norm_backward():
    for weight, mask in [(real(4), [True, True, True]), (None, [True, False, False])]:
        x = real(3, 5, 4)
        _, mean, rstd = aten.native_layer_norm(x, [4], weight, weight, 1e-5)
        yield call(
            aten.native_layer_norm_backward, real(3, 5, 4), x, [4], mean, rstd, weight, weight, mask
        )


def rms_norm_call():
    x, weight = real(3, 5, 4).requires_grad_(), real(4).requires_grad_()
    rstd = (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return x, weight, rstd.detach(), x * rstd * weight


@samples("_fused_rms_norm")
def rms_norm():
    x, weight, rstd, y = (t.detach() for t in rms_norm_call())
    yield own("_fused_rms_norm", [x, weight], y, rstd, normalized_shape=[4], eps=1e-5)


@samples("_fused_rms_norm_backward")
def rms_norm_backward():
    (x, weight, rstd, y), grad = rms_norm_call(), real(3, 5, 4)
    inputs, grads = (
        [grad, x.detach(), rstd, weight.detach()],
        torch.autograd.grad(y, (x, weight), grad),
    )
    yield own(
        "_fused_rms_norm_backward", inputs, *grads, normalized_shape=[4], output_mask=[True, True]
    )


@samples("native_group_norm")
def group_norm():
    for groups in (3, 1, 6):
        yield call(aten.native_group_norm, real(5, 6, 4), real(6), real(6), 5, 6, 4, groups, 1e-5)


@samples("native_group_norm_backward")
def group_norm_backward():
    x, weight, sizes = real(5, 6, 4), real(6), (5, 6, 4, 3)
    _, mean, rstd = aten.native_group_norm(x, weight, weight, *sizes, 1e-5)
    yield call(
        aten.native_group_norm_backward,
        real(5, 6, 4),
        x,
        mean,
        rstd,
        weight,
        *sizes,
        [True, True, True],
    )


@samples("_native_batch_norm_legit_functional")
def batch_norm_with_statistics(op):
    for training in (True, False):
        yield call(op, real(5, 3, 2) + 9, real(3), real(3), real(3), unit(3), training, 0.1, 1e-5)


@samples("_native_batch_norm_legit")
def batch_norm_without_statistics():
    yield call(aten._native_batch_norm_legit.no_stats, real(5, 3), None, None, True, 0.1, 1e-5)


@samples("native_batch_norm")
def batch_norm():
    yield call(aten.native_batch_norm, real(5, 3, 2), real(3), None, None, None, True, 0.1, 1e-5)


@samples("_native_batch_norm_legit_no_training")
def batch_norm_in_evaluation(op):
    yield call(op, real(5, 3, 2), real(3), real(3), real(3), unit(3), 0.1, 1e-5)


@samples("native_batch_norm_backward")
def batch_norm_backward(op):
    x, weight, running = real(5, 3, 2), real(3), (real(3), unit(3))
    _, *saved = aten.native_batch_norm(x, weight, None, None, None, True, 0.1, 1e-5)
    yield call(op, real(5, 3, 2), x, weight, *running, *saved, True, 1e-5, [True, True, True])
    yield call(op, real(5, 3, 2), x, None, None, None, *saved, True, 1e-5, [True, False, False])
    yield call(
        op, real(5, 3, 2), x, weight, *running, real(0), real(0), False, 1e-5, [True, True, True]
    )


def convolutions():
    """Plain, grouped, depthwise and transposed."""
    for groups, channels, weight, transposed in [
        (1, 5, (3, 5), 0),
        (3, 6, (9, 2), 0),
        (3, 3, (3, 1), 0),
        (2, 6, (6, 2), 1),
    ]:
        yield real(3, channels, 5), real(*weight, 2), ([2], [1], [1], bool(transposed), [0], groups)


@samples("convolution")
def convolution():
    for x, weight, options in convolutions():
        yield (plain := call(aten.convolution, x, weight, None, *options))
        yield call(aten.convolution, x, weight, real(plain.expected[0].shape[1]), *options)


@samples("convolution_backward")
def convolution_backward(op):
    for x, weight, options in convolutions():
        grad = real(*aten.convolution(x, weight, None, *options).shape)
        yield call(op, grad, x, weight, None, *options, [True, True, False])
        yield call(op, grad, x, weight, [grad.shape[1]], *options, [False, True, True])


def spatial_calls(name, count):
    """The forward's arguments, and a function from its results to the backward's."""
    x, twos, size = real(3, 2, *[4] * count), [2] * count, [3] * count
    if "_pad" in name:
        return (x, [1, 2] * count), lambda y: (y, x, [1, 2] * count)
    if "upsample" in name:
        corners = [] if "nearest" in name else [False]
        return (x, size, *corners), lambda y: (y, size, x.shape, *corners)
    if "adaptive" in name:
        return (x, size), lambda y, *indices: (y, x, *indices)
    if "max" in name:
        return (x, twos), lambda y, indices: (
            y,
            x,
            twos,
            twos,
            [0] * count,
            [1] * count,
            False,
            indices,
        )
    return (x, twos), lambda y: (y, x, twos, twos, [0] * count, False, True, None)


for table in (spatial.AVERAGES, spatial.RESAMPLINGS, spatial.MAXIMA):
    for count, names in table.items():
        for name in names.split():

            def forward(name=name, count=count):
                yield call(getattr(aten, name), *spatial_calls(name, count)[0])

            def backward(name=name, count=count):
                arguments, for_backward = spatial_calls(name, count)
                yield call(
                    getattr(aten, f"{name}_backward"),
                    *for_backward(*call(getattr(aten, name), *arguments).expected),
                )

            SAMPLES[name].append(forward)
            SAMPLES[f"{name}_backward"].append(backward)


@samples("grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(op):
    count = 2 if op == aten.grid_sampler_2d else 3
    yield call(op, real(3, 2, *[4] * count), unit(3, *[2] * count, count), 0, 0, False)


@samples("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sampler_backward(op):
    count = 2 if op == aten.grid_sampler_2d_backward else 3
    tensors = real(3, 2, *[2] * count), real(3, 2, *[4] * count), unit(3, *[2] * count, count)
    yield call(op, *tensors, 0, 0, False, [True, True])


@samples("im2col")
def im2col():
    return (
        call(aten.im2col, real(*batch, 2, 4, 4), [2, 2], [1, 1], [0, 0], [2, 2])
        for batch in ([3], [])
    )


@samples("col2im")
def col2im():
    yield call(aten.col2im, real(3, 8, 4), [4, 4], [2, 2], [1, 1], [0, 0], [2, 2])


def _recurrent_layers():
    """Yields the operands and the attributes of a layer, and the results of torch's module."""
    for cell, module in {
        "lstm": torch.nn.LSTM(3, 5, proj_size=2),
        "gru": torch.nn.GRU(3, 5, bias=False),
    }.items():
        x = real(3, 5, 3)
        state = [real(1, 5, 2), real(1, 5, 5)] if cell == "lstm" else [real(1, 5, 5)]
        weights = list(module.double().parameters())
        operands = [each.requires_grad_() for each in (x, *state, *weights)]
        y, last = module(x, state if cell == "lstm" else state[0])
        lists = dict(state=[True] * len(state), weights=[True] * len(weights))
        results = [y, *last] if cell == "lstm" else [y, last]
        yield operands, dict(cell=cell, has_biases=module.bias, **lists), results


def _detached(tensors):
    return [tensor.detach() for tensor in tensors]


@samples("recurrence")
def recurrence():
    for operands, attributes, results in _recurrent_layers():
        yield own("recurrence", _detached(operands), *_detached(results), **attributes)


@samples("recurrence_backward")
def recurrence_backward():
    for operands, attributes, results in _recurrent_layers():
        grads = [real(*result.shape) for result in results]
        wanted = [index != 1 for index in range(len(operands))]
        gradients = torch.autograd.grad(results, [operands[0], *operands[2:]], grads)
        inputs = [*_detached([*operands, results[0]]), *grads]
        yield own("recurrence_backward", inputs, *gradients, wanted=wanted, **attributes)
