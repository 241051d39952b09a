"""The measured peak under five limits, from loose to the least possible, and the time beside recomputing every layer.

torchrun --nproc-per-node 2 -m benchmarks.limits [MODEL ...] [--rounds N]
"""

import argparse
import re
from functools import partial

import torch
import torch.distributed as dist

import shardir
from benchmarks.models import Workload
from benchmarks.race import print_table, race, weighed
from benchmarks.steps import ours
from shardir.dialects.compile_stage import record_of
from shardir.dialects.settings import options_of
from shardir.passes.cost import estimate
from shardir.tools.calibrate import measure

MODELS = {
    "llama": Workload("llama", 128, 352, 4, 2, 2048, length=256),
    "gpt2": Workload("gpt2", 128, 512, 4, 4, 2048, length=256),
    "wide": Workload("llama", 256, 1024, 4, 4, 512, length=64),  # few tokens for its weights
}
LIMITS = 5


def least_limit(make):
    try:
        make(memory_limit=1)
    except shardir.ShardirError as error:
        return int(re.search(r"least possible is ([\d,]+)", error.message)[1].replace(",", ""))


def choices(step):
    module = step.program.module
    savings = record_of(module).savings or {"tiles": {}, "recomputed": {}}
    return options_of(module).zero or 0, len(savings["tiles"]), sum(savings["recomputed"].values())


def compare(name, cluster, rounds):
    workload, steps, peaks = MODELS[name], {}, {}
    make = partial(ours, workload, "dp", cluster=cluster)
    for label, options in {"none": {}, "every layer": {"recompute": True}}.items():
        steps[label], peaks[label] = weighed(partial(make, **options), workload.batch)
    least, loose = least_limit(make), estimate(steps["none"].program.module).peak_bytes
    limits = [round(loose * (least / loose) ** (index / (LIMITS - 1))) for index in range(LIMITS)]
    limits = {f"{limit / 1e6:.1f} MB": limit for limit in limits} | {
        "every layer's peak": int(peaks["every layer"])
    }
    for label, limit in limits.items():
        steps[label], peaks[label] = weighed(partial(make, memory_limit=limit), workload.batch)
    seconds = race(steps, workload.batch, rounds)
    for label, step in steps.items():
        share = f"{peaks[label] / limits[label]:.3f}" if label in limits else ""
        time = f"{seconds[label] / seconds['every layer']:.2f}"
        yield name, label, f"{peaks[label] / 1e6:.1f}", share, *choices(step), time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=15)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    cluster = measure()
    rows = [row for name in flags.models or MODELS for row in compare(name, cluster, flags.rounds)]
    chosen = ("ZeRO", "tiled regions", "recomputed tensors")
    print_table(
        ("model", "limit", "peak, MB", "of the limit", *chosen, "time / every layer's"), rows
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
