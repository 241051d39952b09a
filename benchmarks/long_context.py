"""One sequence of 8,192 tokens: the time of each method over `cp`, and what masks cost.

torchrun --nproc-per-node 2 -m benchmarks.long_context [--only methods masks memory]
"""

import argparse
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

import shardir
from benchmarks import peers
from benchmarks.interfaces import parallelized
from benchmarks.models import Workload
from benchmarks.race import print_table, race, weighed
from shardir.passes.cost import estimate

LONG = Workload("llama", 128, 352, 4, 2, 512, length=8192, layers=2, rows=1)
MASKS = {
    "none": {},
    "padding": {"attention_mask": torch.ones(1, LONG.length, dtype=torch.long)},
    "8 packed documents": {"position_ids": torch.arange(LONG.length)[None] % (LONG.length // 8)},
}


def ours(axis, batch, **options):
    """On the axis `copy`, which has no role, each rank runs the whole step."""
    return parallelized(LONG.model(), batch, axis, plan={}, **options)


def methods(rounds):
    steps = {
        "eager PyTorch, one device": peers.one_device(LONG.model()),
        "ours, one device": ours("copy", LONG.batch()),
    }
    for method in (None, "ring", "ulysses", "gather"):
        steps[f"cp, {method or 'unset'}"] = ours("cp", LONG.batch(), context_parallel=method)
    seconds = race(steps, LONG.batch, rounds)
    eager, alone = list(seconds.values())[:2]
    rows = [
        [name, f"{time:.2f}", f"{time / eager:.2f}", f"{time / alone:.2f}"]
        for name, time in seconds.items()
    ]
    print_table(["Step", "Seconds", "Over eager PyTorch", "Over ours on one device"], rows)


def masks(rounds):
    def batch(extras, seed=0):
        return LONG.batch(seed) | extras

    rows = []
    for name, extras in MASKS.items():
        makers = {
            "ours": partial(ours, "copy", batch(extras)),
            "eager": lambda: peers.one_device(LONG.model()),
        }
        steps, peaks = zip(
            *(weighed(make, partial(batch, extras)) for make in makers.values()), strict=True
        )
        seconds = race(dict(zip(makers, steps, strict=True)), partial(batch, extras), rounds)
        rows.append(
            [
                name,
                *(f"{peak / 1e6:.0f}" for peak in peaks),
                *(f"{time:.2f}" for time in seconds.values()),
            ]
        )
    print_table(["Mask, on one device", "Ours, MB", "Eager, MB", "Ours, s", "Eager, s"], rows)


def memory(_):
    """Predicted, so it runs nothing."""
    workload, peaks = replace(LONG, length=131072), {}
    for ranks in (1, 2, 4, 8, 16):
        model, mesh = workload.model(), shardir.Mesh(cp=ranks)
        optimizer = torch.optim.AdamW(model.parameters())
        program = shardir.export(
            model, workload.batch(), mesh, optimizer=optimizer, context_parallel="ring"
        )
        peaks[ranks] = estimate(
            shardir.PassManager.parse("auto-parallel").run(program).module
        ).memory["activations"]
    rows = [
        [ranks, f"{peak / 1e6:.0f}", f"{peak * ranks / peaks[1]:.2f}"]
        for ranks, peak in peaks.items()
    ]
    print_table(["cp, with the ring", "Activations, MB", "Over an even share"], rows)


TABLES = {table.__name__: table for table in (methods, masks, memory)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for name in arguments.only:
        TABLES[name](arguments.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
