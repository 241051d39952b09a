"""The command line of `shardir-run`: torchrun's flags, and the options of `distribute`."""

import argparse
import ast
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.distributed.run import get_args_parser

from shardir.api.distribute import OF_THE_LOOP
from shardir.backend.compile import BACKENDS
from shardir.dialects.dist.notation import parse_mesh
from shardir.options.definitions import OPTIONS
from shardir.options.kinds import ModuleNames
from shardir.support.errors import ShardirError

_DESCRIPTION = (
    "Runs a one-device script once, with its models sharded over every device. The script's "
    "process is rank 0, and the other ranks are workers that run none of its code."
)
_OPTIONS = [name for name in OPTIONS if name not in OF_THE_LOOP]
_NEED_SEVERAL_NODES = ("log_dir", "redirects", "tee", "numa_binding")
"""Torch's launcher applies these, and it runs only on several nodes."""


def parse_flags(argv: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    flags = parser.parse_args(argv)
    if not re.fullmatch(r"[1-9]\d*(:[1-9]\d*)?", flags.nnodes):
        parser.error(f"--nnodes takes a number, or MIN:MAX, and not {flags.nnodes!r}")
    if flags.no_python:
        parser.error("--no-python cannot be used, since the script runs inside this process")
    for name in _NEED_SEVERAL_NODES:
        if is_one_node(flags) and getattr(flags, name, None) != parser.get_default(name):
            parser.error(f"{_flag(name)} has no effect on one node, where there is one output")
    return flags


def is_one_node(flags: argparse.Namespace) -> bool:
    return flags.nnodes in ("1", "1:1")


def keywords_of(flags: argparse.Namespace) -> dict[str, Any]:
    """Returns the keywords for `distribute` that the flags give."""
    given = {name: getattr(flags, name) for name in (*_OPTIONS, "backend", "timeout")}
    keywords = {name: _value(name, x) for name, x in given.items() if x is not None}
    return keywords | ({"mesh": parse_mesh(flags.mesh)} if flags.mesh else {})


def _parser() -> argparse.ArgumentParser:
    parser = get_args_parser()
    parser.prog = "shardir-run"
    parser.description = _DESCRIPTION
    parser.usage = "shardir-run [torchrun's flags] [--mesh=dp=2] [options] train.py [ARGS ...]"
    parser.allow_abbrev = False
    parser.set_defaults(nproc_per_node=os.environ.get("PET_NPROC_PER_NODE"))  # torchrun's is 1
    add = parser.add_argument_group(
        "for the models that are distributed automatically"
    ).add_argument
    add("--mesh", help="such as dp=2,tp=2; by default the best one for the number of ranks")
    add("--backend", choices=BACKENDS)
    add("--timeout", type=float, help="the longest that a rank waits for another, in seconds")
    add("--no-automatic", action="store_true", help="only the script's own calls distribute models")
    for name in _OPTIONS:
        is_switch = OPTIONS[name].kind.accepts is bool
        action = argparse.BooleanOptionalAction if is_switch else "store"
        spellings = dict.fromkeys([_flag(name), f"--{name}"])
        add(*spellings, action=action, help=OPTIONS[name].help.replace("%", "%%"))
    return parser


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _value(name: str, text: Any) -> Any:
    """Returns what an option's text stands for: a literal, a list with commas, or the text."""
    if not isinstance(text, str):
        return text
    if name == "plan" and text.endswith(".json"):
        try:
            return json.loads(Path(text).read_text())
        except (OSError, ValueError) as error:
            raise ShardirError(f"cannot read the plan {text}: {error}") from None
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return parse(text)
    is_list = name in OPTIONS and isinstance(OPTIONS[name].kind, ModuleNames)
    return text.split(",") if is_list and text != "auto" else text
