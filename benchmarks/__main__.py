"""Runs every CPU benchmark and prints the tables of docs/performance.md. Use a quiet machine with two free cores.

python -m benchmarks [NAME ...] [--OPTION ...]

The options go to the benchmarks, as in `python -m benchmarks real_batches --seed 7 --only chat`.
"""

import os
import subprocess
import sys
from itertools import takewhile

TORCHRUN = [
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
    "-m",
]
COMMANDS = {
    "real_steps": [*TORCHRUN, "benchmarks.real_batches.steps"],
    "real_trainers": ["benchmarks.real_batches.trainers"],
    "features": [*TORCHRUN, "benchmarks.features"],
    "steps": [*TORCHRUN, "benchmarks.steps", "tiny", "small", "gpt2"],
    "large": [*TORCHRUN, "benchmarks.steps", "large", "--rounds=9"],
    "inductor": [*TORCHRUN, "benchmarks.steps", "tiny", "small", "--backend=inductor"],
    "pipelines": [*TORCHRUN, "benchmarks.pipelines", "tiny", "small"],
    "lengths": [*TORCHRUN, "benchmarks.lengths", "small"],
    "long_context": [*TORCHRUN, "benchmarks.long_context"],
    "experts": [*TORCHRUN, "benchmarks.experts"],
    "in_step": [*TORCHRUN, "benchmarks.in_step", "tiny", "small"],
    "own_loop": [*TORCHRUN, "benchmarks.own_loop"],
    "workers": ["benchmarks.workers"],
    "guards": ["benchmarks.guards"],
    "checkpoints": [*TORCHRUN, "benchmarks.checkpoints"],
    "startup": [*TORCHRUN, "benchmarks.startup"],
    "tiles": [*TORCHRUN, "benchmarks.tiles"],
    "limits": [*TORCHRUN, "benchmarks.limits"],
    "predictions": [*TORCHRUN, "benchmarks.predictions"],
    "choices": [*TORCHRUN, "benchmarks.choices"],
    "searches": ["benchmarks.searches"],
    "first_step": ["benchmarks.first_step"],
    "planning": ["benchmarks.planning"],
    "qlora_plan": ["benchmarks.qlora_plan"],
    "deepseek": ["benchmarks.deepseek"],
    "compile": ["benchmarks.compile_time"],
}
GROUPS = {"real_batches": ["real_steps", "real_trainers"]}


def main(words):
    names = list(takewhile(lambda word: not word.startswith("-"), words))
    options = words[len(names) :]
    choices = [*GROUPS, *COMMANDS]
    if unknown := [name for name in names if name not in choices]:
        raise SystemExit(
            f"{__doc__}\nunknown benchmark {unknown[0]!r}; the choices are {', '.join(choices)}"
        )
    if options and not names:
        raise SystemExit(f"{__doc__}\nname the benchmark that {options[0]} is for")
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    chosen = [member for name in names for member in GROUPS.get(name, [name])]
    failed = [
        name
        for name in chosen or COMMANDS
        if subprocess.call([sys.executable, "-m", *COMMANDS[name], *options], env=environment)
    ]
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
