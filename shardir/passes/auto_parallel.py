"""The pass that stands for the whole pipeline, with `parallelize`'s keywords as its options."""

from collections.abc import Iterable
from dataclasses import dataclass, make_dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.compile_stage import is_localized
from shardir.dialects.pending import require_none_pending
from shardir.dialects.settings import options_of, update_options
from shardir.options.definitions import OPTIONS, Options
from shardir.passes.adding import add_passes
from shardir.passes.driver import PassGroup, run_passes
from shardir.passes.finishing import finishing_part, is_lowered
from shardir.passes.order import PIPELINE, WITH_SKIPPING
from shardir.passes.pipeline import Entry
from shardir.support.errors import ShardirError

# The other options have had their effect by the end of the trace.
_PASS_OPTIONS = {
    name: option.kind.in_pipeline for name, option in OPTIONS.items() if not option.traced
}

# xDSL takes a pass's options from its dataclass fields.
_WithOptions: Any = make_dataclass(
    "_WithOptions",
    [(name, type_ | None, None) for name, type_ in _PASS_OPTIONS.items()],
    frozen=True,
)


@dataclass(frozen=True)
class AutoParallel(_WithOptions, PassGroup):
    """Runs every pass from `inline` to `declare-twins`, to give one program for all ranks.

    Needs a program with a mesh. Its options are `parallelize`'s keywords: it stores them in the
    module, where the other passes read them. A pass that finds its work done leaves the program
    alone, so this also finishes a program that is partly compiled. One that is lowered is checked,
    and never repaired. It gives the dense form, or with `skip_rows=true` the packed one.
    Each entry of `passes` may begin with its point, as in `lowered:cse`.
    """

    name = "auto-parallel"

    def __post_init__(self) -> None:
        Options(**self._given())  # so that a bad value is refused before any pass runs

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        run_passes(op, [self], pipeline=PIPELINE)

    def expand(self, module: ModuleOp) -> Iterable[Entry]:
        given = self._given()
        add_passes(module, Options(passes=given.pop("passes", None)).passes)
        if is_localized(module):
            require_none_pending(module)
            return []
        lowered = is_lowered(module)
        if lowered:
            _require_unchanged(options_of(module), given)
        update_options(module, **given)
        if lowered:
            return finishing_part(PIPELINE)
        return WITH_SKIPPING if self.skip_rows else PIPELINE

    def _given(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _PASS_OPTIONS}
        return {name: value for name, value in values.items() if value is not None}


def _require_unchanged(options: Options, given: dict[str, Any]) -> None:
    """Refuses new options for a compiled program, but for a cluster to report on."""
    for name, value in given.items():
        differs = (value or None) != (getattr(options, name) or None)  # 0 and False mean unset
        if differs and name != "cluster":
            raise ShardirError(
                f"the program is compiled already, so {name} cannot change; use the exported one"
            )
