"""Every CPU kernel serves as CUDA's too, under CUDA's rules for devices, which native_functions.yaml gives."""

import re

import torch

from tests.emulated_gpu.native import TORCH, device

SAME_DEVICE, AS_IS, SYNCS, HOST_INDICES = 1, 2, 4, 8  # as in device.cpp
SYNCING = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
ALLOCATING = ("empty.memory_format", "empty_strided")
"""device.cpp has these itself."""
CHOOSING = (
    "aten::convolution",
    "aten::convolution_backward",
    "aten::copy_",
    "aten::conj_physical_",
)
"""One function serves all devices, and would go on to a kernel that only CUDA's builds have."""


def _flags(base, declaration):
    is_view = re.search(r"-> Tensor\(a\)", declaration.partition("\n")[0])
    applies = {
        SAME_DEVICE: "device_check: NoCheck" not in declaration,
        AS_IS: is_view or base in ("set_", "is_set_to"),
        SYNCS: base in SYNCING,
        HOST_INDICES: base in ("index", "_index_put_impl_"),
    }
    return sum(flag for flag, holds in applies.items() if holds)


def install():
    text = (TORCH.parent / "torchgen/packaged/ATen/native/native_functions.yaml").read_text()
    declarations = {entry.partition("(")[0]: entry for entry in text.split("\n- func: ")[1:]}
    for name in {*torch._C._dispatch_get_registrations_for_dispatch_key("CPU"), *CHOOSING}:
        namespace, _, overload = name.partition("::")
        base = overload.partition(".")[0]
        if namespace == "aten" and overload not in ALLOCATING and not base.endswith("_for_cpu"):
            device.add_op(
                name.encode(), _flags(base, declarations.get(overload, "device_check: NoCheck"))
            )
