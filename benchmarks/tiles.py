"""A small Llama with a large vocabulary under `memory_limit`, beside DDP and beside torch's chunked loss.

torchrun --nproc-per-node 2 -m benchmarks.tiles [--rounds N]
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers.modeling_outputs import CausalLMOutput

from benchmarks import peers
from benchmarks.models import Workload
from benchmarks.race import print_table, race, weighed
from benchmarks.steps import ours

WORKLOAD = Workload("llama", 128, 352, 4, 4, 32768, length=1024, layers=2, rows=4)
LIMIT = "250MB"


class ChunkedLoss(torch.nn.Module):
    """The model with its head and loss swapped by hand for `linear_cross_entropy`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        hidden = self.model.model(input_ids).last_hidden_state.flatten(0, 1)
        targets = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
        options = torch.nn.LinearCrossEntropyOptions()
        return CausalLMOutput(
            F.linear_cross_entropy(hidden, self.model.lm_head.weight, targets, options=options)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    makers = {
        f"memory_limit={LIMIT}": lambda: ours(WORKLOAD, "dp", memory_limit=LIMIT),
        "DDP": lambda: peers.ddp(WORKLOAD.model()),
        "DDP with linear_cross_entropy": lambda: peers.ddp(ChunkedLoss(WORKLOAD.model())),
    }
    steps, peaks = {}, {}
    for name, make in makers.items():
        steps[name], peaks[name] = weighed(make, WORKLOAD.batch)
    seconds = race(steps, WORKLOAD.batch, rounds)
    # Activations are all but the weights, their gradients and AdamW's two moments.
    state = 4 * sum(parameter.nbytes for parameter in WORKLOAD.model().parameters())
    figures = {
        name: (peaks[name] / 1e6, (peaks[name] - state) / 1e6, seconds[name] * 1e3)
        for name in makers
    }
    own = next(iter(figures.values()))
    rows = [
        (name, *(f"{x:.0f} ({mine / x:.2f})" for x, mine in zip(row, own, strict=True)))
        for name, row in figures.items()
    ]
    print_table(("with ours over it", "peak, MB", "activations, MB", "ms a step"), rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
