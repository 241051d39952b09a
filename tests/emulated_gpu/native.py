"""Builds and loads device.cpp, which has the allocator, the generators and the kernel that stands for all others."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path
from unittest import SkipTest

import torch
from filelock import FileLock

from tests.emulated_gpu.syncs import note_sync
from tests.emulation import COMPILER, obstacle

DEVICES = int(os.environ.get("EMULATED_GPUS") or os.environ.get("LOCAL_WORLD_SIZE", 1))
TORCH = Path(torch.__file__).parent
SOURCE = Path(__file__).with_name("device.cpp")
BUILDS = Path(__file__).parents[2] / "build"


def _built():
    """Returns the shared library for this source and this torch. The first process to ask builds it."""
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
    target = BUILDS / f"emulated_gpu-{torch.__version__}-{digest}.so"
    BUILDS.mkdir(exist_ok=True)
    with FileLock(BUILDS / "emulated_gpu.lock"):
        if not target.exists():
            partial = target.with_suffix(".partial")
            flags = [
                "-std=c++20",
                "-O0",
                "-shared",
                "-fPIC",
                f"-I{TORCH}/include",
                f"-L{TORCH}/lib",
            ]
            subprocess.run(
                [COMPILER, SOURCE, "-o", partial, *flags, "-lc10", "-ltorch_cpu"], check=True
            )
            partial.rename(target)
    return target


def host(tensor):
    """Returns the same memory as a CPU tensor."""
    with torch._C._DisableTorchDispatch():
        return torch.ops.emulated_gpu.host(tensor.detach()) if tensor.is_cuda else tensor


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _on_sync(what):
    note_sync(what.decode())


if reason := obstacle():
    raise SkipTest(reason)

device = ctypes.CDLL(str(_built()))
device.bytes_allocated.restype = device.bytes_at_peak.restype = ctypes.c_int64
device.install(DEVICES, _on_sync)
