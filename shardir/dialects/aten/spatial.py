"""Pooling, resampling and padding: ops on the last one, two or three dims, which take halos or stay whole."""

from functools import partial

from shardir.dialects.aten.labels import along
from shardir.dialects.aten.op import define
from shardir.dialects.dist.types import is_float
from shardir.dialects.rules.rule import Rule, Signature

# Each table lists ops by the number of dims that they work on.
AVERAGES = {
    1: "reflection_pad1d replication_pad1d",
    2: "reflection_pad2d replication_pad2d avg_pool2d _adaptive_avg_pool2d",
    3: "reflection_pad3d replication_pad3d avg_pool3d _adaptive_avg_pool3d",
}
RESAMPLINGS = {
    1: "upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d",
    2: "upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d"
    " _upsample_bilinear2d_aa _upsample_bicubic2d_aa",
    3: "upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d",
}
MAXIMA = {
    2: "max_pool2d_with_indices adaptive_max_pool2d",
    3: "max_pool3d_with_indices adaptive_max_pool3d",
}


def spatial(op: Signature, count: int, linear: bool) -> Rule:
    """Returns the rule of an op on the last `count` dims.

    On integers the op is never linear, since an average rounds.
    """
    rank = len(op.inputs[0])
    is_linear = linear and is_float(op.input_dtypes[0])
    return along(op, range(rank - count, rank), [[0]] if is_linear else ())


def _define_with_backwards(
    table: dict[int, str], *, linear: bool, backward_shape_arg: str | None = None
) -> None:
    for count, names in table.items():
        forwards = names.split()
        backwards = [f"{name}_backward" for name in forwards]
        define(*forwards)(partial(spatial, count=count, linear=linear))
        define(*backwards, shape_arg=backward_shape_arg)(partial(spatial, count=count, linear=True))


_define_with_backwards(AVERAGES, linear=True)
_define_with_backwards(RESAMPLINGS, linear=True, backward_shape_arg="input_size")
_define_with_backwards(MAXIMA, linear=False)


@define("grid_sampler_2d", "grid_sampler_3d")
@define("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sampler(op: Signature) -> Rule:
    return along(op, range(1, len(op.inputs[0])), [[0]])


@define("im2col", "col2im")
def patches(op: Signature) -> Rule:
    batched = max(len(op.inputs[0]), len(op.outputs[0])) == 4
    return along(op, range(1 if batched else 0, 4), "all")
