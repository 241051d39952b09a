"""The built-in passes and their order, shared by the API and the command line."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, make_dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.compile_stage import is_localized
from shardir.dialects.dist.layout import Layout
from shardir.dialects.settings import options_of, update_options
from shardir.errors import ShardirError
from shardir.options import OPTIONS, Options
from shardir.passes.attention.fold_masks import FoldMasks
from shardir.passes.canonicalize import Canonicalize
from shardir.passes.dead_code import DeadCode
from shardir.passes.driver import PassGroup
from shardir.passes.experts.capture_experts import CaptureExperts
from shardir.passes.finishing import FINISHING, is_lowered
from shardir.passes.fusion.fuse import Fuse
from shardir.passes.localizing.localize import Localize
from shardir.passes.partitioning import PARTITIONING
from shardir.passes.pinning.pin_plan import PinPlan
from shardir.passes.pinning.pin_state import PinState
from shardir.passes.pinning.pins import format_pins
from shardir.passes.pipelining.stages import Stages
from shardir.passes.planning.plan import Plan
from shardir.passes.verify_sharding import VerifySharding

PIPELINE: tuple[type[ModulePass], ...] = (Canonicalize, CaptureExperts, FoldMasks, Plan, *PARTITIONING, VerifySharding)


def pipeline_for(pinned: Mapping[str, Layout]) -> list[ModulePass]:
    """The pipeline for a program that shares state with earlier ones. `pinned` has the layouts of what exists."""
    passes = [pass_() for pass_ in PIPELINE]
    if not pinned:
        return passes
    pins, stages = format_pins(pinned), PIPELINE.index(Stages)
    return [PinPlan(pins), *passes[:stages], PinState(pins), *passes[stages:]]


_PASS_OPTIONS = {name: option.kind.in_pipeline for name, option in OPTIONS.items() if not option.traced}

# xDSL takes a pass's options from its dataclass fields.
_WithOptions: Any = make_dataclass(
    "_WithOptions", [(name, type_ | None, None) for name, type_ in _PASS_OPTIONS.items()], frozen=True
)


@dataclass(frozen=True)
class AutoParallel(_WithOptions, PassGroup):
    """Runs every pass from `canonicalize` to `verify-sharding`, which gives one program for all ranks.

    Needs a program with a mesh. Its options are `parallelize`'s keywords: it stores them in the module, where the
    other passes read them. A pass that finds its work done leaves the program alone, so this also finishes a program
    that is partly compiled. One that is lowered is checked, and never repaired.
    """

    name = "auto-parallel"

    def __post_init__(self) -> None:
        Options(**self._given())  # so that a bad value is refused before any pass runs

    def expand(self, module: ModuleOp) -> Iterable[ModulePass]:
        if is_localized(module):
            return []
        lowered = is_lowered(module)
        if lowered:
            _require_unchanged(options_of(module), self._given())
        update_options(module, **self._given())
        return [pass_() for pass_ in (FINISHING if lowered else PIPELINE)]

    def _given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PASS_OPTIONS if getattr(self, name) is not None}


def _require_unchanged(options: Options, given: dict[str, Any]) -> None:
    """Only the cluster may change in a compiled program, for a report on other hardware."""
    for name, value in given.items():
        if name != "cluster" and (value or None) != (getattr(options, name) or None):
            raise ShardirError(f"the program is compiled already, so {name} cannot change; use the exported one")


PASSES: dict[str, type[ModulePass]] = {
    pass_.name: pass_ for pass_ in (AutoParallel, *PIPELINE, Localize, Fuse, DeadCode, PinPlan, PinState)
}
"""The built-in passes, by name."""
