"""The pass that chooses the parameters' layouts, and under a memory limit the ZeRO stage too."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.compile_stage import record_of, update_record
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.types import open_layout_of
from shardir.dialects.module import layouts_in, states_of, steps_of
from shardir.dialects.settings import options_of, update_options
from shardir.options.kinds import AUTO
from shardir.passes.driver import pipeline_of
from shardir.passes.pipeline import Pipeline
from shardir.passes.planning.megatron import plan_megatron
from shardir.passes.planning.offloading import best_with_offload
from shardir.passes.planning.refusal import refusal
from shardir.passes.planning.search import PlanSearch
from shardir.passes.planning.trials import Proposal, TrialOptions
from shardir.passes.planning.variables import free_axes, free_variables
from shardir.passes.remarks import remark
from shardir.passes.searching.decisions import Decision, decide
from shardir.passes.searching.effort import Effort
from shardir.passes.searching.questions import question_about
from shardir.passes.sharding.inference import is_open


@dataclass(frozen=True)
class Plan(ModulePass):
    """Chooses layouts for the parameters that have none, and options that meet `memory_limit`.

    `plan=megatron` hints blocks by column and then by row, and embeddings and heads by vocabulary.
    `plan=auto` minimises the predicted step time within `memory_limit`, and keeps the layouts that
    are written. With neither, a program that already splits its model is left to `propagate`,
    unless it has a memory limit. After `time_limit` seconds, by default 30, the best plan so far
    that fits stands.

    Under a limit it also chooses `zero`, and with it `zero_group`, if they are unset, and the
    state to offload if `offload` is. It resolves
    `microbatches=auto`. Each candidate is costed with the tiles and the recomputation that
    `fit-memory` would add to it.
    """

    name = "plan"

    plan: str | None = None
    memory_limit: int | None = None
    time_limit: float | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        options = update_options(op, **vars(self))
        if not any(map(is_open, steps_of(op))):
            return
        has_limit = options.memory_limit is not None
        kind = options.plan or ("given" if not has_limit and _is_annotated(op) else "auto")
        if kind == "megatron":
            plan_megatron(op)
        axes = free_axes(op) if kind == "auto" else ()
        has_layouts_to_choose = axes and free_variables(op)
        if has_layouts_to_choose or has_limit or options.microbatches == AUTO:
            _plan(op, axes, pipeline_of(ctx))


def _plan(module: ModuleOp, axes: Axes, pipeline: Pipeline) -> None:
    """Writes the best layouts and options into `module`, or raises if none fit."""
    question = question_about("planning", module, pipeline, axes)
    decision = decide(question, lambda effort: _best(module, axes, effort, pipeline))
    Proposal.from_data(decision["proposal"], module).apply(module)
    TrialOptions(**decision["options"]).apply(module)
    if decision["offloaded"]:
        update_record(module, offloaded=tuple(decision["offloaded"]))
    if decision["cut_short"]:
        note = "the search stopped at its time_limit; this is its best plan so far"
        update_record(module, plan_note=note)
        remark(module, note)


def _best(module: ModuleOp, axes: Axes, effort: Effort, pipeline: Pipeline) -> Decision:
    options = options_of(module)
    search, best = best_with_offload(module, lambda copy: PlanSearch(copy, axes, effort, pipeline))
    if options.memory_limit is not None and best.bytes > options.memory_limit:
        raise refusal(search, best)
    microbatches = best.microbatches if options.microbatches == AUTO else None
    chosen = best.options._replace(microbatches=microbatches)
    on_host = record_of(search.module).offloaded
    return {"proposal": best.proposal.as_data(), "options": chosen._asdict(), "offloaded": on_host}


def _is_annotated(module: ModuleOp) -> bool:
    """Returns whether the user has already split more than the batch."""
    split_axes = {axis for layout in layouts_in(module) for axis in layout.split_axes}
    has_hints = any(
        state.hint or open_layout_of(state.type) for state in states_of(module).values()
    )
    return has_hints or any(not axis.splits_batch for axis in split_axes)
