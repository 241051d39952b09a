"""`shardir-run`: one script, run once, on every device.

On one node the script runs in this very process, so it behaves as under `python`. On several,
torch's launcher starts this program again on each, and does the rendezvous and the restarts.
"""

import argparse
import logging
import os
import re
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from shardir.api.workers import Started, check_keywords, start_with
from shardir.comm.interrupts import FOR_THE_JOB
from shardir.comm.workers.nodes import Node
from shardir.comm.workers.spawning import local_workers
from shardir.support.errors import ShardirError
from shardir.tools.run_flags import is_one_node, keywords_of, parse_flags

_PARENT = "SHARDIR_RUN_PARENT"
"""Is set for a process that another `shardir-run` has started, to that one's process id."""
_RESTARTS = "TORCHELASTIC_RESTART_COUNT"
OF_THE_LAUNCHER = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_(?!RESTART).*"
)
"""The variables from which libraries would conclude that the script is one rank of several."""

logger = logging.getLogger("shardir")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    flags = parse_flags(argv)
    try:
        size = _ranks_on_node(flags)
        check_keywords(keywords_of(flags), size if is_one_node(flags) else None)
        if parent := os.environ.pop(_PARENT, None):
            threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()
        elif not is_one_node(flags):
            return _launch_node(flags, argv)
        elif flags.max_restarts > 0:
            return _with_restarts(flags.max_restarts, argv)
        node = None if is_one_node(flags) else Node.join(size)
        if node and node.position > 0:
            return node.run_workers()
        started = _start(flags, size, node)
    except ShardirError as error:
        print(f"shardir-run: error: {error}", file=sys.stderr)
        return 2
    return _run_script(flags, started)


def _ranks_on_node(flags: argparse.Namespace) -> int:
    if flags.nproc_per_node is not None:
        try:
            return torchrun.determine_local_world_size(flags.nproc_per_node)
        except ValueError as error:
            raise ShardirError(str(error)) from None
    least, most = torchrun.parse_min_max_nnodes(flags.nnodes)
    if flags.mesh and least == most > 0:
        return max(keywords_of(flags)["mesh"].size // most, 1)
    return torch.cuda.device_count() or 1


def _start(flags: argparse.Namespace, size: int, node: Node | None) -> Started:
    if not flags.module and not os.path.exists(flags.training_script):
        raise ShardirError(f"cannot open {flags.training_script}: there is no such file")
    for name in list(filter(OF_THE_LAUNCHER.fullmatch, os.environ)):
        del os.environ[name]
    keywords = keywords_of(flags)
    check_keywords(keywords, sum(node.sizes) if node else size)
    workers = [*local_workers(size - 1), *(node.admit_workers() if node else ())]
    started = start_with(workers, size, node and node.script_address)
    started.distribute_with(None if flags.no_automatic else keywords)
    return started


def _run_script(flags: argparse.Namespace, started: Started) -> int:
    script = flags.training_script
    sys.argv[:] = [script, *flags.training_script_args]
    sys.excepthook = _print_from_script
    started.exit_status = 1
    try:
        if flags.module:
            sys.path[0] = os.getcwd()
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = str(Path(script).resolve().parent)
            runpy.run_path(os.path.abspath(script), run_name="__main__")
    except SystemExit as exit:
        started.exit_status = int(bool(exit.code))
        raise
    started.exit_status = 0
    if started.is_unused:
        logger.warning("shardir: no model was sharded, so the script has used one device")
    return 0


def _print_from_script(
    kind: type[BaseException], error: BaseException, stack: TracebackType | None
) -> None:
    """Prints an uncaught exception without the frames that lead to the script."""
    while stack and stack.tb_frame.f_code is not _run_script.__code__:
        stack = stack.tb_next
    while stack and any(stack.tb_frame.f_globals is own for own in (globals(), vars(runpy))):
        stack = stack.tb_next
    sys.__excepthook__(kind, error.with_traceback(stack or error.__traceback__), stack)


def _launch_node(flags: argparse.Namespace, argv: Sequence[str]) -> int:
    """Has torch's launcher run this program once on this node. Returns its status."""
    os.environ[_PARENT] = str(os.getpid())
    own = {"nproc_per_node": "1", "module": True, "run_path": False}
    own |= {"training_script": __spec__.name, "training_script_args": list(argv)}
    try:
        torchrun.run(argparse.Namespace(**vars(flags) | own))
    except ChildFailedError as error:
        return _as_status(error.get_first_failure()[1].exitcode)
    return 0


def _with_restarts(restarts: int, argv: Sequence[str]) -> int:
    """Runs this program until it succeeds, is told to stop, or has used up its restarts."""
    signals: list[int] = []

    def pass_on(number: int, _: object) -> None:
        signals.append(number)
        if number != signal.SIGINT or not sys.stdin.isatty():  # a terminal tells the child itself
            child.send_signal(number)

    status = 0
    for attempt in range(restarts + 1):
        variables = {**os.environ, _PARENT: str(os.getpid()), _RESTARTS: str(attempt)}
        child = subprocess.Popen([sys.executable, "-m", __spec__.name, *argv], env=variables)
        for number in FOR_THE_JOB:
            signal.signal(number, pass_on)
        status = child.wait()
        if status == 0 or {signal.SIGINT, signal.SIGTERM, signal.SIGHUP} & {*signals}:
            break
        if attempt < restarts:
            logger.warning(
                "shardir: the script has failed; restart %d of %d", attempt + 1, restarts
            )
    return _as_status(status)


def _end_with(parent: int) -> None:
    """Ends this process, and so its workers, once the launcher that has started it is killed."""
    pause = threading.Event()
    while os.getppid() == parent:
        pause.wait(0.5)
    os._exit(1)


def _as_status(code: int) -> int:
    """Returns a child's exit code as a shell would show it."""
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    sys.exit(main())
