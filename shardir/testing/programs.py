"""The forms of `check` that take a `Program`."""

from collections.abc import Container, Mapping
from typing import Any

import torch

from shardir.dialects.convention import convention_of
from shardir.dialects.verifier import verify
from shardir.ir.program import Program
from shardir.options.definitions import Options
from shardir.passes.adding import add_passes
from shardir.passes.manager import PassManager
from shardir.support.errors import ShardirError
from shardir.testing.deviations import Deviation
from shardir.testing.each_pass import EachPassCheck, require_exact_draws


def check_passes(
    program: Program, batch: Any, passes: Any, rtol: float | None, atol: float
) -> list[Deviation]:
    """Compiles a copy of `program` with `passes`, and raises if any pass changes its result."""
    module = _copy_with(program, passes).module
    each = EachPassCheck(module, batch, rtol, atol)
    PassManager("auto-parallel").run(module, each.after)
    if not each.deviations:
        raise ShardirError(
            "the program is compiled already, so there is nothing to compare it with; give its "
            "model too, as in check(model, batch, program)"
        )
    return each.deviations


def prepared_for_model(
    program: Program, optimizer: torch.optim.Optimizer | None, options: Mapping[str, Any]
) -> Program:
    """Returns a copy of a program that is to be compared with a model, or raises if it cannot."""
    refuse_keywords(options, but=("passes", "clip_grad_norm"))
    program = _copy_with(program, options.get("passes"))
    require_exact_draws(program.module)
    if convention_of(program.module).training != (optimizer is not None):
        has = "has no update, so leave out" if optimizer else "is a training step, so it needs"
        raise ShardirError(f"the program {has} optimizer=")
    return program


def refuse_keywords(keywords: Mapping[str, Any], but: Container[str] = ("passes",)) -> None:
    """Raises if an argument is given that a program has fixed when it was exported."""
    for name, value in keywords.items():
        if value is not None and name not in but:
            raise ShardirError(f"check cannot take {name} with a Program, which has its own")


def _copy_with(program: Program, passes: Any) -> Program:
    verify(program.module)  # it may have been edited in place
    program = program.clone()
    add_passes(program.module, Options(passes=passes).passes)
    return program
