"""Ranks as forked processes, which start at once. The parent must be a script that has started no threads."""

import os
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist


def on_ranks(work, count=2, timeout=120):
    """Runs `work(rank)` over gloo, and gives each rank's exit code: 0, 1 for a failure, or minus a signal."""
    with tempfile.TemporaryDirectory() as folder:
        children = [os.fork() or _live(work, rank, count, Path(folder), timeout) for rank in range(count)]
        return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


def _live(work, rank, count, folder, timeout):
    code = 1
    try:
        signal.alarm(timeout)
        dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=count)
        work(rank)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(code)


def run(module, scenario):
    """Runs a scenario from a test, in a fresh process whose `main` lists it."""
    command, root = [sys.executable, "-m", module, scenario.__name__], Path(__file__).parent.parent
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=900)
    assert f"{scenario.__name__} passed" in done.stdout, done.stderr[-8000:]


def main(scenarios):
    """Runs the scenarios that the command line names, or else all."""
    torch.set_num_threads(1)
    for scenario in scenarios:
        if scenario.__name__ in sys.argv[1:] or not sys.argv[1:]:
            scenario()
            print(f"{scenario.__name__} passed", flush=True)
