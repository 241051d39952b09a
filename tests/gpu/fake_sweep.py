"""PyTorch's own operator samples, forward and backward, on fake CUDA tensors.

`python -m tests.gpu.fake_sweep [name...]` runs all of `op_db`, or the named ops, and prints what did not pass.
"""

import logging
import sys
import warnings
from itertools import islice

import torch
from torch import nn

import shardir
from tests.gpu.fake_cuda import run_on_fake_cuda
from tests.rules.sweep import OPS, Call

NEEDS_A_CUDA_BUILD = ("Torch not compiled with CUDA enabled", "not linked with support for cuda")
"""A few kernels have no fake form, or one that touches the device."""


class Op(nn.Module):
    """A call whose differentiable tensors are parameters, and whose loss is the sum of its results."""

    def __init__(self, function, tensors):
        super().__init__()
        self.function = function
        self.trained = nn.ParameterList(x.detach().clone() for x in tensors if x.requires_grad)
        self.is_trained = [x.requires_grad for x in tensors]

    def forward(self, _, *fixed):
        trained, fixed = iter(self.trained), iter(fixed)
        results = self.function(*(next(trained if is_trained else fixed).clone() for is_trained in self.is_trained))
        return sum(x.abs().float().sum() for x in results if x.requires_grad) if self.trained else results


def program_of(function, tensors):
    model, batch = Op(function, tensors), (torch.zeros(1), *(x for x in tensors if not x.requires_grad))
    optimizer = torch.optim.SGD(model.parameters()) if model.trained else None
    program = shardir.export(model, batch, shardir.Mesh(x=1), optimizer=optimizer, plan={})
    return shardir.PassManager.parse("auto-parallel").run(program)


def fault_of(name, dtype, count):
    """Why a sample that can be traced does not run on CUDA, or None."""
    op = OPS[name]
    if dtype not in op.supported_dtypes("cpu") & op.supported_dtypes("cuda"):
        return None
    trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
    torch.manual_seed(0)
    samples = list(islice(op.sample_inputs("cpu", dtype, requires_grad=trains), 30))
    for sample in samples[:: -max(len(samples) // count, 1)][:count]:
        call = Call(op, sample)
        try:
            program = program_of(call, call.tensors)
        except (shardir.ShardirError, RuntimeError):  # `tests.rules.sweep` judges what can be traced
            continue
        try:
            run_on_fake_cuda(program.module)
        except (shardir.ShardirError, RuntimeError, AssertionError) as error:
            if not any(words in str(error) for words in NEEDS_A_CUDA_BUILD):
                return str(error).partition("\n")[0]
    return None


def faults(names, count):
    for name in names:
        for dtype in (torch.float32, torch.bfloat16):
            with warnings.catch_warnings(action="ignore"):
                fault = fault_of(name, dtype, count)
            if fault:
                yield f"{name}, {dtype}: {fault}"


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for line in faults(sys.argv[1:] or sorted(OPS), count=2):
        print(line, flush=True)
