"""What test_ranks.py runs on each rank: `torchrun -m tests.gpu.scenarios SCENARIO DEVICE FOLDER [JSON]`."""

import json
import logging.handlers
import os
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch

from shardir import Mesh, ShardirError
from shardir.backend.compile import RankProgram
from tests.experts import Routed, routed
from tests.faults import fail_next_update
from tests.gpu.cases import Decoder, tokens
from tests.parity import (
    adamw,
    assert_close,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
)

RANK = int(os.environ.get("RANK", "0"))
DP = Mesh(dp=2)
ALIVE_AT_EXIT = []


class Spectral(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(6, 5, dtype=torch.cfloat))

    def forward(self, x):
        return (x * self.weight).abs().mean()


def whole_job(mesh, folder, **options):
    """Trains, takes a new shape, evaluates, and resumes from a checkpoint, all beside eager PyTorch on the CPU."""
    options |= {"plan": "megatron", "clip_grad_norm": 0.5}
    step, eager = (
        parallel_step(Decoder, tokens, mesh, adamw, **options),
        eager_step(Decoder, adamw, **options),
    )
    assert_same_steps(step, eager, tokens, range(4))
    assert_same_steps(step, eager, lambda: tuple(rows[:, :32] for rows in tokens()), [4])
    batch = seeded(tokens)
    assert_close(step.evaluate(batch), eager.model(*batch).detach())
    saving = step.save(folder / "checkpoint", extras=5, background=True)
    step(batch)
    saving.result()
    assert step.load(folder / "checkpoint") == 5
    assert_same_steps(step, eager, tokens, range(5, 7))
    step.save_pretrained(folder / "weights", max_shard_size=20_000)
    step.load(folder / "weights")
    assert_close(step.full_state_dict(), dict(eager.full_state_dict()))
    return step


def train(device, folder, axes, **options):
    ALIVE_AT_EXIT.append(whole_job(Mesh(**axes), folder, device=device, **options))


def experts(device, folder):
    """In fp32 the experts run one by one, and in bf16 through the grouped kernel. The loss takes a first pass."""
    assert_parity(Routed, routed(), Mesh(ep=2), microbatches=2, device=device)
    assert_parity(
        Routed, routed([0, 4]), Mesh(ep=2), precision="bf16", rtol=0.05, atol=0.02, device=device
    )


def complex_parameters(device, folder):
    assert_parity(Spectral, lambda: torch.randn(4, 6, 5), DP, zero=2, device=device)


def out_of_step(device, folder):
    step, eager = parallel_step(Decoder, tokens, DP, device=device), eager_step(Decoder)
    step.save(folder)
    with pytest.raises(ShardirError, match="rank 0 is in full_state_dict, rank 1 in step 1"):
        step(tokens()) if RANK else step.full_state_dict()
    step.load(folder)
    with pytest.raises(ShardirError, match=r"in step 1, batch\[0\] is"):
        step(tuple(rows[RANK:] for rows in tokens()))
    assert_same_steps(step, eager, tokens)


def no_host_sync(device, folder):
    step = parallel_step(Decoder, tokens, DP, adamw, zero=3, clip_grad_norm=0.5, device=device)
    batch = tuple(rows.to(device) for rows in seeded(tokens))
    step(batch)
    torch.cuda.set_sync_debug_mode("error")
    step(batch)
    torch.cuda.set_sync_debug_mode("default")


def failing_step(device):
    """A step whose next update raises on rank 1, while rank 0 waits for its parameters."""
    step = parallel_step(Decoder, tokens, DP, zero=1, device=device)
    float(step(seeded(tokens)))
    if RANK:
        fail_next_update(torch.OutOfMemoryError("no room"))
    return step


def crash(device, folder):
    step = failing_step(device)
    for _ in range(2):
        float(step(seeded(tokens)))


def caught_crash(device, folder):
    """Rank 1 stays alive, so that nothing but the runtime can wake rank 0."""
    step = failing_step(device)
    with pytest.raises(torch.OutOfMemoryError if RANK else ShardirError, match="no room"):
        for _ in range(2):
            float(step(seeded(tokens)))
    (folder / f"raised on {RANK}").touch()
    while not (folder / "raised on 0").exists():
        time.sleep(0.1)
    with pytest.raises(ShardirError, match=r"partly updated|state is lost"):
        step(seeded(tokens))


def failed_capture(device, folder):
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("shardir").addHandler(log)
    with (
        mock.patch.object(torch.cuda, "graph", side_effect=RuntimeError("no capture"))
        if RANK
        else nullcontext()
    ):
        assert_parity(Decoder, tokens, DP, steps=4, backend="cudagraphs", device=device)
    assert any("without CUDA graphs" in record.getMessage() for record in log.buffer)


def silent_replay(device, folder):
    step = parallel_step(Decoder, tokens, DP, backend="cudagraphs", timeout=30, device=device)
    for _ in range(3):
        float(step(seeded(tokens)))
    print("replaying", flush=True)
    with (
        mock.patch.object(RankProgram, "step", lambda *_: time.sleep(1000))
        if RANK
        else nullcontext()
    ):
        float(step(seeded(tokens)))


def restart(device, folder):
    step, eager = parallel_step(Decoder, tokens, DP, device=device), eager_step(Decoder)
    if not (folder / "checkpoint").exists():
        step(seeded(tokens))
        step.save(folder / "checkpoint")
        if RANK:
            os.kill(os.getpid(), signal.SIGKILL)
        step(seeded(tokens))
    step.load(folder / "checkpoint")
    eager(seeded(tokens))
    assert_same_steps(step, eager, tokens)


def one_gpu_for_all(device, folder):
    os.environ.pop("NCCL_HOSTID", None)
    with pytest.raises(ShardirError, match="rank 0 and rank 1 are on the same GPU"):
        parallel_step(Decoder, tokens, DP, device="cuda:0")


def own_device(kind):
    """NCCL refuses two ranks of one host on a GPU, so with too few GPUs each rank poses as a host of its own."""
    if kind == "cpu":
        return kind
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return f"cuda:{RANK % torch.cuda.device_count()}"


if __name__ == "__main__":
    scenario, kind, folder, options = [*sys.argv[1:], "{}"][:4]
    globals()[scenario](own_device(kind), Path(folder), **json.loads(options))
    print(f"passed on rank {RANK}", flush=True)
