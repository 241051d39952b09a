"""Step time and peak memory beside PyTorch's own parallelism, on CPU with gloo and one thread a rank.

torchrun --nproc-per-node 2 -m benchmarks.steps tiny small
"""

import argparse
from functools import partial

import torch
import torch.distributed as dist

from benchmarks import peers
from benchmarks.interfaces import parallelized
from benchmarks.models import WORKLOADS, blocks
from benchmarks.race import print_table, race, weighed

ROWS = [("dp", "DDP"), ("ZeRO 3", "FSDP2"), ("tp", "hand-written"), ("tp", "DTensor")]
PEERS = {
    "DDP": peers.ddp,
    "FSDP2": peers.fsdp2,
    "hand-written": peers.handwritten_tp,
    "DTensor": peers.dtensor_tp,
}
DEEPSPEED = {"ZeRO 1": 1, "ZeRO 3": 3}
OURS = {
    "dp": ("dp", {}),
    "ZeRO 1": ("dp", {"zero": 1}),
    "ZeRO 3": ("dp", {"zero": 3}),
    "tp": ("tp", {"plan": "megatron"}),
}


def ours(workload, name, recompute=False, **options):
    model, (axis, fixed) = workload.model(), OURS[name]
    if recompute:
        options["recompute"] = [
            f"{path}.*" for path, module in model.named_modules() if module is blocks(model)
        ]
    return parallelized(model, workload.batch(), axis, **fixed, **options)


def contenders(workload, rows, backend, recompute):
    """How to build each step that the rows compare."""
    makers = {"one device": lambda: peers.one_device(workload.model())}
    for name, peer in rows:
        makers[name] = partial(ours, workload, name, backend=backend)
        if peer in PEERS:
            makers[peer] = lambda peer=peer: PEERS[peer](
                workload.model(), compiled=backend == "inductor"
            )
        else:
            makers[peer] = lambda name=name: peers.deepspeed_zero(workload.model(), DEEPSPEED[name])
        if backend == "inductor":
            makers[f"{name}, eager"] = partial(ours, workload, name)
        if recompute and name == "ZeRO 3":
            makers[f"{name} with recompute"] = partial(ours, workload, name, recompute=True)
    return makers


def compare(label, arguments):
    workload, steps, mb = WORKLOADS[label], {}, {}
    rows = ROWS + [(name, f"DeepSpeed's {name}") for name in DEEPSPEED if arguments.deepspeed]
    rows = [
        row
        for row in rows
        if row[0] in arguments.only and (row[1], workload.architecture) != ("DTensor", "gpt2")
    ]
    weighing = arguments.memory and arguments.backend == "eager"
    for name, make in contenders(workload, rows, arguments.backend, weighing).items():
        steps[name], peak = weighed(make, workload.batch) if weighing else (make(), 0)
        mb[name] = peak / 1e6
    ms = {
        name: 1e3 * seconds
        for name, seconds in race(steps, workload.batch, arguments.rounds).items()
    }
    if weighing:
        rows += [(name, "FSDP2") for name in steps if name.endswith("recompute")]
    columns = {
        f"{label}, {arguments.backend} (one device: {ms['one device']:.1f} ms)": lambda a, b: (
            f"{a} / {b}"
        ),
        "ours, ms": lambda a, b: f"{ms[a]:.1f}",
        "peer, ms": lambda a, b: f"{ms[b]:.1f}",
        "time ratio": lambda a, b: f"{ms[a] / ms[b]:.2f}",
    }
    if arguments.backend == "inductor":
        columns["to our eager back end"] = lambda a, b: f"{ms[a] / ms[f'{a}, eager']:.2f}"
    if weighing:
        columns["ours, MB"], columns["peer, MB"] = (
            lambda a, b: f"{mb[a]:.1f}",
            lambda a, b: f"{mb[b]:.1f}",
        )
        columns["memory ratio"] = lambda a, b: f"{mb[a] / mb[b]:.2f}"
    print_table(list(columns), [[cell(*row) for cell in columns.values()] for row in rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--backend", choices=["eager", "inductor"], default="eager")
    parser.add_argument(
        "--only", nargs="+", choices=list(OURS), default=list(OURS), help="the rows to measure"
    )
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument(
        "--deepspeed", action="store_true", help="also race DeepSpeed, which must be installed"
    )
    parser.add_argument("--no-memory", dest="memory", action="store_false")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.backend == "inductor":
        torch._dynamo.config.recompile_limit = (
            64  # the peers share the model's code, and each compiles it anew
        )
    dist.init_process_group("gloo")
    for label in arguments.workloads:
        compare(label, arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
