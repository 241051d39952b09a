"""The pass that stands for one point of the pipeline."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from shardir.passes.driver import PassGroup, run_passes
from shardir.passes.order import PIPELINE
from shardir.passes.pipeline import Entry


@dataclass(frozen=True)
class AddedPasses(PassGroup):
    """Runs the passes that `passes=` has added at one `point`, as `auto-parallel` does there.

    It is for running the pipeline pass by pass. `imported` comes before `canonicalize`, `sharded`
    after `insert-reshards`, and `lowered` after `lower-reshard`. The module lists the passes in
    `shardir.passes`, and each leaves that list once it has run.
    """

    name = "added-passes"

    point: Literal["imported", "sharded", "lowered"] = "imported"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        run_passes(op, [self], pipeline=PIPELINE)

    def expand(self, module: ModuleOp) -> Iterable[Entry]:
        return PIPELINE.only(self.point).entries
