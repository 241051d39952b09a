"""Attention over a split sequence becomes local attention and communication."""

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
    """Replaces each attention op that `context-parallel` has marked by local ops and the communication between them.

    Needs `insert-reshards`. "ulysses" reshards the operands from a split sequence to split heads, and the results
    back. "ring" passes keys and values on with `dist.shift` while it attends to the ones that it has, and leaves out
    the hops that a window hides. A length that does not divide is padded with `dist.resize`. The backward reuses what
    the forward has resharded. An op whose sequence is not split only loses its mark.
    """

    name = "expand-attention"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in steps_of(op):
            copies, results = Copies(), list[SSAValue]()
            for attention in attentions_in(function):
                if attention.arg("context_parallel"):
                    expanded = _expand(Builder(attention), attention, copies)
                    erase(attention, expanded)
                    results += expanded
            erase_dead_producers(result.owner for result in results)


def _expand(b: Builder, op: AtenOp, copies: Copies) -> list[SSAValue]:
    assignment = assignment_for(op)
    splits = {label: assignment.splits[factor] for label, factor in op.rule.names.items()}
    if op.arg("context_parallel") == "ring" and algebra.axes_of(sequence := splits["query"]):
        if found := ring_of(sequence):
            return ring(b, op, copies, *found)
        remark(
            op, f"no ring fits a sequence that is split as {algebra.format_dim(sequence)}, so heads are split instead"
        )
    args = {name: value for name, value in op.args.items() if name != "context_parallel"}
    rule = op.make_rule(replace(op.signature, args=args))
    options = [
        replace(assignment, rule=rule, splits=complete(rule, {rule.names[x]: dim for x, dim in option.items()}))
        for option in _without_split_keys(splits)
    ]
    return _run_as(b, op, copies, min(options, key=lambda option: option.results[0].largest_shard), args)


def _without_split_keys(splits: dict[Label, Dim]) -> list[dict[Label, Dim]]:
    """The sequence's axes move to the groups of heads, or to the heads within each, whose keys are then gathered."""
    sequence, others = splits["query"], {label: dim for label, dim in splits.items() if label != "query"}
    axes = algebra.axes_of(sequence)
    if not axes or any(axis.is_microbatch for axis in axes):
        return [splits]
    heads = [label for label in ("group", "repeat") if label in splits]
    return [others | {label: algebra.subdivisions(splits[label], axes)[0]} for label in heads]


def _run_as(b: Builder, op: AtenOp, copies: Copies, assignment: Assignment, args: dict[str, object]) -> list[SSAValue]:
    operands = [copies.get(b, x, layout) for x, layout in zip(op.operands, assignment.operands, strict=True)]
    types = [with_layout(x, layout) for x, layout in zip(op.results, assignment.results, strict=True)]
    results = b.op(op.name.removeprefix("aten."), operands, types, **args)
    return [copies.get(b, new, layout_of(old)) for new, old in zip(results, op.results, strict=True)]
