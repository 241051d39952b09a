"""Makes `Options` the keywords of a function, and checks them against the model and the mesh."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import ParamSpec, TypeVar

import torch

from shardir.dialects.dist.axes import axis_name
from shardir.dialects.dist.mesh import Mesh
from shardir.options.definitions import OPTIONS, Option, Options
from shardir.options.kinds import AUTO, CountsByModule, ModuleNames
from shardir.passes.adding import as_pending, looked_up
from shardir.passes.manager import PassManager
from shardir.support.errors import ShardirError, did_you_mean

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}

P = ParamSpec("P")
R = TypeVar("R")


def takes_options(function: Callable[P, R]) -> Callable[P, R]:
    """Spells out a function's `**options` in its signature and docstring.

    The decorated function refuses any other keyword.
    """
    signature = inspect.signature(function)
    own = {
        name: each
        for name, each in signature.parameters.items()
        if each.kind is not each.VAR_KEYWORD
    }
    parameters = own | {
        name: _parameter(name, option) for name, option in OPTIONS.items() if name not in own
    }

    @functools.wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> R:
        for name in keywords:
            if name not in parameters:
                choices = f"; the choices are {', '.join(parameters)}"
                advice = did_you_mean(name, parameters) or choices
                raise ShardirError(f"{function.__name__} has no keyword {name!r}{advice}")
        return function(*args, **keywords)

    spelled_out = signature.replace(parameters=list(parameters.values()))
    checked.__signature__ = spelled_out  # pyright: ignore[reportAttributeAccessIssue]
    lines = [inspect.getdoc(function) or "", "", "Options:", *map(_help, OPTIONS)]
    checked.__doc__ = "\n".join(lines)
    return checked


def check_options(options: Options, model: torch.nn.Module, mesh: Mesh, *, training: bool) -> None:
    """Raises if an option does not fit the model or the mesh, before time goes into tracing."""
    looked_up(as_pending(options.passes), PassManager.nameable())
    modules = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for name, value in options.given().items():
        option = OPTIONS[name]
        names_modules = isinstance(option.kind, ModuleNames | CountsByModule)
        is_automatic = name == "recompute" and value == (AUTO,)
        if names_modules and not is_automatic:
            _check_globs(name, value, modules)
        if value and option.needs_axis and not mesh.axes_for(option.needs_axis):
            axis = axis_name(option.needs_axis)
            raise ShardirError(
                f"{name}={value!r} needs a {axis!r} axis, but the mesh is <{mesh.notation}>"
            )
    if training and options.zero_group and options.zero is None and not options.memory_limit:
        raise ShardirError(
            "zero_group needs zero=1, 2 or 3, or a memory_limit to choose the stage by"
        )
    for name in ("clip_grad_norm", "skip_nonfinite"):
        if getattr(options, name) and not training:
            raise ShardirError(f"{name} needs gradients; pass optimizer=")


def _check_globs(keyword: str, globs: Sequence[str], modules: Sequence[str]) -> None:
    for glob in globs:
        if not any(fnmatchcase(module, glob) for module in modules):
            raise ShardirError(
                f"{keyword} entry {glob!r} matches no module{did_you_mean(glob, modules)}"
            )


def _parameter(name: str, option: Option) -> inspect.Parameter:
    annotation = option.kind.accepts | None if option.default is None else option.kind.accepts
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation
    )


def _help(name: str) -> str:
    return textwrap.fill(
        f"{name}: {OPTIONS[name].help}.", 110, initial_indent=" " * 4, subsequent_indent=" " * 8
    )
