"""Records how far a program has come through the passes.

The record is stored on the module, so a program that was saved halfway can carry on.
"""

from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.module_attributes import read_attributes, write_attributes


class CompileStage(IntEnum):
    """The three points of a compile that decide which passes may still run."""

    EXPORTED = 0
    """Passes may still change where state lies."""
    PLACED = 1
    """Each state has its final layout, and every value that is loaded, stored or persisted has that
    layout too.
    """
    LOCALIZED = 2
    """The program is one rank's."""


@dataclass(frozen=True)
class CompileRecord:
    """What passes have done that the ops do not show. Each field is stored as `shardir.<name>`."""

    plan_note: str | None = None
    """Why the pass `plan` may have missed the best plan."""
    stage_starts: tuple[str, ...] | None = None
    """Once `stages` has run, the module that begins each pipeline stage after the first."""
    first_pass: tuple[str, ...] | None = None
    """The ops that need the whole batch, for which `pipeline` has added a first pass over the
    microbatches.
    """
    rows_kept: tuple[str, ...] | None = None
    """Once `skip-rows` has run, what keeps it from skipping more, in words for the report."""
    offloaded: tuple[str, ...] | None = None
    """The kinds of state that lie on the host, if a memory limit has chosen them."""
    recomputed: bool = False
    """Whether `recompute` has run."""
    savings: dict[str, Any] | None = None
    """What `fit-memory` chose and what that costs, for the report."""
    placed: bool = False
    """Whether the program has reached `CompileStage.PLACED`."""
    rank: int | None = None
    """Once `localize` has run, the rank whose program this is."""

    @property
    def stage(self) -> CompileStage:
        if self.rank is not None:
            return CompileStage.LOCALIZED
        return CompileStage.PLACED if self.placed else CompileStage.EXPORTED


_FIELDS = [field.name for field in fields(CompileRecord)]


def record_of(module: ModuleOp) -> CompileRecord:
    """Returns what passes have recorded on a module."""
    return CompileRecord(**read_attributes(module, _FIELDS))


def update_record(module: ModuleOp, **changes: Any) -> None:
    """Stores new values for some fields of the module's `CompileRecord`."""
    record = CompileRecord(**changes)  # refuses a name that is no field
    write_attributes(module, {name: getattr(record, name) for name in changes})


def compile_stage(module: ModuleOp) -> CompileStage:
    """Returns how far a program has come through the passes."""
    return record_of(module).stage


def is_localized(module: ModuleOp) -> bool:
    """Returns whether a program is one rank's."""
    return compile_stage(module) is CompileStage.LOCALIZED
