"""Writing the program on which a pass has failed, with the command that fails on it again."""

import inspect
import os
import shlex
from collections.abc import Iterable
from contextlib import suppress

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.pending import pending_passes
from shardir.dialects.text.printer import print_module
from shardir.passes.driver import is_users
from shardir.passes.spec import text_of
from shardir.support.errors import ShardirError
from shardir.support.files import write_atomically


class Reproducer:
    """Keeps a copy of the running pass's input, since a pass that fails may have rewritten half."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        self._running: tuple[ModulePass, ModuleOp] | None = None

    def before(self, pass_: ModulePass, module: ModuleOp) -> None:
        self._running = pass_, module.clone()

    def after(self, pass_: ModulePass, module: ModuleOp, seconds: float) -> None:
        self._running = None

    def write(self, error: Exception) -> None:
        """Writes the file if a pass was running, and says so in a note on `error`."""
        if self._running is None:
            return
        pass_, module = self._running
        try:
            write_atomically(
                self._path, f"// {self._command(pass_, module)}\n{print_module(module)}"
            )
        except ShardirError as refusal:
            error.add_note(f"no reproducer was written: {refusal}")
        else:
            error.add_note(f"a reproducer is in {self._path}")

    def _command(self, pass_: ModulePass, module: ModuleOp) -> str:
        pending = pending_passes(module)
        is_added = bool(pending) and pending[0].found is pass_
        pipeline = f"added-passes{{point={pending[0].point}}}" if is_added else text_of(pass_)
        files = _files_of([pass_, *(each.found for each in pending if each.found)])
        loads = [word for file in files for word in ("--load", file)]
        command = shlex.join(["shardir-opt", *loads, "-p", pipeline, self._path])
        return command if command.isprintable() else ascii(command)


def _files_of(passes: Iterable[ModulePass]) -> list[str]:
    """Returns the files that define the user's passes. A notebook's cell has none."""
    files = []
    for pass_ in filter(is_users, passes):
        with suppress(OSError, TypeError):
            files.append(inspect.getfile(type(pass_)))
    return list(dict.fromkeys(files))
