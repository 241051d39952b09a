"""The `skip-rows` pass, which makes the packed form of a program."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from shardir.dialects.annotations import REPLICATED, SITE
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.blocks.stacks import stacks_of
from shardir.dialects.compile_stage import record_of, update_record
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.module import steps_of
from shardir.dialects.settings import options_of
from shardir.passes.blocks.fold_stacks import fold_stacks
from shardir.passes.dead_code import erase_dead_ops
from shardir.passes.sharding.inference import is_open
from shardir.passes.skipping.deferring import defer_outputs
from shardir.passes.skipping.explaining import named, what_keeps_rows
from shardir.passes.skipping.facts import StepFacts
from shardir.passes.skipping.packer import Packer
from shardir.passes.skipping.parts import Parts, choose_parts, lay_out_batch
from shardir.passes.skipping.plan_builder import PlanBuilder, costs_of
from shardir.passes.skipping.row_sets import EVERYTHING
from shardir.passes.skipping.sites import Sites, Space
from shardir.passes.unfolding.stacks import unfold_stacks


@dataclass(frozen=True)
class SkipRows(ModulePass):
    """Packs the rows of the batch that can change the result, so that no op computes the others.

    Runs between `plan` and `propagate`. The ops' rules and the attention masks tell which rows each
    op must compute, and which are equal. A new function, `@rows.plan`, works them out on the
    host for each batch, and deals whole examples or documents to the data ranks and microbatches so
    that all get equal work. Its results are indices, which the step takes as further arguments, and
    whose lengths are new symbols. An op that mixes positions runs on whole examples, and one that
    mixes examples on the dense tensor. A program that could skip nothing stays as it is.

    With `defer`, a call that returns a loss gives an empty tensor for its logits and other wide
    outputs, which would need every row. Its caller must get those from the dense program.
    """

    name = "skip-rows"

    defer: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not can_skip_rows(op):
            return
        was_folded = bool(stacks_of(op))
        unfold_stacks(op)  # which rows a layer needs depends on the layers after it
        (step,) = steps_of(op)
        if self.defer:
            defer_outputs(op, step)
        update_record(op, rows_kept=tuple(_pack(op, step)))
        erase_dead_ops(step.body.block, only=lambda each: isinstance(each, AtenOp))
        if was_folded:
            fold_stacks(op)


def can_skip_rows(module: ModuleOp) -> bool:
    """Returns whether the pass is allowed, has not run, and comes before the layouts are set."""
    steps = steps_of(module)
    is_wanted = options_of(module).skip_rows and record_of(module).rows_kept is None
    return is_wanted and len(steps) == 1 and is_open(steps[0])


def _pack(module: ModuleOp, step: FuncOp) -> list[str]:
    """Packs the step if that can pay and is safe. Returns what keeps the rows that stay."""
    batch_end = convention_of(module).end_of_batch(len(step.args))
    batch = [value for value in step.args[:batch_end] if is_tensor(value)]
    if not batch or any(0 in tensor_of(value).shape[:2] for value in batch):
        return []
    facts = StepFacts(step, batch)
    sites = Sites(facts)
    parts = choose_parts(module, facts, sites)
    if not _can_gain(facts, sites, parts):
        return what_keeps_rows(sites)
    if obstacle := _obstacle(module, facts, sites, parts):
        return [obstacle]
    reasons = what_keeps_rows(sites)
    lay_out_batch(module, parts, batch, facts)
    plan = PlanBuilder(step, batch_end, facts, sites, parts)
    Packer(facts, sites, plan).run()
    plan.finish()
    return reasons


def _can_gain(facts: StepFacts, sites: Sites, parts: Parts) -> bool:
    """Returns whether any batch could make a product smaller, or spread it better."""
    costs = costs_of(facts, sites)
    has_documents = any(each.pattern.documents for each in facts.attentions.values())
    if has_documents and parts.examples_move and costs.by_pair:
        return True
    return any(space.is_shared or space.rows != EVERYTHING for space in costs.by_slot)


def _obstacle(module: ModuleOp, facts: StepFacts, sites: Sites, parts: Parts) -> str | None:
    """Returns why a step must stay dense, though it has rows to skip."""
    if not parts.can_hold(facts.host.examples):
        return (
            f"a wide value is needed for the whole batch, and its {facts.host.examples} examples "
            f"may not divide into {parts.count} equal parts"
        )
    spaces: dict[int | None, Space | None] = {}
    for op in filter(_draws_by_shard, facts.ops):
        site = sites.of_ops.get(op)
        space = site and site.space
        # A call may have to run again as another program, and a recomputed op must draw the same.
        may_differ = SITE.is_on(op) and spaces.setdefault(SITE.get(op), space) != space
        if may_differ or convention_of(module).is_call:
            return f'{named(op)} draws numbers for every row; rng="exact" lets rows be skipped'
    return None


def _draws_by_shard(op: Operation) -> bool:
    return isinstance(op, AtenOp) and op.is_random and not REPLICATED.get(op, False)
