"""Training on batches of many lengths, with all compiles counted, beside DDP.

torchrun --nproc-per-node 2 -m benchmarks.lengths small
"""

import argparse
import importlib
import math
import random
import time
from dataclasses import replace

import torch
import torch.distributed as dist

from benchmarks import peers
from benchmarks.models import WORKLOADS
from benchmarks.race import over_ranks, print_table, race
from benchmarks.steps import ours

SHORTEST, LONGEST = 64, 255


def timed(work):
    """The result, and the seconds on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    result = work()
    return result, over_ranks(time.perf_counter() - start, dist.ReduceOp.MAX)


def whole_runs(workload, lengths, backend):
    """The seconds from building each step to the end of its last batch. The runs take turns, batch by batch."""
    first = replace(workload, length=lengths[0])
    makers = {
        "DDP": lambda: peers.ddp(first.model()),
        "automatic": lambda: ours(first, "dp", backend=backend),
        "dynamic=[1]": lambda: ours(first, "dp", backend=backend, dynamic=[1]),
    }
    steps, seconds = {}, {}
    for name, make in makers.items():
        steps[name], seconds[name] = timed(make)
    for turn, length in enumerate(lengths):
        batch, losses = replace(workload, length=length).batch(turn), {}
        for name in random.Random(turn).sample(list(steps), len(steps)):
            loss, taken = timed(lambda name=name, batch=batch: float(steps[name](batch)))
            seconds[name] += taken
            losses[name] = over_ranks(loss, dist.ReduceOp.SUM) / dist.get_world_size()
        if not all(math.isclose(loss, losses["DDP"], rel_tol=2e-4) for loss in losses.values()):
            raise SystemExit(f"the losses differ at length {length}: {losses}")
    return steps, seconds


def at_one_length(workload, backend, rounds):
    """The seconds of a compile and of a step, with fixed shapes and with symbols. No cache has seen these shapes."""
    workload, steps, compiles = replace(workload, rows=workload.rows + 2), {}, {}
    for name, dynamic in {"static": False, "dynamic": [0, 1]}.items():
        steps[name], compiles[name] = timed(
            lambda dynamic=dynamic: ours(workload, "dp", backend=backend, dynamic=dynamic)
        )
    return compiles, race(steps, workload.batch, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[name for name in WORKLOADS if name != "gpt2"])
    parser.add_argument("--backend", choices=["eager", "inductor"], default="eager")
    parser.add_argument("--lengths", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    workload, lengths = (
        WORKLOADS[arguments.workload],
        random.Random(0).sample(range(SHORTEST, LONGEST + 1), arguments.lengths),
    )
    workload.model()  # imports are neither side's cost
    importlib.import_module("shardir.api.parallelize")
    steps, seconds = whole_runs(workload, lengths, arguments.backend)
    print_table(
        [f"{arguments.workload}, {len(lengths)} lengths", "compiles", "seconds", "to DDP"],
        [
            [name, getattr(steps[name], "compiles", 0), f"{s:.1f}", f"{s / seconds['DDP']:.2f}"]
            for name, s in seconds.items()
        ],
    )
    times = dict(
        zip(
            ("compile", "step"),
            at_one_length(workload, arguments.backend, arguments.rounds),
            strict=True,
        )
    )
    print_table(
        [f"{arguments.workload}, one shape", "static, ms", "dynamic, ms", "ratio"],
        [
            [
                name,
                f"{1e3 * t['static']:.0f}",
                f"{1e3 * t['dynamic']:.0f}",
                f"{t['dynamic'] / t['static']:.2f}",
            ]
            for name, t in times.items()
        ],
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
