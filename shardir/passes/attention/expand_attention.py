"""The `expand-attention` pass, and its expansion for Ulysses. That for a ring is in `ring`."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.aten.attention_masks import attentions_in
from shardir.dialects.aten.attention_shards import ring_of
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.types import layout_of, with_layout
from shardir.dialects.module import steps_of
from shardir.dialects.rules.assignment import Assignment, complete
from shardir.dialects.rules.op import assignment_for
from shardir.dialects.rules.rule import Label
from shardir.passes.attention.copies import Copies
from shardir.passes.attention.ring import ring
from shardir.passes.dead_code import erase_dead_producers
from shardir.passes.remarks import remark


@dataclass(frozen=True)
class ExpandAttention(ModulePass):
    """Replaces each attention op that `context-parallel` has marked by local ops and the
    communication between them.

    Needs `insert-reshards`. "ulysses" reshards the operands from a split sequence to split heads,
    and the results back. "ring" passes keys and values on with `dist.shift` while it attends to the
    ones that it has, and leaves out the hops that a window hides. A length that does not divide is
    padded with `dist.resize`. The backward reuses what the forward has resharded. An op whose
    sequence is not split only loses its mark.
    """

    name = "expand-attention"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in steps_of(op):
            copies = Copies()
            results = list[SSAValue]()
            for attention in attentions_in(function):
                if attention.arg("context_parallel"):
                    expanded = _expand(Builder(attention), attention, copies)
                    erase(attention, expanded)
                    results += expanded
            erase_dead_producers(result.owner for result in results)


def _expand(b: Builder, op: AtenOp, copies: Copies) -> list[SSAValue]:
    """Emits a marked op's method, and returns the values that replace its results."""
    assignment = assignment_for(op)
    sequence = assignment.splits[op.rule.names["query"]]
    if op.arg("context_parallel") == "ring" and algebra.axes_of(sequence):
        if found := ring_of(sequence):
            return ring(b, op, copies, *found)
        split = algebra.format_dim(sequence)
        remark(op, f"no ring fits a sequence that is split as {split}, so heads are split instead")
    return _ulysses(b, op, copies, assignment)


def _ulysses(b: Builder, op: AtenOp, copies: Copies, assignment: Assignment) -> list[SSAValue]:
    """Runs the op on whole sequences, with the split of heads that has the smallest shards."""
    args = {name: value for name, value in op.args.items() if name != "context_parallel"}
    rule = op.make_rule(replace(op.signature, args=args))
    splits = {label: assignment.splits[factor] for label, factor in op.rule.names.items()}
    options = []
    for by_label in _without_split_keys(splits):
        by_factor = {rule.names[label]: dim for label, dim in by_label.items()}
        options.append(replace(assignment, rule=rule, splits=complete(rule, by_factor)))
    best = min(options, key=lambda option: option.results[0].largest_shard)
    return _run_as(b, op, copies, best, args)


def _without_split_keys(splits: dict[Label, Dim]) -> list[dict[Label, Dim]]:
    """Returns the ways to move the sequence's axes onto the heads.

    They go to the groups of heads, or to the heads within each group, whose keys are then gathered.
    """
    sequence = splits["query"]
    others = {label: dim for label, dim in splits.items() if label != "query"}
    axes = algebra.axes_of(sequence)
    if not axes or any(axis.is_microbatch for axis in axes):
        return [splits]
    heads = [label for label in ("group", "repeat") if label in splits]
    return [others | {label: algebra.subdivisions(splits[label], axes)[0]} for label in heads]


def _run_as(
    b: Builder, op: AtenOp, copies: Copies, assignment: Assignment, args: dict[str, object]
) -> list[SSAValue]:
    """Emits the op in the layouts of `assignment`, and moves its results back to their own."""
    inputs = zip(op.operands, assignment.operands, strict=True)
    operands = [copies.get(b, value, layout) for value, layout in inputs]
    outputs = zip(op.results, assignment.results, strict=True)
    types = [with_layout(value, layout) for value, layout in outputs]
    results = b.op(op.name.removeprefix("aten."), operands, types, **args)
    return [
        copies.get(b, new, layout_of(old)) for new, old in zip(results, op.results, strict=True)
    ]
