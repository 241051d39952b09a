"""CPU seconds from Llama-3-8B to a rank's finished graph, with `auto-parallel{zero=1}` for dp=8 x tp=8, beside JAX.

python -m benchmarks.compile_time

Each figure is the median over fresh processes, which take turns. Imports and building the model do not count.
"""

import argparse
import importlib
import importlib.util
import resource
import statistics
import subprocess
import sys
import time

from benchmarks.race import print_table


def compile_once(plan, layers):
    """Prints the seconds of the export, of the passes and of one rank's graph, and the growth of the peak in MB."""
    import torch

    import shardir
    from benchmarks.models import llama3_8b
    from shardir.backend.compile import compile_rank
    from shardir.backend.env import Env
    from shardir.comm.world import connect

    importlib.import_module("shardir.api.export")  # it loads lazily, and must not be timed
    workload, mesh = llama3_8b(layers), shardir.Mesh(dp=8, tp=8)
    model, batch = workload.skeleton(), workload.batch()
    optimizer, passes = (
        torch.optim.AdamW(model.parameters()),
        shardir.PassManager.parse("auto-parallel{zero=1}"),
    )
    env = Env(torch.device("cpu"), comm=connect(mesh, "cpu").comm(0))
    memory, start = _peak_mb(), time.process_time()
    program = shardir.export(model, batch, mesh, optimizer=optimizer, plan=plan, precision="bf16")
    exported = time.process_time()
    passes.run(program)
    done, memory = time.process_time(), _peak_mb() - memory
    compile_rank(program.module, 0, env)
    print(exported - start, done - exported, time.process_time() - done, memory)


def _peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _figures(*command):
    output = subprocess.run(
        [sys.executable, "-m", *map(str, command)], capture_output=True, text=True
    )
    if output.returncode:
        raise SystemExit(output.stderr)
    return [float(word) for word in output.stdout.splitlines()[-1].split()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--once", nargs=2, metavar=("PLAN", "LAYERS"), help="measure one case in this process"
    )
    arguments = parser.parse_args()
    if arguments.once:
        return compile_once(arguments.once[0], int(arguments.once[1]))
    if importlib.util.find_spec("jax") is None:
        raise SystemExit("this benchmark needs JAX: pip install jax")
    cases = [("megatron", 32), ("auto", 32), ("megatron", 8), ("megatron", 80)]
    commands = [
        ["benchmarks.jax_llama"],
        *(["benchmarks.compile_time", "--once", *case] for case in cases),
    ]
    rounds = [[_figures(*command) for command in commands] for _ in range(arguments.rounds)]
    (jax,), *ours = (
        [statistics.median(x) for x in zip(*runs, strict=True)]
        for runs in zip(*rounds, strict=True)
    )
    header = [
        f"plan (JAX, 32 layers: {jax:.1f} s)",
        "layers",
        "export, s",
        "passes, s",
        "a rank's graph, s",
    ]
    header += ["all, s", "to JAX", "MB"]
    rows = []
    for (plan, layers), (*parts, mb) in zip(cases, ours, strict=True):
        seconds = [f"{part:.1f}" for part in (*parts, sum(parts))]
        rows.append(
            [plan, layers, *seconds, f"{sum(parts) / jax:.2f}" * (layers == 32), f"{mb:.0f}"]
        )
    print_table(header, rows)


if __name__ == "__main__":
    main()
