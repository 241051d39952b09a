"""One script with workers against `torchrun`, and what the script's driving costs as workers are added.

python -m benchmarks workers [--only steps|script] [--rounds N]
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import torch

import shardir
from benchmarks.models import WORKLOADS
from benchmarks.race import print_table
from shardir.comm.workers.channel import Channel
from shardir.comm.workers.crew import Crew

STEPS_A_LAP = 5
INTERFACES = ("parallelize", "distribute")
DEEP = replace(WORKLOADS["tiny"], layers=32, rows=8)
"""It has as many tensors as Llama-3-8B. The script's cost follows their number, and not their size."""


def make_step(workload, interface, ranks, **options):
    model = workload.model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    options |= {"mesh": shardir.Mesh(dp=ranks), "device": "cpu"}
    if interface == "parallelize":
        return shardir.parallelize(
            model, workload.batch(), optimizer=optimizer, clip_grad_norm=1.0, **options
        )
    shardir.distribute(model, **options)

    def step(batch):
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


@cache
def step_on_two(name, interface):
    return make_step(WORKLOADS[name], interface, 2)


def lap(name, interface):
    """Returns the seconds of a step and the last loss. A first step wakes all ranks, and is not timed."""
    step, batch = step_on_two(name, interface), WORKLOADS[name].batch()
    step(batch)
    start = time.perf_counter()
    losses = [float(step(batch)) for _ in range(STEPS_A_LAP)]
    return (time.perf_counter() - start) / STEPS_A_LAP, losses[-1]


def serve_laps():
    """Is a rank as under torchrun, which runs a lap for each line that it reads."""
    for line in sys.stdin:
        print(*lap(*line.split()), flush=True)


@contextmanager
def launched_pair():
    """Yields a `lap` on two processes that have torchrun's variables. They sleep between laps."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    command = [sys.executable, "-m", "benchmarks.workers", "--serve"]
    with ExitStack() as stack:
        variables = (os.environ | job | {"WORLD_SIZE": "2", "RANK": rank} for rank in "01")
        ranks = [stack.enter_context(start(command, env=own)) for own in variables]

        def their_lap(*case):
            for rank in ranks:
                print(*case, file=rank.stdin, flush=True)
            first, _ = (rank.stdout.readline() for rank in ranks)
            return tuple(map(float, first.split()))

        yield their_lap
        for rank in ranks:
            rank.stdin.close()


def steps_table(rounds):
    rows = []
    with launched_pair() as their_lap, shardir.start(2, automatic=False):
        for case in ((name, interface) for name in ("tiny", "small") for interface in INTERFACES):
            laps = [(lap(*case), their_lap(*case)) for _ in range(1 + rounds)][1:]
            if any(abs(ours[1] - theirs[1]) > 1e-4 * theirs[1] for ours, theirs in laps):
                raise SystemExit(f"the losses differ for {case}")
            theirs = statistics.median(theirs[0] for _, theirs in laps)
            ratio = statistics.median(ours[0] / theirs[0] for ours, theirs in laps)
            rows.append([*case, f"{1e3 * theirs:.1f} ms", f"{ratio:.2f}"])
    print_table(["Llama", "interface", "torchrun", "with workers, over that"], rows)


class ScriptClock:
    """The CPU time of the script's thread, without its own share as rank 0, and without its waits."""

    def __init__(self):
        self._left_out = 0.0

    def now(self):
        return time.thread_time() - self._left_out

    def leaving_out(self, function):
        def unclocked(*arguments):
            start = time.thread_time()
            try:
                return function(*arguments)
            finally:
                self._left_out += time.thread_time() - start

        return unclocked


def script_seconds(interface, ranks, rounds):
    step, batch, clock = make_step(DEEP, interface, ranks, zero=3), DEEP.batch(), ScriptClock()
    own_share = staticmethod(clock.leaving_out(Crew.as_rank_0))
    times = []
    with (
        mock.patch.object(Crew, "as_rank_0", own_share),
        mock.patch.object(Channel, "wait", clock.leaving_out(Channel.wait)),
    ):
        for _ in range(3 + rounds):
            start = clock.now()
            step(batch)
            times.append(clock.now() - start)
    return statistics.median(times[3:])


def script_table(rounds, sizes):
    seconds = {interface: [] for interface in INTERFACES}
    for ranks in sizes:
        with shardir.start(ranks, automatic=False):
            for interface, own in seconds.items():
                own.append(script_seconds(interface, ranks, rounds))
    rows = []
    for interface, own in seconds.items():
        slope, base = statistics.linear_regression(sizes, own)
        rows.append([interface, *(f"{1e3 * each:.1f} ms" for each in (*own, base + 64 * slope))])
    print_table(
        ["the script's CPU time a step", *(f"{n} ranks" for n in sizes), "64, projected"], rows
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["steps", "script"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve_laps()
    if arguments.only != "script":
        steps_table(arguments.rounds)
    if arguments.only != "steps":
        script_table(arguments.rounds, arguments.sizes)


if __name__ == "__main__":
    main()
