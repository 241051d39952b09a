"""The contents of a report, apart from their form.

They hold no ops, so they stay as they are when the program changes.
"""

from dataclasses import dataclass

from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.schedule import TaskPhase
from shardir.passes.cost import Estimate
from shardir.passes.cost.heap import Usage
from shardir.passes.cost.timing import StageSpan
from shardir.report import tables
from shardir.report.collectives import collectives_table
from shardir.report.formatting import Table
from shardir.report.replicated import replicated_table
from shardir.report.summary import summary_of


@dataclass(frozen=True)
class Facts:
    """All that the text and the page show."""

    summary: dict[str, str]
    tensors: Table
    layouts: list[Layout]
    """For each row of `tensors`, the layout to draw."""
    collectives: Table
    replicated: Table
    memory: Table
    budget: Table
    """It has no rows unless the limit took tiles or recomputation."""
    time: Table
    ranks: list[str]
    """A name for each kind of rank: one for each stage."""
    usage: list[tuple[float, Usage]]
    """The fullest rank's memory, up to each moment."""
    spans: list[StageSpan]
    seconds: float

    @property
    def splits_backward(self) -> bool:
        """Whether the schedule has calls of their own for weight gradients."""
        return any(phase_of_span(span) == TaskPhase.WEIGHTS for span in self.spans)


def gather(estimate: Estimate, skipped: str | None = None) -> Facts:
    """Works out the contents of the report for an estimate's program."""
    ranks = _rank_names(estimate)
    tensors, layouts = tables.layouts_table(estimate)
    return Facts(
        summary=summary_of(estimate, skipped),
        tensors=tensors,
        layouts=layouts,
        collectives=collectives_table(estimate),
        replicated=replicated_table(estimate.module),
        memory=tables.memory_table(estimate, ranks),
        budget=tables.budget_table(estimate.module),
        time=tables.time_table(estimate, ranks),
        ranks=ranks,
        usage=_fullest_over_time(estimate),
        spans=estimate.timing.spans,
        seconds=estimate.seconds,
    )


def phase_of_span(span: StageSpan) -> TaskPhase:
    """Reads the phase from the name of a stage's local function, such as `stage1.backward.1`."""
    parts = span.function.split(".")
    return next((phase for phase in TaskPhase if phase in parts), TaskPhase.FORWARD)


def _rank_names(estimate: Estimate) -> list[str]:
    """Names each rank that stands for others by the coordinates that tell it from the rest."""
    ranks = estimate.programs.ranks
    varying = [name for name in ranks[0] if any(coords[name] for coords in ranks)]
    if not varying:
        return ["each rank"]
    return [", ".join(f"{name} = {coords[name]}" for name in varying) for coords in ranks]


def _fullest_over_time(estimate: Estimate) -> list[tuple[float, Usage]]:
    """Gives each memory sample of the fullest rank a time. Those of one op are spread over it."""
    fullest = estimate.peaks.index(max(estimate.peaks, key=sum))
    ends = estimate.timing.ends[fullest]
    by_op = estimate.memories[fullest].usage
    return [
        (start + (end - start) * (index + 1) / len(samples), usage)
        for start, end, samples in zip([0.0, *ends], ends, by_op, strict=False)
        for index, usage in enumerate(samples)
    ]
