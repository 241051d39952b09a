"""Training that carries on by itself after a crash or a pre-emption.

torchrun --nproc-per-node 2 --max-restarts 1 examples/resume.py --crash-at 25

The last rank kills itself in step 25, torchrun starts both again, and they end with the loss of a run that never
crashed. With --preempt it gets SIGTERM instead: all ranks save and exit, and no step is lost. Run it again with
more --steps, on any number of processes, to train on from there.
"""

import argparse
import os
import signal
import sys
import threading
from pathlib import Path

import torch
from torch import nn

import shardir

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 2))
say = print if RANK == 0 else lambda *_, **__: None


def batch_at(number):
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(number))
    return x, x.sin().sum(1, keepdim=True)


def loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument(
        "--crash-at", type=int, help="the step in which the first attempt loses a rank"
    )
    parser.add_argument(
        "--preempt", action="store_true", help="warn that rank with SIGTERM, and do not kill it"
    )
    args = parser.parse_args()
    crashes = RANK == RANKS - 1 and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    mesh = shardir.Mesh(dp=RANKS)
    step = shardir.parallelize(
        model, batch_at(0), mesh, optimizer=optimizer, loss=loss, zero=1, timeout=60
    )

    done = 0
    if (args.checkpoint / ".metadata").exists():  # a save makes this file last, in one atomic step
        extras = step.load(args.checkpoint)
        scheduler.load_state_dict(extras["scheduler"])
        done = extras["done"]
        say(f"resuming after step {done}", flush=True)

    preempted = threading.Event()
    signal.signal(
        signal.SIGTERM, lambda *_: preempted.set()
    )  # shardir runs it on every rank in the same step
    for number in range(done + 1, args.steps + 1):
        if crashes and number == args.crash_at:
            os.kill(os.getpid(), signal.SIGTERM if args.preempt else signal.SIGKILL)
        value = step(batch_at(number))
        scheduler.step()
        stops = preempted.is_set()
        if number % 10 == 0 or stops:
            step.save(args.checkpoint, extras={"scheduler": scheduler.state_dict(), "done": number})
            say(f"step {number}: loss {value.item():.9f}, saved", flush=True)
        if stops:
            sys.exit(1)  # torchrun restarts only a job that has failed


if __name__ == "__main__":
    main()
