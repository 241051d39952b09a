"""CPU seconds of the first step under `backend="inductor"`, for 2 layers and for 16.

python -m benchmarks.first_step [MODEL ...] [--rounds N]

Each figure is a fresh process with an empty inductor cache, and includes the C++ compiler. What inductor does once
in any process is left out, by compiling a trivial function first. Meshes of two ranks are simulated.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from dataclasses import replace

import torch

import shardir
from benchmarks.models import WORKLOADS
from benchmarks.race import print_table

CASES = {
    "one device": (dict(dp=1), {}),
    "ZeRO 3": (dict(dp=2), dict(zero=3)),
    "tp=2": (dict(tp=2), dict(plan="megatron")),
}
DEPTHS = (2, 16)


def cpu_seconds():
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def first_step(name, case, layers):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        torch.compile(torch.sin)(torch.ones(64))
        workload = replace(WORKLOADS[name], layers=layers)
        model, batch = workload.model(), workload.batch()
        axes, options = CASES[case]
        optimizer = torch.optim.AdamW(model.parameters())
        step = shardir.parallelize(
            model, batch, shardir.Mesh(**axes), optimizer=optimizer, backend="inductor", **options
        )
        start = cpu_seconds()
        step(batch)
        return cpu_seconds() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(WORKLOADS))
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, metavar="CASE")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool's workers would not be counted
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for name in flags.models or ["tiny"]:
            for case in flags.only:
                runs = [(name, case, layers) for layers in DEPTHS] * flags.rounds
                seconds = fresh.starmap(first_step, runs, chunksize=1)
                few, many = statistics.median(seconds[::2]), statistics.median(seconds[1::2])
                rows.append((name, case, f"{few:.1f}", f"{many:.1f}", f"{many / few:.2f}"))
    print_table(("model", "mesh", "2 layers, s", "16 layers, s", "ratio"), rows)


if __name__ == "__main__":
    main()
