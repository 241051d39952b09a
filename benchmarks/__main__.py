"""Runs every CPU benchmark and prints the tables of docs/performance.md. Use a quiet machine with two free cores.

python -m benchmarks [NAME ...]
"""

import os
import subprocess
import sys

TORCHRUN = [
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
    "-m",
]
COMMANDS = {
    "steps": [*TORCHRUN, "benchmarks.steps", "tiny", "small", "gpt2"],
    "large": [*TORCHRUN, "benchmarks.steps", "large", "--rounds=9"],
    "inductor": [*TORCHRUN, "benchmarks.steps", "tiny", "small", "--backend=inductor"],
    "pipelines": [*TORCHRUN, "benchmarks.pipelines", "tiny", "small"],
    "lengths": [*TORCHRUN, "benchmarks.lengths", "small"],
    "long_context": [*TORCHRUN, "benchmarks.long_context"],
    "experts": [*TORCHRUN, "benchmarks.experts"],
    "in_step": [*TORCHRUN, "benchmarks.in_step", "tiny", "small"],
    "own_loop": [*TORCHRUN, "benchmarks.own_loop"],
    "guards": ["benchmarks.guards"],
    "checkpoints": [*TORCHRUN, "benchmarks.checkpoints"],
    "startup": [*TORCHRUN, "benchmarks.startup"],
    "tiles": [*TORCHRUN, "benchmarks.tiles"],
    "limits": [*TORCHRUN, "benchmarks.limits"],
    "predictions": [*TORCHRUN, "benchmarks.predictions"],
    "planning": ["benchmarks.planning"],
    "deepseek": ["benchmarks.deepseek"],
    "compile": ["benchmarks.compile_time"],
}


def main(names):
    if unknown := [name for name in names if name not in COMMANDS]:
        raise SystemExit(
            f"{__doc__}\nunknown benchmark {unknown[0]!r}; the choices are {', '.join(COMMANDS)}"
        )
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    failed = [
        n
        for n in names or COMMANDS
        if subprocess.call([sys.executable, "-m", *COMMANDS[n]], env=environment)
    ]
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
