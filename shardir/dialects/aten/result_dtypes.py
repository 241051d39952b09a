"""Checks the dtypes of an op's results against those that its kernel gives.

A kernel picks its own dtypes, so a result type that said otherwise would be wrong at run time.
`_TABLE` has a function for each result of an op, which lists the dtypes that it may have.
"""

from collections.abc import Callable, Collection, Sequence

from xdsl.ir import SSAValue

from shardir.dialects.aten.promotion import (
    DEFAULT_FLOAT,
    complex_of,
    is_integral,
    promoted,
    real_part,
)
from shardir.dialects.aten.schema import SchemaMatch
from shardir.dialects.dist.types import ITEM_SIZES, Tensor, tensor_of
from shardir.dialects.sizes import estimate
from shardir.support.errors import ShardirError

Dtypes = Callable[[SchemaMatch], Collection[str]]
"""Gives the dtypes that one result of a call may have."""

_POSITIONS = ("index", "indices", "condition")
"""The parameters that take indices or a mask."""
_PROMOTING_NUMBERS = ("self", "other", "exponent", "min", "max")
"""The parameters that count in type promotion even if they are Python numbers."""
_FLOATS = ("f32", "f64", "f16", "bf16")


def check_dtypes(call: SchemaMatch, results: Sequence[str], is_pointwise: bool) -> None:
    """Raises a `ShardirError` unless the call's kernel gives results of these dtypes."""
    for name in _POSITIONS:
        if not all(is_integral(tensor.dtype) for tensor in _tensors(call, [name])):
            raise ShardirError(f"{name!r} must hold integers or booleans")
    name = call.schema.name.partition(".")[0]
    expected = _RESULTS.get(name, (_promoted,) if is_pointwise else (_first,))
    for index, dtype in enumerate(results):
        allowed = expected[min(index, len(expected) - 1)](call)
        if dtype not in allowed:
            which = "the result" if len(results) == 1 else f"result {index}"
            raise ShardirError(
                f"{which} is {' or '.join(allowed)} for these operands, not {dtype}; "
                "cast with aten.to"
            )


def _tensors(call: SchemaMatch, names: Collection[str] | None = None) -> list[Tensor]:
    """Returns the call's tensor arguments, or those of them that have one of `names`."""
    values = [value for name, value in call.arguments.items() if names is None or name in names]
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [tensor_of(item) for item in items if isinstance(item, SSAValue)]


def _first(call: SchemaMatch) -> Collection[str]:
    return [_tensors(call)[0].dtype]


def _shared(call: SchemaMatch) -> Collection[str]:
    """Returns the dtype of all operands, for kernels that do not promote."""
    dtypes = sorted({tensor.dtype for tensor in _tensors(call)})
    if len(dtypes) > 1:
        raise ShardirError(
            f"the operands must have one dtype, but they are {' and '.join(dtypes)}; "
            "cast with aten.to"
        )
    return dtypes


def _promoted(call: SchemaMatch) -> Collection[str]:
    given = (call.arguments.get(name) for name in _PROMOTING_NUMBERS)
    numbers = [estimate(value) for value in given if not isinstance(value, SSAValue | None)]
    dtype = promoted(_tensors(call, call.arguments.keys() - {"condition"}), numbers)
    return _FLOATS if dtype == DEFAULT_FLOAT else [dtype]


def _floating(call: SchemaMatch) -> Collection[str]:
    dtypes = _promoted(call)
    return _FLOATS if any(map(is_integral, dtypes)) else dtypes


def _quotient(call: SchemaMatch) -> Collection[str]:
    return _promoted(call) if call.arguments.get("rounding_mode") else _floating(call)


def _softmax(call: SchemaMatch) -> Collection[str]:
    return ["f32"] if call.arguments["half_to_float"] else _first(call)


def _by_device(call: SchemaMatch) -> Collection[str]:
    """Allows f32 or an operand's dtype, since kernels differ for statistics and gradients."""
    floats = [tensor.dtype for tensor in _tensors(call) if not is_integral(tensor.dtype)]
    return sorted({"f32", *floats})


def _chosen(call: SchemaMatch) -> Collection[str]:
    """Allows any dtype, for an op whose result type stands for the argument `dtype`."""
    given = call.arguments.get("dtype")
    return ITEM_SIZES if given is None else sorted({str(given), real_part(str(given))})


def _truth(call: SchemaMatch) -> Collection[str]:
    return ["ui8"] if "ui8" in _first(call) else ["i1"]


def _positions(call: SchemaMatch) -> Collection[str]:
    return ["i32"] if call.arguments.get("out_int32") else ["i64"]


def _always(dtype: str) -> Dtypes:
    return lambda _: [dtype]


def _real(dtypes: Dtypes) -> Dtypes:
    return lambda call: [real_part(dtype) for dtype in dtypes(call)]


def _complex(call: SchemaMatch) -> Collection[str]:
    return [complex_of(dtype) for dtype in _first(call)]


_TABLE: dict[str, tuple[Dtypes, ...]] = {
    """eq ne lt le gt ge logical_not logical_and logical_or logical_xor
    isnan isinf isposinf isneginf signbit""": (_always("i1"),),
    """reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p logit xlogy sigmoid copysign
    deg2rad rad2deg sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh sinc
    logsumexp erf erfc erfinv lgamma digamma polygamma i0 mvlgamma special_erfcx special_ndtri
    special_log_ndtr special_entr special_i0e special_i1 special_i1e special_xlog1py special_zeta
    logit_backward native_dropout_backward""": (_floating,),
    "div": (_quotient,),
    "cat stack max min": (_promoted, _positions),
    "masked_fill": (_first,),
    "mm bmm mv dot vdot addmm": (_shared,),
    "abs var std view_as_real _fft_c2r": (_real(_first),),
    "angle": (_real(_floating),),
    "complex polar view_as_complex _fft_r2c": (_complex,),
    "any all": (_truth,),
    "argmax argmin count_nonzero bucketize searchsorted": (_positions,),
    """kthvalue mode median nanmedian cummax cummin sort topk
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d""": (
        _first,
        _positions,
    ),
    "frexp linalg_cholesky_ex linalg_inv_ex linalg_lu_factor_ex": (_first, _always("i32")),
    "_linalg_det": (_first, _first, _always("i32")),
    "_linalg_slogdet": (_first, _real(_first), _first, _always("i32")),
    "_linalg_svd": (_first, _real(_first), _first),
    "var_mean _linalg_eigh": (_real(_first), _first),
    "_softmax _log_softmax": (_softmax,),
    "int8_vectorwise_quant": (_always("i8"), _always("f32")),
    "int8_linear_matmul": (_always("i32"),),
    "dequantize_4bit dequantize_blockwise int8_mm_dequant _scaled_mm": (_chosen,),
    """attention native_layer_norm _fused_rms_norm native_group_norm native_batch_norm
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training""": (_first, _by_device),
    """attention_backward merge_attention native_layer_norm_backward _fused_rms_norm_backward
    native_group_norm_backward native_batch_norm_backward mse_loss smooth_l1_loss huber_loss
    soft_margin_loss binary_cross_entropy_with_logits mse_loss_backward smooth_l1_loss_backward
    huber_loss_backward soft_margin_loss_backward""": (_by_device,),
    """to full arange constant rand randn randint bernoulli uniform normal trunc_normal
    sum nansum square_sum prod cumsum cumprod linalg_vector_norm _safe_softmax
    _softmax_backward_data _log_softmax_backward_data recurrence recurrence_backward""": (_chosen,),
}
"""For some ops, the dtypes of each result. The last entry also serves any further results.

Any other pointwise op promotes its operands, and the rest keep their first operand's dtype.
"""
_RESULTS = {name: dtypes for names, dtypes in _TABLE.items() for name in names.split()}
