"""Lets lit fork `shardir-opt` and `filecheck` from itself, since they spend most time on imports."""

import gc
import os
import subprocess
import sys
import traceback
from importlib.metadata import entry_points

TOOLS = ("shardir-opt", "filecheck")
MAINS = {name: entry_points(group="console_scripts")[name].load() for name in TOOLS}


class ForkingPopen(subprocess.Popen):
    """Runs one of the tools in the forked child, once that has its pipes, in place of the exec."""

    def __init__(self, args, **options):
        if main := MAINS.get(os.path.basename(args[0])):
            options["preexec_fn"] = lambda: os._exit(_run(main, args, options["env"]))
        super().__init__(args, **options)


def install():
    gc.freeze()
    subprocess.Popen = ForkingPopen  # lit has no hook for how it starts a command


def _run(main, args, env):
    """Returns the exit code of `main`, run as a new interpreter would run it."""
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # which also tells Popen that the start succeeded
    os.environ.clear()
    os.environ.update(env)
    sys.argv = list(args)
    with open(0) as sys.stdin, open(1, "w") as sys.stdout, open(2, "w", 1) as sys.stderr:
        try:
            return main() or 0
        except SystemExit as stop:
            return stop.code or 0
        except BaseException:
            traceback.print_exc()
            return 1
