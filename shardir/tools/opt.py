"""`shardir-opt`: reads a program, runs passes on it, and prints it."""

import argparse
import gc
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.text.printer import print_module
from shardir.ir.program import Program
from shardir.options.definitions import Options
from shardir.passes.adding import add_passes
from shardir.passes.driver import AfterPass
from shardir.passes.manager import PassManager
from shardir.passes.spec import name_of
from shardir.support.errors import ShardirError
from shardir.support.files import write_atomically
from shardir.tools.diagnostics import SourceFile, collected_remarks
from shardir.tools.dumps import Dumps
from shardir.tools.failures import diagnostic_of
from shardir.tools.flags import parse_flags
from shardir.tools.inputs import SEPARATOR, Input, load, read_inputs


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(100_000, 50, 100)  # the IR is many small objects that all stay alive
    try:
        return _Driver(parse_flags(sys.argv[1:] if argv is None else argv)).run()
    except ShardirError as error:
        print(f"{error.where or 'shardir-opt'}: error: {error.message}", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # or the flush at exit fails again
    except OSError as error:
        print(f"shardir-opt: error: {error.strerror}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1


class _Driver:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.manager = PassManager(flags.passes, verify_each=True, reproducer=flags.reproducer)
        self.seconds = defaultdict[str, float](float)

    def run(self) -> int:
        start = time.perf_counter()
        outcomes = [
            self._process(part)
            for part in read_inputs(self.flags.input, self.flags.split_input_file)
        ]
        text = f"{SEPARATOR}\n".join(text for text, _ in outcomes)
        succeeded = all(ok for _, ok in outcomes)
        if self.flags.output == "-":
            sys.stdout.buffer.write(text.encode("utf-8", "replace"))
            sys.stdout.flush()
        elif succeeded:
            write_atomically(self.flags.output, text)
        if self.flags.timing:
            self._print_timing(time.perf_counter() - start)
        return 0 if succeeded else 1

    def _process(self, part: Input) -> tuple[str, bool]:
        """The output for one input, and whether all went well."""
        text = ""
        source = part if isinstance(part, SourceFile) else SourceFile(part.name, "")
        with collected_remarks() as diagnostics:
            try:
                text = self._compile(part)
            except Exception as error:
                diagnostics.append(diagnostic_of(error))
        shown = source.mismatches(diagnostics) if self.flags.verify_diagnostics else diagnostics
        for diagnostic in shown:
            print(source.render(diagnostic), file=sys.stderr)
        return text, all(diagnostic.kind != "error" for diagnostic in shown)

    def _compile(self, part: Input) -> str:
        start = time.perf_counter()
        module = load(part, mesh=self.flags.mesh, shards=self.flags.shard, plan=self.flags.plan)
        self.seconds["parse"] += time.perf_counter() - start
        add_passes(module, Options(passes=self.flags.add_passes).passes)
        self._run_passes(module)
        if self.flags.emit == "torch":
            return Program(module).to_torch(self.flags.rank)
        if self.flags.report:
            return Program(module).report().for_file(self.flags.output)
        if self.flags.print_plan:
            return json.dumps(Program(module).plan, indent=2) + "\n"
        return print_module(module, generic=self.flags.print_op_generic)

    def _run_passes(self, module: ModuleOp) -> None:
        dumps = Dumps(self.flags)
        hooks: list[AfterPass] = [dumps.after]
        if self.flags.check_each:
            from shardir.testing.each_pass import EachPassCheck  # it imports torch

            hooks.append(EachPassCheck(module, rtol=self.flags.check_rtol).after)

        def after(pass_: ModulePass, module: ModuleOp, seconds: float) -> None:
            self.seconds[name_of(pass_)] += seconds
            for hook in hooks:
                hook(pass_, module, seconds)

        try:
            self.manager.run(module, after, before=dumps.before)
        except Exception:
            dumps.after_failure(module)
            raise

    def _print_timing(self, total: float) -> None:
        rows = {
            **self.seconds,
            "verify and print": total - sum(self.seconds.values()),
            "total": total,
        }
        for name, seconds in rows.items():
            print(f"{seconds:9.4f} s {seconds / total:7.1%}  {name}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
