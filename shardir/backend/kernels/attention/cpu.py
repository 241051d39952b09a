"""Calls torch's flash attention for the CPU, which has no dropout and no gradient for the mask."""

from torch import Tensor

from shardir.backend.kernels.attention.kernel import (
    Kernel,
    Operands,
    additive,
    aten,
    with_dense_rows,
)


class CpuFlash(Kernel):
    """Torch's flash attention for the CPU."""

    def forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        tensors = map(with_dense_rows, (x.q, x.k, x.v))
        kernel = aten._scaled_dot_product_flash_attention_for_cpu.default
        return kernel(*tensors, **self._options(x))

    def backward(self, x: Operands, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        tensors = map(with_dense_rows, (grad, x.q, x.k, x.v, out))
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        return kernel(*tensors, lse, **self._options(x))

    def _options(self, x: Operands) -> dict[str, object]:
        mask = None if x.attn_mask is None else additive(x.attn_mask, x.q.dtype)
        return {
            "dropout_p": 0.0,
            "is_causal": self.settings.is_causal,
            "attn_mask": mask,
            "scale": self.settings.scale,
        }
