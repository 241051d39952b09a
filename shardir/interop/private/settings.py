"""Torch's global switches that change what a kernel computes, as a value that can be sent."""

from typing import Any, NamedTuple

import torch

_C: Any = torch._C

_SWITCHES = (
    "cudnn_enabled",
    "cudnn_benchmark",
    "cudnn_deterministic",
    "mkldnn_enabled",
    "cublas_allow_fp16_accumulation",
    "math_sdp_allow_fp16_bf16_reduction",
    "sdp_priority_order",
)
_SDP_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_PAIRS = [
    *((f"_get_{name}", f"_set_{name}") for name in _SWITCHES),
    *((f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}") for name in _SDP_KERNELS),
]
_ACCESSORS = [(getattr(_C, get), getattr(_C, put)) for get, put in _PAIRS if hasattr(_C, put)]
_REDUCTIONS = [f"cublas_allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")]
_PRECISIONS = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]


class Settings(NamedTuple):
    switches: tuple[Any, ...]
    reductions: tuple[Any, ...]
    precisions: tuple[str, ...]
    """Whether products and convolutions may round fp32 to TF32."""
    deterministic: tuple[bool, bool]
    default_dtype: torch.dtype
    threads: int

    @staticmethod
    def now() -> "Settings":
        return Settings(
            tuple([get() for get, _ in _ACCESSORS]),
            tuple([getattr(_C, f"_get_{name}")() for name in _REDUCTIONS]),
            tuple([_C._get_fp32_precision_getter(*key) for key in _PRECISIONS]),
            (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
            torch.get_default_dtype(),
            torch.get_num_threads(),
        )

    def apply(self) -> None:
        """Makes these the settings of this process."""
        before = Settings.now()
        for (_, put), value in zip(_ACCESSORS, self.switches, strict=True):
            put(value)
        for name, value in zip(_REDUCTIONS, self.reductions, strict=True):
            getattr(_C, f"_set_{name}")(*(value if isinstance(value, tuple) else [value]))
        if self.precisions != before.precisions:
            self._apply_precisions()
        is_on, only_warns = self.deterministic
        _C._set_deterministic_algorithms(is_on, warn_only=only_warns)
        torch.set_default_dtype(self.default_dtype)
        if self.threads != before.threads:
            torch.set_num_threads(self.threads)

    def _apply_precisions(self) -> None:
        # Torch keeps its older switches beside these, and raises when it finds the two at odds.
        by_key = dict(zip(_PRECISIONS, self.precisions, strict=True))
        _C._set_cublas_allow_tf32(by_key["cuda", "matmul"] == "tf32")
        _C._set_cudnn_allow_tf32(by_key["cuda", "conv"] == "tf32")
        for key, value in by_key.items():
            _C._set_fp32_precision_setter(*key, value)
