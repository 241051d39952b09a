"""Starts the ranks of tests that need real processes.

`on_processes`, `on_ranks` and `script_on_processes` fork them from a server that has done only the
imports, so they start in a moment. The ranks get torchrun's variables, and the emulated GPU if the
test has it. A new interpreter costs seconds for each rank, so `torchrun` and `on_hash_seeds` are
only for tests of the launch itself, of the interpreter's exit, or of hash order.
"""

import atexit
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy
import torch

ROOT = Path(__file__).parent.parent
GRACE_SECONDS = 20
"""How long the others may outlive a rank that has failed. torchrun would end them at once."""


class Launch(NamedTuple):
    codes: list[int]
    """Each rank's exit code, or minus the signal that ended it."""
    output: str


def on_processes(function, *arguments, count=2, timeout=300, check=True, env=None) -> Launch:
    """Runs `function(*arguments)` on `count` processes. With `check`, all must succeed.

    The function must be importable, and reads its rank from the variable RANK.
    """
    context = _fork_server()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "output"
        log.touch()
        ranks = [
            context.Process(target=_run_rank, args=(function, arguments, own | (env or {}), log))
            for own in _variables_of_ranks(count)
        ]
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


def on_ranks(function, *arguments, **options) -> Launch:
    """Like `on_processes`, for a function that takes its rank first."""
    return on_processes(_call_with_rank, function, arguments, **options)


def script_on_processes(script, count, *arguments, **options) -> str:
    """Like `on_processes`, for a file or a module such as "tests.test_step". Returns the output."""
    return on_processes(run_script, script, *arguments, count=count, **options).output


def run_script(script, *arguments):
    """Runs a file or a module as `__main__`, in this process."""
    with mock.patch.object(sys, "argv", [str(script), *map(str, arguments)]):
        if _is_file(script):
            runpy.run_path(str(script), run_name="__main__")
        else:
            runpy.run_module(script, run_name="__main__", alter_sys=True)


def torchrun(script, count, *arguments, timeout=300, check=True, flags=()) -> str:
    """Runs a file or a module under the real torchrun, and returns the output."""
    flags = [f"--nproc-per-node={count}", f"--master-port={free_port()}", *flags]
    return finish(start_torchrun(script, *arguments, flags=flags), timeout, check)


def start_torchrun(script, *arguments, flags=()) -> subprocess.Popen:
    """Starts one node's torchrun. `finish` waits for it."""
    target = [script] if _is_file(script) else ["-m", script]
    flags = ["--master-addr=127.0.0.1", *flags]
    return _start_python(["-m", "torch.distributed.run", *flags, *target, *arguments])


def finish(process: subprocess.Popen, timeout=300, check=True) -> str:
    """Waits for a process, and returns all that it printed. With `check`, it must succeed."""
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            process.send_signal(signal.SIGTERM)  # torchrun passes it on to its ranks
        raise AssertionError(f"the process hung:\n{process.communicate()[0]}") from None
    assert not check or process.returncode == 0, output
    return output


def on_hash_seeds(module, *arguments, timeout=600) -> str:
    """Runs a module on two ranks whose hash seeds are 0 and 1, and returns their output."""
    command = ["-m", module, *arguments]
    with tempfile.TemporaryFile("w+") as log:
        ranks = [
            _start_python(command, own | {"PYTHONHASHSEED": own["RANK"]}, log)
            for own in _variables_of_ranks(2)
        ]
        try:
            with suppress(subprocess.TimeoutExpired):
                for rank in ranks:
                    rank.wait(timeout)
        finally:
            for rank in ranks:
                rank.kill()
        log.seek(0)
        output = log.read()
    assert [rank.wait() for rank in ranks] == [0, 0], output
    return output


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _is_file(script):
    return str(script).endswith(".py")


def _variables_of_ranks(count):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def _variables_of_python():
    """Returns the variables under which a new interpreter has one thread and can import `tests`."""
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {"OMP_NUM_THREADS": "1", "PYTHONPATH": path}


def _start_python(arguments, variables=None, output=subprocess.PIPE):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | _variables_of_python() | (variables or {}),
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
    )


def _fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    with mock.patch.dict(os.environ, _variables_of_python(), EMULATED_GPUS="4"):
        multiprocessing.forkserver.ensure_running()
    return context


def _wait(ranks, timeout):
    """Returns whether the launch came to an end: all ranks have exited, or one has failed."""
    deadline = time.monotonic() + timeout
    while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
        has_failed = any(rank.exitcode for rank in ranks)
        patience = GRACE_SECONDS if has_failed else deadline - time.monotonic()
        if not multiprocessing.connection.wait(running, patience):
            return has_failed
    return True


def _call_with_rank(function, arguments):
    function(int(os.environ["RANK"]), *arguments)


def _run_rank(function, arguments, variables, log):
    os.environ.update({name: str(value) for name, value in variables.items()})
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    # New interpreters draw different numbers unless they are seeded, and so must forked ones.
    torch.seed()
    numpy.random.seed()
    try:
        function(*arguments)
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()  # as at the end of a script; multiprocessing leaves them out
