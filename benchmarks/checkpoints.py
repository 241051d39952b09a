"""Saving and loading beside plain `torch.distributed.checkpoint`, on the same ZeRO-3 state with AdamW's moments.

torchrun --nproc-per-node 2 -m benchmarks.checkpoints [WORKLOAD] [ROUNDS]
"""

import os
import random
import shutil
import statistics
import sys
import tempfile
import time
import zlib
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardir
from benchmarks.models import WORKLOADS
from benchmarks.race import over_ranks, print_table

NO_CHECKSUMS = (zlib, "crc32", lambda *_: 0)
NO_SYNCING = (os, "fsync", lambda _: None)


def as_dtensors(weights):
    """The same entries as FSDP2 would hold them."""
    mesh, state = init_device_mesh("cpu", (dist.get_world_size(),)), {}
    for name, whole in weights.items():
        for key in (name, f"{name}.exp_avg", f"{name}.exp_avg_sq"):
            state[key] = distribute_tensor(whole, mesh, [Shard(0)]).clone()
        state[f"{name}.step"] = distribute_tensor(torch.ones(()), mesh, [Replicate()])
    return state


def timed(action, without):
    with ExitStack() as stack:
        for patch in without:
            stack.enter_context(mock.patch.object(*patch))
        dist.barrier()
        start = time.perf_counter()
        action()
        return over_ranks(time.perf_counter() - start, dist.ReduceOp.MAX)


def main(name="large", rounds=7):
    workload = WORKLOADS[name]
    model = workload.model()
    mesh, optimizer = (
        shardir.Mesh(dp=int(os.environ["WORLD_SIZE"])),
        torch.optim.AdamW(model.parameters()),
    )
    step = shardir.parallelize(
        model, workload.batch(), mesh, optimizer=optimizer, plan="megatron", zero=3
    )
    state = as_dtensors(step.full_state_dict())
    folders = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folders)
    path = Path(folders[0]) / "checkpoint"
    contenders = {
        "ours": (lambda: step.save(path), lambda: step.load(path)),
        "torch": (
            lambda: dcp.save(state, checkpoint_id=path),
            lambda: dcp.load(state, checkpoint_id=path),
        ),
    }
    modes = {
        "neither": (NO_CHECKSUMS, NO_SYNCING),
        "checksums": (NO_SYNCING,),
        "checksums and syncing": (),
    }
    seconds = {}
    for turn in range(int(rounds)):
        cases = [(mode, who) for mode in modes for who in contenders]
        for mode, who in random.Random(turn).sample(cases, len(cases)):
            for verb, action in zip(("save", "load"), contenders[who], strict=True):
                seconds.setdefault((verb, mode, who), []).append(timed(action, modes[mode]))
            if dist.get_rank() == 0:
                shutil.rmtree(path)
    size = sum(tensor.numel() * 4 for tensor in state.values())
    rows = []
    for verb, mode in [
        *(("save", mode) for mode in modes),
        ("load", "neither"),
        ("load", "checksums"),
    ]:
        ours, theirs = (statistics.median(seconds[verb, mode, who]) for who in contenders)
        rows.append([verb, mode, f"{ours:.3f} s", f"{theirs:.3f} s", f"{ours / theirs:.2f}"])
    print_table([f"{size / 1e6:.0f} MB", "with", "ours", "torch (never checksums)", "ratio"], rows)
    if dist.get_rank() == 0:
        shutil.rmtree(path.parent)


if __name__ == "__main__":
    main(*sys.argv[1:])
