"""The cost model against real runs: bytes sent, peak memory, step time, and how good its choice of plan is.

torchrun --nproc-per-node 2 -m benchmarks.predictions [MODEL ...] [--rounds N]
"""

import argparse
from functools import partial

import torch
import torch.distributed as dist

import shardir
from benchmarks.models import WORKLOADS, Workload
from benchmarks.race import over_ranks, peak_bytes, print_table, race
from shardir.passes.cost import estimate
from shardir.tools.calibrate import measure

MODELS = {
    "tiny": WORKLOADS["tiny"],
    "small": WORKLOADS["small"],
    "gpt2": WORKLOADS["gpt2"],
    "wide": Workload(
        "llama", 512, 2048, 8, 4, 4096, length=16, layers=2, rows=2
    ),  # few tokens for its weights
}
PLANS = {
    "tp, auto": (dict(tp=2), dict(plan="auto")),
    "tp, megatron": (dict(tp=2), dict(plan="megatron")),
    "tp, sequence": (dict(tp=2), dict(plan="megatron", sequence_parallel=True)),
    "tp, replicated": (dict(tp=2), dict(plan={})),
    "dp, auto": (dict(dp=2), dict(plan="auto")),
    "dp, ZeRO 1": (dict(dp=2), dict(plan={}, zero=1)),
    "dp, ZeRO 3": (dict(dp=2), dict(plan={}, zero=3)),
    "pp, 1F1B": (dict(pp=2), dict(plan={}, microbatches=2)),
}


def compiled(model, workload, plan, cluster):
    axes, options = PLANS[plan]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    program = shardir.export(
        model,
        workload.batch(),
        shardir.Mesh(**axes),
        optimizer=optimizer,
        cluster=cluster,
        **options,
    )
    return shardir.PassManager.parse("auto-parallel").run(program)


def bytes_sent(step, batch):
    comm = step._session.world.comm(dist.get_rank())
    before = comm.sent
    step(batch)
    return comm.sent - before


def compare(name, cluster, rounds):
    """The rows of both tables, for one model."""
    workload, steps = MODELS[name], {}
    model = workload.model()
    programs = {plan: compiled(model, workload, plan, cluster) for plan in PLANS}

    def start(plan):
        return steps.setdefault(plan, shardir.Step(programs[plan], state=model.state_dict()))

    peaks = {plan: peak_bytes(partial(start, plan), workload.batch) for plan in PLANS}
    cluster = measure()  # again, right before the race, since a shared machine's speed drifts
    costs = {plan: estimate(step.program.module, cluster) for plan, step in steps.items()}
    seconds, rows = race(steps, workload.batch, rounds), []
    for plan, cost in costs.items():
        sent = bytes_sent(steps[plan], workload.batch())
        error = over_ranks(abs(cost.bytes_sent(dist.get_rank()) - sent), dist.ReduceOp.MAX)
        memory = f"{peaks[plan] / 1e6:.1f}", f"{cost.peak_bytes / peaks[plan] - 1:+.1%}"
        time = f"{seconds[plan] * 1e3:.1f}", f"{cost.seconds / seconds[plan] - 1:+.0%}"
        rows.append((name, plan, f"{sent:.0f}", f"{error:.0f}", *memory, *time))
    on_tp = [plan for plan in PLANS if plan.startswith("tp")]
    contests = {
        "tp=2": ("tp, auto", on_tp),
        "any mesh": (min(costs, key=lambda plan: costs[plan].seconds), PLANS),
    }
    choices = []
    for among, (chosen, plans) in contests.items():
        fastest = min(plans, key=seconds.get)
        choices.append((name, among, chosen, fastest, f"{seconds[chosen] / seconds[fastest]:.2f}"))
    return rows, choices


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=15)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    cluster = measure()
    results = [compare(name, cluster, flags.rounds) for name in flags.models or MODELS]
    header = ("model", "plan", "bytes sent", "error", "peak MB", "error", "ms a step", "error")
    print_table(header, [row for rows, _ in results for row in rows])
    print_table(
        ("model", "among", "chosen", "fastest", "chosen / fastest"),
        [r for _, rows in results for r in rows],
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
