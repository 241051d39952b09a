"""Printing the program between passes, for the `--print-ir-*` flags of `shardir-opt`."""

import argparse
import sys
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.text.printer import print_module
from shardir.dialects.text.stable_names import StableNames
from shardir.passes.spec import name_of


class Dumps:
    """Prints one program to standard error around the chosen passes, with names that stay."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags = flags
        self._names = StableNames()
        self._running: str | None = None
        self._input: str | None = None
        """The running pass's input, if only a change is to be printed."""

    def before(self, pass_: ModulePass, module: ModuleOp) -> None:
        flags = self._flags
        name = self._running = name_of(pass_)
        if flags.print_ir_before_all or _lists(flags.print_ir_before, name):
            self._print(f"Before {name}", self._text(module))
        if flags.print_ir_after_change and self._prints_after(name):
            self._input = self._text(module)

    def after(self, pass_: ModulePass, module: ModuleOp, seconds: float) -> None:
        self._running = None
        name = name_of(pass_)
        if self._prints_after(name) and (text := self._text(module)) != self._input:
            self._print(f"After {name}", text)

    def after_failure(self, module: ModuleOp) -> None:
        """Prints what a pass that has failed left behind, if one was running."""
        if self._running is None or not self._flags.print_ir_after_failure:
            return
        try:
            text = self._text(module)
        except Exception:  # an op's own syntax takes it to be well formed
            text = print_module(module, generic=True)
        self._print(f"After {self._running} Failed", text)

    def _prints_after(self, name: str) -> bool:
        flags = self._flags
        if flags.print_ir_after_all or _lists(flags.print_ir_after, name):
            return True
        return flags.print_ir_after_change and not flags.print_ir_after

    def _text(self, module: ModuleOp) -> str:
        names = self._names.update(module)
        return print_module(module, generic=self._flags.print_op_generic, names=names)

    def _print(self, moment: str, text: str) -> None:
        print(f"// -----// IR Dump {moment} //----- //\n{text}", file=sys.stderr)


def names_in(values: Sequence[str]) -> list[str]:
    """Returns the passes that some uses of a flag name, each with one or more between commas."""
    return [name.strip() for value in values for name in value.split(",")]


def _lists(values: Sequence[str], name: str) -> bool:
    return name in names_in(values)
