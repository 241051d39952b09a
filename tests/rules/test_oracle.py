"""Every rule, on real kernels."""

import pytest
import torch

from shardir.dialects.aten import OPS
from tests.rules.samples import SAMPLES

NAMES = sorted(set(OPS) - {"call"})


@pytest.mark.parametrize("name", NAMES)
def test_rule(name):
    if name == "cholesky" and not hasattr(torch.ops.aten, name):
        pytest.skip("torch has no such op from 2.14 on")
    torch.manual_seed(0)
    samples = [sample for make in SAMPLES[name] for sample in make()]
    assert samples, f"aten.{name} has a rule, so it needs samples"
    for sample in samples:
        assert sample.name == name
        sample.check()


_COMPUTE_WITH_SIZES = (
    "arange",
    "attention",
    "embedding_dense_backward",
    "index",
    "native_group_norm",
    "slice",
    "var",
)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in _COMPUTE_WITH_SIZES else [pytest.mark.slow])
        for name in NAMES
    ],
)
def test_rule_with_symbols(name):
    torch.manual_seed(0)
    for sample in (sample for make in SAMPLES[name] for sample in make()):
        if sample.name != "constant":
            counts = [len(sample.inputs)] if name == "stack" else []
            sample._replace(symbolic=True, fixed_sizes=counts).check()
