"""A pipelined step beside torch.distributed.pipelining, with the same split and schedule.

torchrun --nproc-per-node=2 -m benchmarks.pipelines [WORKLOAD ...] [--rounds N] [--zero-bubble]
"""

import argparse
import dataclasses
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import shardir
from benchmarks.models import WORKLOADS
from benchmarks.peers import adamw
from benchmarks.race import peak_bytes, print_table, race

MICROBATCHES = 4
LOOP, V = [[0, 2], [1, 3]], [[0, 3], [1, 2]]
SCHEDULES = {
    "gpipe": (pipelining.ScheduleGPipe, [[0], [1]]),
    "1f1b": (pipelining.Schedule1F1B, [[0], [1]]),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, LOOP),
}
"""The peer's class, and the stages of each rank."""
ZERO_BUBBLE = {
    "InterleavedZeroBubble, 2 stages": (pipelining.ScheduleInterleavedZeroBubble, [[0], [1]]),
    "InterleavedZeroBubble, 4 stages": (pipelining.ScheduleInterleavedZeroBubble, LOOP),
    "ZBVZeroBubble": (pipelining.ScheduleZBVZeroBubble, V),
    "DualPipeV": (pipelining.ScheduleDualPipeV, V),
}
"""The peer's schedules that split the backward pass."""


class Stage(nn.Module):
    """A part of a Llama, cut by hand."""

    def __init__(self, model, index, stages):
        super().__init__()
        inner, depth = model.model, len(model.model.layers) // stages
        self.entry = inner.embed_tokens if index == 0 else nn.Identity()
        self.layers, self.rotary = (
            inner.layers[index * depth : (index + 1) * depth],
            inner.rotary_emb,
        )
        self.exit = (
            nn.Sequential(inner.norm, model.lm_head) if index == stages - 1 else nn.Identity()
        )

    def forward(self, x):
        x = self.entry(x)
        tables = self.rotary(x, torch.arange(x.shape[1])[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=tables)
        return self.exit(x)


def next_token_loss(logits, labels):
    targets = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def peer(workload, kind, placement):
    model, own, count = workload.model(), placement[dist.get_rank()], sum(map(len, placement))
    parts = nn.ModuleList(Stage(model, index, count) for index in own)
    stages = [
        pipelining.PipelineStage(p, i, count, torch.device("cpu"))
        for i, p in zip(own, parts, strict=True)
    ]
    takes_one = issubclass(kind, pipelining.schedules.PipelineScheduleSingle)
    schedule = kind(stages[0] if takes_one else stages, MICROBATCHES, loss_fn=next_token_loss)
    optimizer = adamw(parts)

    def step(batch):
        losses, inputs = [], [batch["input_ids"]] if 0 in own else []
        ending = dict(target=batch["labels"], losses=losses) if count - 1 in own else {}
        schedule.step(*inputs, **ending, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return (
            2 * sum(loss.item() for loss in losses) / MICROBATCHES
        )  # the race takes the mean over both ranks

    return step


def ours(workload, name, count=2, microbatches=MICROBATCHES):
    model, depth = workload.model(), workload.layers // count
    stages = [f"model.layers.{index}" for index in range(depth, workload.layers, depth)]
    options = dict(microbatches=microbatches, stages=stages, schedule=name, device="cpu")
    return shardir.parallelize(
        model, workload.batch(), shardir.Mesh(pp=2), optimizer=adamw(model), **options
    )


def compare(label, rounds):
    workload = dataclasses.replace(WORKLOADS[label], rows=2 * MICROBATCHES)
    for name, (kind, placement) in SCHEDULES.items():
        count = sum(map(len, placement))
        makers = {
            "ours": partial(ours, workload, name, count),
            "peer": partial(peer, workload, kind, placement),
        }
        seconds = race({key: make() for key, make in makers.items()}, workload.batch, rounds)
        peaks = {key: peak_bytes(make, workload.batch) for key, make in makers.items()}
        ratios = (f"{figures['ours'] / figures['peer']:.2f}" for figures in (seconds, peaks))
        yield label, name, f"{seconds['ours'] * 1e3:.1f}", f"{seconds['peer'] * 1e3:.1f}", *ratios


def zero_bubble(label, rounds):
    """The time and the peak memory of `schedule="zero-bubble"` on two stages, over those of each other step."""
    workload = dataclasses.replace(WORKLOADS[label], rows=2 * MICROBATCHES)
    makers = {
        "our zero-bubble": partial(ours, workload, "zero-bubble"),
        "our 1f1b": partial(ours, workload, "1f1b"),
    }
    makers["our zero-bubble, 4 stages"] = partial(ours, workload, "zero-bubble", 4)
    makers |= {
        f"torch's {name}": partial(peer, workload, *entry) for name, entry in ZERO_BUBBLE.items()
    }
    seconds = race({name: make() for name, make in makers.items()}, workload.batch, rounds)
    peaks = {name: peak_bytes(make, workload.batch) for name, make in makers.items()}
    for name in makers:
        ratios = (
            f"{figures['our zero-bubble'] / figures[name]:.2f}" for figures in (seconds, peaks)
        )
        yield label, name, f"{seconds[name] * 1e3:.1f}", *ratios


def growth(label, name):
    """Peak memory as microbatches of one size are added."""
    for count in (2, 4, 8):
        workload = dataclasses.replace(WORKLOADS[label], rows=2 * count)
        yield f"{peak_bytes(partial(ours, workload, name, microbatches=count), workload.batch) / 2**20:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["tiny", "small"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--zero-bubble", action="store_true", help="print only the table of zero-bubble schedules"
    )
    args = parser.parse_args()
    dist.init_process_group("gloo")
    rows = [row for label in args.workloads for row in zero_bubble(label, args.rounds)]
    print_table(("model", "step", "ms", "zero-bubble's time over it", "peak memory over it"), rows)
    if not args.zero_bubble:
        rows = [row for label in args.workloads for row in compare(label, args.rounds)]
        print_table(
            ("model", "schedule", "ours (ms)", "torch (ms)", "time ratio", "peak memory ratio"),
            rows,
        )
        rows = [
            (name, *growth(args.workloads[-1], name)) for name in ("1f1b", "zero-bubble", "gpipe")
        ]
        print_table((f"peak MiB, {args.workloads[-1]}", "2 microbatches", "4", "8"), rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
