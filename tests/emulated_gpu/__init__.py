"""A "cuda" device with real values, for torch's CPU build. Importing this package installs it.

    pytest -p tests.emulated_gpu tests/gpu
    python -m tests.emulated_gpu script.py
    torchrun --nproc-per-node 2 -m tests.emulated_gpu script.py

Memory is the host's and kernels are the CPU's, but the tensors say `cuda`, so every branch on the device runs: CUDA's
autocast, foreach and fused optimizers, autograd's device threads, and the trainers' GPU paths. Mixing devices raises by
CUDA's own rule for each op, new memory holds NaN, and `counting_syncs` counts the calls that would make the host wait.
"nccl" is gloo underneath, and refuses CPU tensors. `EMULATED_GPUS` sets the number of devices.

A copy on a side stream happens only when something waits for it.

Not modelled: other races between streams, CUDA graphs, inductor, the real kernels' rounding, and
NCCL's order of messages.
"""

import os

import torch._dynamo  # noqa: F401  Once CUDA is available, importing it would look for CUDA's C++ classes.

from tests.emulated_gpu import (
    attention,
    cpu_kernels,
    cuda_kernels,
    nccl,
    quantized_kernels,
    torch_cuda,
)
from tests.emulated_gpu.native import DEVICES, host
from tests.emulated_gpu.syncs import counting_syncs
from tests.emulation import INHERITED

__all__ = ["DEVICES", "counting_syncs", "host"]

cpu_kernels.install()
cuda_kernels.install()
attention.install()
quantized_kernels.install()
torch_cuda.install()
nccl.install()
os.environ[INHERITED] = "1"
os.environ["SHARDIR_WORKER_IMPORTS"] = __name__
