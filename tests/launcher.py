"""Launches ranks as torchrun does, but in a moment: they fork from a server that has done only the imports.

Unlike `tests.forks`, it can be called straight from a test, whatever threads that has started. The ranks have the
emulated GPU if the test has it.
"""

import atexit
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.parity import ROOT, free_port

IMPORTS = ["tests", "torch._dynamo", "pytest", "shardir.api.parallelize", "shardir.api.distribute", "tests.models"]
GRACE_SECONDS = 20
"""How long the others may outlive a rank that has failed. torchrun would end them at once."""


class Launch(NamedTuple):
    codes: list[int]
    """Each rank's exit code, or minus the signal that ended it."""
    output: str


def on_processes(function, *arguments, count=2, timeout=300, check=True, env=None):
    """Runs `function(*arguments)` on `count` processes. With `check`, all must succeed.

    The function must be importable, and reads its rank from the variable RANK.
    """
    context = _context()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "output"
        log.touch()
        variables = [shared | {"RANK": rank, "LOCAL_RANK": rank} | (env or {}) for rank in range(count)]
        ranks = [context.Process(target=_rank, args=(function, arguments, own, log)) for own in variables]
        try:
            for rank in ranks:
                rank.start()
            in_time = _wait(ranks, timeout)
        finally:
            for rank in filter(context.Process.is_alive, ranks):
                rank.kill()
                rank.join()
        launch = Launch([rank.exitcode for rank in ranks], log.read_text(errors="replace"))
    assert in_time, f"the ranks hung:\n{launch.output}"
    assert not check or not any(launch.codes), launch.output
    return launch


def on_ranks(function, *arguments, **options):
    """Like `on_processes`, for a function that takes its rank first."""
    return on_processes(_with_rank, function, arguments, **options)


def _with_rank(function, arguments):
    function(int(os.environ["RANK"]), *arguments)


def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTS)
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", EMULATED_GPUS="4", PYTHONPATH=path):
        multiprocessing.forkserver.ensure_running()
    return context


def _wait(ranks, timeout):
    """Returns whether the launch came to an end: all ranks have exited, or one has failed."""
    deadline = time.monotonic() + timeout
    while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
        has_failed = any(rank.exitcode for rank in ranks)
        if not multiprocessing.connection.wait(running, GRACE_SECONDS if has_failed else deadline - time.monotonic()):
            return has_failed
    return True


def _rank(function, arguments, variables, log):
    os.environ.update({name: str(value) for name, value in variables.items()})
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    try:
        function(*arguments)
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()  # as at the end of a script; multiprocessing leaves them out
