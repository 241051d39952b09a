"""Expert parallelism beside DDP, transformers' own, and a hand-written one, on CPU with one thread a rank.

torchrun --nproc-per-node 2 -m benchmarks.experts
"""

import argparse
import os
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.functional import grouped_mm, silu
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

from benchmarks import peers
from benchmarks.interfaces import parallelized
from benchmarks.models import EXPERTS, TOP, Workload, blocks
from benchmarks.race import print_table, race

WORKLOAD = Workload(
    "mixtral", width=256, hidden=256, heads=8, groups=4, vocabulary=4096, length=256
)


def ours(axis):
    return parallelized(WORKLOAD.model(), WORKLOAD.batch(), axis)


def transformers_ep():
    """Its all-to-all dispatch. Each rank gets its own rows, and FSDP2 shards the rest of the model."""
    ranks = dist.get_world_size()
    with tempfile.TemporaryDirectory() as folder, _as_rank_zero():
        WORKLOAD.model().save_pretrained(folder)
        config = DistributedConfig(ep_size=ranks, fsdp_size=ranks, ep_implementation="all_to_all")
        sharded = hf.MixtralForCausalLM.from_pretrained(folder, distributed_config=config)
    return peers.training_step(sharded.train(), own_rows=True)


@contextmanager
def _as_rank_zero():
    """transformers writes only on rank 0, and here each rank has a folder of its own."""
    with patch.object(hf.PreTrainedModel, "should_save_on_this_rank", lambda *_: True):
        yield


class SplitExperts(torch.nn.Module):
    """torchtitan's scheme: one exchange of counts, and an all-to-all each way around two grouped products."""

    def __init__(self, experts):
        super().__init__()
        self.ranks = dist.get_world_size()
        for name in ("gate_up_proj", "down_proj"):
            own = torch.nn.Parameter(
                getattr(experts, name).detach().chunk(self.ranks)[dist.get_rank()].clone()
            )
            own.register_hook(lambda grad: grad.div_(self.ranks))  # as DDP averages the others
            setattr(self, name, own)

    def forward(self, tokens, ids, weights):
        order = ids.flatten().argsort()
        counts = torch.bincount(ids.flatten(), minlength=EXPERTS)
        coming = torch.empty_like(counts)
        dist.all_to_all_single(coming, counts)
        sent, received = (x.view(self.ranks, -1).sum(1).tolist() for x in (counts, coming))
        regroup = (
            torch.arange(EXPERTS // self.ranks)
            .repeat(self.ranks)
            .repeat_interleave(coming)
            .argsort()
        )
        ends = coming.view(self.ranks, -1).sum(0).cumsum(0, dtype=torch.int32)

        rows = _exchanged(tokens.index_select(0, order // TOP), received, sent).index_select(
            0, regroup
        )
        gate, up = grouped_mm(rows, self.gate_up_proj.mT, offs=ends).chunk(2, -1)
        rows = grouped_mm(silu(gate) * up, self.down_proj.mT, offs=ends)
        rows = _exchanged(rows.index_select(0, regroup.argsort()), sent, received).index_select(
            0, order.argsort()
        )
        return (rows.view(len(tokens), TOP, -1) * weights.unsqueeze(-1)).sum(1)


def _exchanged(rows, incoming, outgoing):
    return all_to_all_single(rows.new_empty(sum(incoming), rows.shape[1]), rows, incoming, outgoing)


def handwritten_ep():
    mixtral = WORKLOAD.model()
    for block in blocks(mixtral):
        block.mlp.experts = SplitExperts(block.mlp.experts)
    split = [name for name, _ in mixtral.named_parameters() if ".experts." in name]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(mixtral, split)
    return peers.ddp(mixtral)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument(
        "--shared-memory",
        action="store_true",
        help="shardir's default on one node, in place of gloo",
    )
    arguments = parser.parse_args()
    os.environ["SHARDIR_SHARED_MEMORY"] = str(int(arguments.shared_memory))
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    others = {
        "DDP": peers.ddp(WORKLOAD.model()),
        "transformers' ep": transformers_ep(),
        "hand-written ep": handwritten_ep(),
    }
    seconds = race({"ep": ours("ep"), "dp": ours("dp"), **others}, WORKLOAD.batch, arguments.rounds)
    rows = [
        (
            f"{name} / {peer}",
            f"{1e3 * seconds[name]:.1f}",
            f"{1e3 * seconds[peer]:.1f}",
            f"{seconds[name] / seconds[peer]:.2f}",
        )
        for name, peer in [*(("ep", peer) for peer in others), ("dp", "DDP")]
    ]
    print_table([f"{EXPERTS} experts, top {TOP}", "ours, ms", "peer, ms", "time ratio"], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
