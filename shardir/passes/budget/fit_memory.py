"""The pass that meets a memory limit by tiles, recomputation and offloaded activations."""

from collections import Counter
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.compile_stage import record_of, update_record
from shardir.dialects.dist.schedule import is_pipelined
from shardir.dialects.module import steps_of
from shardir.dialects.settings import update_options
from shardir.passes.budget.fitting import Choice, Fitter, Outcome
from shardir.passes.cost import room_of
from shardir.passes.driver import pipeline_of
from shardir.passes.pipeline import Pipeline
from shardir.passes.searching.decisions import Decision, decide
from shardir.passes.searching.effort import Effort
from shardir.passes.searching.questions import question_about

RELAXATION = 1.1
"""The report says what a limit this many times as high would save."""


@dataclass(frozen=True)
class FitMemory(ModulePass):
    """Chooses tiles, and tensors to recompute or offload, that meet a memory limit in the least time.

    Needs `insert-reshards`. It acts under `memory_limit`, where it chooses whichever of `tiles`,
    `recompute` and `offload` is unset, and under `recompute=auto`, whose limit is otherwise the device's memory.
    A program that fits stays as it is. First come the tiles that repeat nothing. Then it takes what
    frees a byte at the peak most cheaply, so a pointwise op is repeated before a product. Each
    stage meets the limit on its own. If nothing fits, all that helps is done. After
    `time_limit`, the first choice that fits stands.
    """

    name = "fit-memory"

    memory_limit: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        options = update_options(op, memory_limit=self.memory_limit)
        record = record_of(op)
        is_too_late = record.savings is not None or record.placed or is_pipelined(op)
        has_choices = options.chooses_tiles or options.drops_tensors or options.chooses_offload
        if is_too_late or not steps_of(op) or not has_choices:
            return
        fitter = Fitter(op, pipeline_of(ctx))
        decision = decide_fit(fitter, pipeline_of(ctx))
        choice: Choice = tuple(map(int, decision["choice"]))
        if any(choice):
            savings = decision["savings"] | {"tiles": fitter.apply(choice, op)}
            update_record(op, savings=savings)


def decide_fit(fitter: Fitter, pipeline: Pipeline) -> Decision:
    """Returns the `choice` that meets the limit, its `seconds` and `bytes`, and its `savings`."""
    limit = room_of(fitter.module)

    def search(effort: Effort) -> Decision:
        found = fitter.fit(limit, effort)
        savings = _savings(fitter, found, limit) if any(found.choice) else None
        figures = {"seconds": found.seconds, "bytes": found.bytes}
        return {"choice": found.choice, "savings": savings, **figures}

    return decide(question_about("fitting the memory limit", fitter.module, pipeline), search)


def _savings(fitter: Fitter, found: Outcome, limit: int) -> dict[str, object]:
    """Returns what the report says of a choice: its price, and what a higher limit would save."""
    plain = fitter.plain
    dropped = Counter(
        move.dropped[0].value.op.name
        for move in fitter.made(found.choice)
        if move.dropped and not move.offloads
    )
    relaxed_limit = RELAXATION * limit
    relaxed_seconds = plain.seconds
    if plain.bytes > relaxed_limit:
        predicted_seconds, _ = fitter.predict(relaxed_limit, found)
        relaxed_seconds = max(predicted_seconds, plain.seconds)
    return {
        "recomputed": {name.partition(".")[2]: count for name, count in dropped.items()},
        "plain_bytes": plain.bytes,
        "added_seconds": found.seconds - plain.seconds,
        "more_bytes": int(relaxed_limit),
        "saved_seconds": max(found.seconds - relaxed_seconds, 0.0),
    }
