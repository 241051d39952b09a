"""A rank's real memory while a Llama starts up with ZeRO 3, from `lazy_init` or from given weights. Linux only.

torchrun --nproc-per-node 2 -m benchmarks.startup [lazy|given]
"""

import ctypes
import gc
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch

import shardir
from benchmarks.models import Workload
from benchmarks.race import print_table

MB = 1e6


def resident(field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def settled():
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return resident()


def build(width, layers, lazy):
    workload = Workload(
        "llama", width, 11 * width // 4, width // 64, width // 64, 32000, length=8, layers=layers
    )
    with shardir.lazy_init() if lazy else nullcontext():
        model = workload.model()
    sizes, optimizer = (
        [parameter.numel() for parameter in model.parameters()],
        torch.optim.AdamW(model.parameters()),
    )
    options = {"optimizer": optimizer, "zero": 3, "precision": "bf16", "plan": "megatron"}
    return sizes, shardir.parallelize(model, workload.batch(), shardir.Mesh(dp=2), **options)


class Memory(NamedTuple):
    """One rank's figures. All but the first are in bytes."""

    parameters: int
    shards: int
    largest_tensor: int
    peak: int
    kept: int


def measure(start):
    lazy = start == "lazy"
    width, layers = (1536, 14) if lazy else (768, 6)
    build(
        64, layers, lazy
    )  # the same compile without the weights, so that imports and caches do not count
    before = settled()
    Path("/proc/self/clear_refs").write_text("5")
    sizes, step = build(width, layers, lazy)
    peak, kept = resident("VmHWM") - before, settled() - before
    shards = sum(tensor.nbytes for tensor in step.local_state().values())
    return Memory(sum(sizes), shards, 4 * max(sizes), peak, kept)


def main(start="lazy"):
    parameters, *sizes = measure(start)
    header = ("start", "parameters", "own shards", "largest tensor", "peak", "kept afterwards")
    print_table(
        header, [(start, f"{parameters / 1e6:.0f} M", *(f"{size / MB:.0f} MB" for size in sizes))]
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
