"""The mesh and the plan that shardir chooses when `mesh` is left out, against plans that are given by hand.

torchrun --nproc-per-node 2 -m benchmarks.choices [MODEL ...] [--rounds N]

It chooses twice: for the devices as it finds them, and for a calibration. All steps then take turns.
"""

import argparse

import torch
import torch.distributed as dist

import shardir
from benchmarks.predictions import MODELS, PLANS
from benchmarks.race import print_table, race
from shardir.dialects.settings import options_of
from shardir.tools.calibrate import measure


def step_of(workload, mesh, **options):
    model = workload.model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return shardir.parallelize(model, workload.batch(), mesh, optimizer=optimizer, **options)


def compare(name, calibration, rounds):
    """Yields a row for each way to describe the hardware."""
    workload = MODELS[name]
    clusters = {"as found": None, "calibrated": calibration}
    chosen = {key: step_of(workload, None, cluster=cluster) for key, cluster in clusters.items()}
    by_hand = {
        plan: step_of(workload, shardir.Mesh(**axes), cluster=calibration, **options)
        for plan, (axes, options) in PLANS.items()
    }
    seconds = race(by_hand | chosen, workload.batch, rounds)
    fastest = min(by_hand, key=seconds.get)
    for key, step in chosen.items():
        program = step.program
        choice = f"{program.mesh.notation}, zero = {options_of(program.module).zero or 0}"
        times = f"{seconds[key] * 1e3:.1f}", f"{seconds[fastest] * 1e3:.1f}"
        yield name, key, choice, fastest, *times, f"{seconds[key] / seconds[fastest]:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=30)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    calibration = measure()
    rows = [
        row for name in flags.models or MODELS for row in compare(name, calibration, flags.rounds)
    ]
    fastest = f"fastest of {len(PLANS)}"
    print_table(
        ("model", "hardware", "chosen", fastest, "chosen, ms", "fastest, ms", "ratio"), rows
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
