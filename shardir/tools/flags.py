"""The command line of `shardir-opt`."""

import argparse
import re
import runpy
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from xdsl.passes import ModulePass

from shardir.passes.manager import PassManager
from shardir.passes.spec import options_of
from shardir.support.errors import ShardirError, did_you_mean

_PASS_FLAG = re.compile(r"--([\w-]+)(?:=?\{(.*)\}|=(.*))?", re.DOTALL)
_PLAN_VALUE = re.compile(r'auto|megatron|\{\s*".*|.*\.json', re.DOTALL | re.IGNORECASE)


def parse_flags(argv: Sequence[str]) -> argparse.Namespace:
    """The flags. `passes` has the text of each pass flag and each `-p`, in the order given."""
    loader = argparse.ArgumentParser("shardir-opt", add_help=False, allow_abbrev=False)
    loader.add_argument("--load", action="append", default=[])
    for source in loader.parse_known_args(argv)[0].load:
        _load_passes(source)
    parser = _parser()
    flags, unknown = parser.parse_known_args(_with_pass_flags_as_pipelines(argv))
    if unknown:
        names = [
            *(f"--{name}" for name in PassManager.known),
            *re.findall(r"--[\w-]+", parser.format_usage()),
        ]
        parser.exit(
            2,
            "shardir-opt: error: unexpected argument "
            f"{unknown[0]!r}{did_you_mean(unknown[0], names)}\n",
        )
    return flags


def _with_pass_flags_as_pipelines(argv: Sequence[str]) -> list[str]:
    """argparse would take the input file for a pass's options, and does not keep the order of
    different flags.
    """
    rewritten = []
    for word, following in zip(argv, [*argv[1:], ""], strict=False):
        match = _PASS_FLAG.fullmatch(word)
        gives_plan = (
            match
            and match[1] == "plan"
            and _PLAN_VALUE.fullmatch(word[len("--plan=") :] or following)
        )
        if match and match[1] in PassManager.known and not gives_plan:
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
        "--print-ir-after-all",
        "--mlir-print-ir-after-all",
        action="store_true",
        help="to standard error",
    )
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
    return "\n".join(lines)


def _load_passes(source: str) -> None:
    try:
        names = (
            runpy.run_path(source) if Path(source).suffix == ".py" else vars(import_module(source))
        )
    except Exception as error:
        raise ShardirError(
            f"cannot load passes from {source}: {type(error).__name__}: {error}"
        ) from None
    for value in names.values():
        if isinstance(value, type) and issubclass(value, ModulePass) and "name" in vars(value):
            PassManager.register(value)
