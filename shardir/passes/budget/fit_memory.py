"""The pass that meets a memory limit by tiles and recomputation."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.compile_stage import record_of, update_record
from shardir.dialects.dist.schedule import is_pipelined
from shardir.dialects.module import steps_of
from shardir.dialects.settings import update_options
from shardir.passes.budget.fitting import Fitter, Outcome
from shardir.passes.cost import room_of
from shardir.passes.driver import pipeline_of
from shardir.passes.remarks import muted

MORE = 1.1
"""The report says what a limit this many times as high would save."""


@dataclass(frozen=True)
class FitMemory(ModulePass):
    """Chooses tiles, and the tensors that the backward pass computes again, to fit at the least predicted time.

    Needs `insert-reshards`. It acts under `memory_limit`, where it chooses whichever of `tiles` and `recompute` is
    unset, and under `recompute=auto`, whose limit is otherwise the device's memory. A program that fits stays as it is.
    First come the tiles that repeat nothing. Then it takes what frees a byte at the peak most cheaply, so a pointwise
    op is repeated before a product. Each stage meets the limit on its own. If nothing fits, all that helps is done.
    """

    name = "fit-memory"

    memory_limit: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        options, record = update_options(op, memory_limit=self.memory_limit), record_of(op)
        is_late = record.savings is not None or record.placed or is_pipelined(op)
        if is_late or not steps_of(op) or not (options.chooses_tiles or options.drops_tensors):
            return
        fitter, limit = Fitter(op, pipeline_of(ctx)), room_of(op)
        with muted():
            found = fitter.fit(limit)
        if any(found.choice):
            savings = _savings(fitter, found, limit)
            update_record(op, savings=savings | {"tiles": fitter.apply(found.choice, op)})


def _savings(fitter: Fitter, found: Outcome, limit: int) -> dict[str, object]:
    """What the report tells of the choice."""
    dropped = [move.dropped[0].value.op.name for move in fitter.made(found.choice) if move.dropped]
    relaxed = (
        fitter.plain.seconds
        if fitter.plain.bytes <= MORE * limit
        else fitter.predict(MORE * limit, found)[0]
    )
    return {
        "recomputed": {
            name.partition(".")[2]: dropped.count(name) for name in dict.fromkeys(dropped)
        },
        "plain_bytes": fitter.plain.bytes,
        "added_seconds": found.seconds - fitter.plain.seconds,
        "more_bytes": int(MORE * limit),
        "saved_seconds": max(found.seconds - max(relaxed, fitter.plain.seconds), 0.0),
    }
