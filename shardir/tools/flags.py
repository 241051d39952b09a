"""The command line of `shardir-opt`."""

import argparse
import math
import re
from collections.abc import Sequence
from importlib.metadata import version

from shardir.passes.manager import PassManager
from shardir.passes.spec import options_of
from shardir.support import plugins
from shardir.support.errors import ShardirError, did_you_mean
from shardir.tools.dumps import names_in
from shardir.tools.loading import load_passes

_PASS_FLAG = re.compile(r"--([\w-]+)(?:=?\{(.*)\}|=(.*))?", re.DOTALL)
_PLAN_VALUE = re.compile(r'auto|megatron|\{\s*".*|.*\.json', re.DOTALL | re.IGNORECASE)


def parse_flags(argv: Sequence[str]) -> argparse.Namespace:
    """The flags. `passes` has the text of each pass flag and each `-p`, in the order given."""
    loader = argparse.ArgumentParser("shardir-opt", add_help=False, allow_abbrev=False)
    loader.add_argument("--load", action="append", default=[])
    for source in loader.parse_known_args(argv)[0].load:
        load_passes(source)
    parser = _parser()
    flags, unknown = parser.parse_known_args(_with_pass_flags_as_pipelines(argv, parser))
    if unknown:
        names = [
            *(f"--{name}" for name in PassManager.nameable()),
            *re.findall(r"--[\w-]+", parser.format_usage()),
        ]
        parser.exit(
            2,
            "shardir-opt: error: unexpected argument "
            f"{unknown[0]!r}{did_you_mean(unknown[0], names)}\n",
        )
    _check(flags)
    return flags


def _check(flags: argparse.Namespace) -> None:
    """Raises if a flag could have no effect, as with a misspelt pass."""
    known = PassManager.nameable()
    for name in names_in([*flags.print_ir_before, *flags.print_ir_after]):
        if name not in known:
            raise ShardirError(
                f"cannot print the IR around {name!r}: no such pass{did_you_mean(name, known)}"
            )
        if name in ("auto-parallel", "added-passes"):
            raise ShardirError(f"{name} stands for other passes; print the IR around one of those")
    if flags.rank is not None and flags.emit != "torch":
        raise ShardirError(
            "--rank goes with --emit=torch; for shardir's own IR, use --localize=rank=N"
        )
    if flags.emit == "torch" and (flags.report or flags.print_plan):
        raise ShardirError(
            "--emit=torch, --report and --print-plan each replace the output; give one"
        )
    if flags.check_rtol is not None and not (flags.check_each and 0 <= flags.check_rtol < math.inf):
        raise ShardirError("--check-rtol takes a number from 0 up, and goes with --check-each")


def _with_pass_flags_as_pipelines(
    argv: Sequence[str], parser: argparse.ArgumentParser
) -> list[str]:
    """argparse would take the input file for a pass's options, and does not keep the order of
    different flags.
    """
    own = set(re.findall(r"--([\w-]+)", parser.format_usage())) - PassManager.known.keys()
    rewritten = []
    for word, following in zip(argv, [*argv[1:], ""], strict=False):
        match = _PASS_FLAG.fullmatch(word)
        gives_plan = (
            match
            and match[1] == "plan"
            and _PLAN_VALUE.fullmatch(word[len("--plan=") :] or following)
        )
        if match and match[1] not in own and match[1] in PassManager.nameable() and not gives_plan:
            word = f"--passes={match[1]}{{{match[2] or match[3] or ''}}}"
        rewritten.append(word)
    return rewritten


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "shardir-opt",
        description="Runs passes on a shardir program, or on a file that torch-mlir wrote.",
        epilog=_pass_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("input", nargs="?", default="-", help="an .mlir file (default: standard input)")
    add(
        "-o",
        "--output",
        default="-",
        metavar="FILE",
        help="written only on success (default: standard output)",
    )
    add(
        "-p",
        "--passes",
        "--pass-pipeline",
        action="append",
        default=[],
        help="as in 'plan,master-weights{zero=1}'",
    )
    add(
        "--add-passes",
        action="append",
        default=[],
        metavar="POINT:PIPELINE",
        help="passes that auto-parallel runs at imported, sharded or lowered: 'lowered:cse,dce'",
    )
    add("--mesh", help="the mesh, for a program that has none: dp=2,tp=2")
    add(
        "--shard",
        action="append",
        default=[],
        metavar="NAME=LAYOUT",
        help="an argument or a weight: 'arg0=[dp, _]'",
    )
    add("--plan", help="a .json file or a JSON object of layouts by name, or auto or megatron")
    add(
        "--load",
        action="append",
        metavar="FILE",
        help="a Python file or module with passes of your own",
    )
    add(
        "--report",
        action="store_true",
        help="print a report in place of the IR; as HTML if the output is *.html",
    )
    add("--print-plan", action="store_true", help="print the plan as JSON in place of the IR")
    add(
        "--print-op-generic",
        "--mlir-print-op-generic",
        action="store_true",
        help="the form that any MLIR tool reads",
    )
    add(
        "--emit",
        choices=("shardir", "torch"),
        default="shardir",
        help="with torch, print one rank's program in torch-mlir's torch dialect",
    )
    add("--rank", type=int, metavar="N", help="the rank for --emit=torch (default: 0)")
    _add_debugging_flags(parser)
    add(
        "--timing",
        "--mlir-timing",
        "--time-passes",
        action="store_true",
        help="each pass's time, to standard error",
    )
    add(
        "--split-input-file",
        action="store_true",
        help="treat the parts between '// -----' lines as separate inputs",
    )
    add(
        "--verify-diagnostics",
        action="store_true",
        help="compare with '// expected-error {{text}}' comments",
    )
    add("--version", action=_Version, nargs=0, help="print the version")
    return parser


def _add_debugging_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("debugging a pass; dumps go to standard error").add_argument
    for moment in ("before", "after"):
        flags = f"--print-ir-{moment}", f"--mlir-print-ir-{moment}"
        add(*flags, action="append", default=[], metavar="PASS,...", help=f"dump {moment} these")
    switches = {
        "before-all": "dump before each pass",
        "after-all": "dump after each pass",
        "after-change": "dump after a pass only if it has changed the program",
        "after-failure": "dump what a pass that fails leaves behind",
    }
    for name, help in switches.items():
        add(f"--print-ir-{name}", f"--mlir-print-ir-{name}", action="store_true", help=help)
    add(
        "--check-each",
        action="store_true",
        help="run the program after each pass, and name the first that changes its result",
    )
    add("--check-rtol", type=float, metavar="RTOL", help="the tolerance of --check-each")
    add(
        "--reproducer",
        "--mlir-pass-pipeline-crash-reproducer",
        metavar="FILE",
        help="if a pass fails, write its input here, with the command that fails on it",
    )


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"shardir-opt {version('shardir')}")
        parser.exit()


def _pass_help() -> str:
    lines = [
        "passes, which run in the order given; "
        "options are written --auto-parallel='zero=1 microbatches=4':"
    ]
    for name, pass_ in PassManager.known.items():
        lines.append(f"  --{name:<20}{(pass_.__doc__ or '').strip().partition(chr(10))[0]}")
        if options := options_of(pass_):
            lines.append(f"{'':<24}options: {', '.join(options)}")
    for name, entry in plugins.installed(plugins.PASSES).items():
        lines.append(f"  --{name:<20}installed: {entry.value}")
    return "\n".join(lines)
