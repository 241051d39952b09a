"""Plans for Llama-3 on H100 nodes, in bf16 with AdamW: what they predict, and what compiling them takes here.

python -m benchmarks.planning
"""

import multiprocessing
import resource
import time

import torch

import shardir
from benchmarks.models import Workload, llama3_8b
from benchmarks.race import print_table
from shardir.dialects.settings import options_of
from shardir.passes.cost import estimate

LLAMA3_70B = Workload("llama", 8192, 28672, 64, 8, 128256, length=2048, layers=80, rows=256)
CASES = [
    ("8B", llama3_8b(), {"dp": 8, "tp": 8}, {"plan": "megatron", "zero": 1}),
    ("8B", llama3_8b(), {"dp": 8, "tp": 8}, {"plan": "auto", "zero": 1}),
    ("70B", LLAMA3_70B, {"dp": 64, "tp": 8}, {"plan": "auto", "memory_limit": "80GB"}),
]


def row(name, workload, axes, options):
    start, mesh = time.process_time(), shardir.Mesh(**axes)
    with shardir.lazy_init():
        model = workload.model()
    optimizer = torch.optim.AdamW(model.parameters())
    program = shardir.export(
        model, workload.batch(), mesh, optimizer=optimizer, precision="bf16", **options
    )
    shardir.PassManager.parse("auto-parallel").run(program)
    seconds, resident = (
        time.process_time() - start,
        1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    cost = estimate(program.module)
    chosen = mesh.notation, options["plan"], options_of(program.module).zero or 0
    figures = (
        f"{cost.seconds:.3f}",
        f"{cost.peak_bytes / 1e9:.1f}",
        f"{seconds:.0f}",
        f"{resident / 1e9:.2f}",
    )
    return name, f"{workload.rows} x {workload.length}", *chosen, *figures


def main():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        rows = fresh.starmap(row, CASES, chunksize=1)
    figures = ("predicted s a step", "predicted GB a device", "compile, s", "compile, GB")
    print_table(("model", "tokens", "mesh", "plan", "zero", *figures), rows)


if __name__ == "__main__":
    main()
