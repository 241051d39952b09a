"""The patches that give traces a library's PyTorch code leave other models as they were."""

import sys
from types import SimpleNamespace

import torch
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback

from shardir.interop.private.reference_code import prefer_reference_code


def test_torch_compile_still_gets_the_packages_kernel_in_one_graph(monkeypatch):
    monkeypatch.setitem(sys.modules, "fast_scans", SimpleNamespace(scan=lambda x: x + 1))
    scan = use_kernel_func_from_hub_with_fallback("scan", "fast_scans")(lambda x: x - 1)
    prefer_reference_code()
    assert torch.compile(lambda x: scan(x), backend="eager", fullgraph=True)(torch.zeros(())) == 1
