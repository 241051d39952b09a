"""What it costs a step to check that the ranks are in step, on CPU with one thread a rank.

torchrun --nproc-per-node 2 -m benchmarks.in_step tiny small
"""

import argparse
import statistics
import time
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.models import WORKLOADS
from benchmarks.race import WARM_UP, over_ranks, print_table
from benchmarks.steps import OURS, ours
from shardir.comm.in_step.lockstep import Lockstep


def timed_step(step, batch):
    """The seconds of one step, and of the check in it.

    The check's time is that of the rank that comes last. The others wait for that rank, as they would have in the
    step's first collective.
    """
    meet, checks = Lockstep._meet, []

    def timed_meet(*arguments):
        start = time.perf_counter()
        meet(*arguments)
        checks.append(time.perf_counter() - start)

    with mock.patch.object(Lockstep, "_meet", timed_meet):
        dist.barrier()
        start = time.perf_counter()
        float(step(batch))
        seconds = time.perf_counter() - start
    return over_ranks(seconds, dist.ReduceOp.MAX), over_ranks(sum(checks), dist.ReduceOp.MIN)


def measure(label, name, rounds):
    workload = WORKLOADS[label]
    step = ours(workload, name)
    times = [timed_step(step, workload.batch(turn)) for turn in range(WARM_UP + rounds)]
    whole, check = map(statistics.median, zip(*times[WARM_UP:], strict=True))
    return label, name, f"{1e3 * whole:.1f}", f"{1e3 * check:.2f}", f"{check / whole:.2%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=list(WORKLOADS))
    parser.add_argument(
        "--only", nargs="+", choices=list(OURS), default=["dp"], help="the rows to measure"
    )
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rows = [
        measure(label, name, arguments.rounds)
        for label in arguments.workloads
        for name in arguments.only
    ]
    print_table(("model", "plan", "step, ms", "check, ms", "share"), rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
