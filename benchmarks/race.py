"""Timing and weighing steps on the ranks of a gloo process group."""

import gc
import math
import random
import statistics
import tempfile
import time
import weakref
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WARM_UP = 3
TOLERANCE = 2e-4
"""How far the contenders' losses may be apart in fp32, as a share."""


class Took(NamedTuple):
    """The seconds of one step, on the rank that took the most."""

    wall: float
    cpu: float
    """The process's CPU time, which other work on the machine disturbs less. It leaves out waits."""


class Stopwatch:
    """Starts on all ranks at once."""

    def __init__(self):
        if dist.is_initialized():
            dist.barrier()
        self._wall = time.perf_counter()
        self._cpu = time.process_time()

    def stop(self):
        seconds = (time.perf_counter() - self._wall, time.process_time() - self._cpu)
        return Took(*(over_ranks(each, dist.ReduceOp.MAX) for each in seconds))


def median(times):
    return Took(*map(statistics.median, zip(*times, strict=True)))


def race(steps, make_batch, rounds):
    """Each step's median seconds on the slowest rank."""
    return {name: median(times).wall for name, times in laps(steps, make_batch, rounds).items()}


def laps(steps, make_batch, rounds, warm_up=WARM_UP, tolerance=TOLERANCE):
    """What each step took in each round after the warm-up. A round runs every step once, in a new order.

    All train on the same batches, and their losses (the mean over the ranks) must agree in every round.
    """
    times = {name: [] for name in steps}
    for turn in range(warm_up + rounds):
        batch, losses = make_batch(turn), {}
        for name in random.Random(turn).sample(list(steps), len(steps)):
            stopwatch = Stopwatch()
            loss = float(steps[name](batch))
            times[name].append(stopwatch.stop())
            losses[name] = mean_over_ranks(loss)
        least = min(losses.values())
        if not all(math.isclose(loss, least, rel_tol=tolerance) for loss in losses.values()):
            raise SystemExit(f"the losses differ in round {turn}: {losses}")
    return {name: each[warm_up:] for name, each in times.items()}


def weighed(make_step, make_batch):
    """A step that has run three times, and the most tensor memory that any rank held in the third.

    That counts weights, optimizer state and buckets, but not the caller's batch, nor what a kernel allocates and frees
    within itself.
    """
    batches = [make_batch(turn) for turn in range(WARM_UP)]
    older = _storages()
    step = make_step()
    with _Scale(storage for key, storage in _storages().items() if key not in older) as scale:
        for batch in batches:
            scale.peak = 0
            step(batch)
    return step, over_ranks(scale.peak, dist.ReduceOp.MAX)


def peak_bytes(make_step, make_batch):
    return weighed(make_step, make_batch)[1]


def _storages():
    gc.collect()
    storages = (x.untyped_storage() for x in gc.get_objects() if _is_plain(x))
    return {id(storage): storage for storage in storages}


def _is_plain(x):
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu and torch._C._has_storage(x)


def _own_bytes(storage):
    """Every rank maps the shared memory of all, which is the only storage here that torch did not allocate."""
    return storage.nbytes() if storage.resizable() else storage.nbytes() // dist.get_world_size()


class _Scale(TorchDispatchMode):
    """Adds up the live storages after each op. The profiler would miss those that gloo's threads free."""

    def __init__(self, storages):
        super().__init__()
        self.live, self.peak = (
            weakref.WeakValueDictionary({id(storage): storage for storage in storages}),
            0,
        )

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # a DTensor's own ops come back here
        results = kernel(*args, **(kwargs or {}))
        if not kernel.is_view:
            storages = [x.untyped_storage() for x in tree_leaves(results) if _is_plain(x)]
            self.live.update({id(storage): storage for storage in storages})
            self.peak = max(self.peak, sum(map(_own_bytes, self.live.values())))
        return results


def over_ranks(number, reduction):
    if not dist.is_initialized():
        return number
    tensor = torch.tensor(number, dtype=torch.float64)
    dist.all_reduce(tensor, reduction)
    return tensor.item()


def mean_over_ranks(number):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return over_ranks(number, dist.ReduceOp.SUM) / ranks


@contextmanager
def shared_folder():
    """A temporary folder that is the same on all ranks."""
    with tempfile.TemporaryDirectory() as own:
        names = [own]
        dist.broadcast_object_list(names)
        yield Path(names[0])
        dist.barrier()


def print_table(header, rows):
    """As Markdown, from rank 0."""
    _print("")
    for row in (header, ["---"] * len(header), *rows):
        print_row(row)


def print_row(row):
    _print("| " + " | ".join(map(str, row)) + " |")


def _print(line):
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(line, flush=True)
