"""Values of the whole batch that microbatches need, such as a router's token counts or a contrastive loss's logits.

A first pass over the microbatches repeats just the ops that these values come from, and keeps no activations. The
values, and the gradients that need all rows too, are then computed once. After that the step's own loop is ordinary
accumulation, and gives the gradient of the whole batch.
"""

import math
from collections.abc import Container, Mapping, Sequence
from os.path import basename
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from shardir.dialects.annotations import SITE
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.origin import origin_of
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.dist.types import tensor_of
from shardir.passes.dead_code import erase_dead_producers
from shardir.passes.pipelining.membership import (
    cause_of,
    computes_on_microbatch,
    depending_on_weights,
    loop_of,
    refusal,
    spans_microbatches,
)
from shardir.passes.pipelining.placement import WEIGHTS, producers


class FirstPass(NamedTuple):
    loop: set[Operation]
    """The copies that run for each microbatch."""
    whole_batch: set[Operation]
    """The ops that then run once, on all rows."""
    causes: tuple[str, ...] = ()
    """The ops of the model that need the whole batch, each with its place."""


def derive_first_pass(
    ops: Sequence[Operation], states: Mapping[str, StateOp], may_wait: Container[Operation]
) -> FirstPass:
    """Adds the first pass to the block. It is empty if no microbatch needs a value that depends on all of them."""
    needed = _needed_reductions(ops, states, may_wait)
    if not needed:
        return FirstPass(set(), set())
    upstream = _with_ancestors(ops, needed)
    causes = _causes(upstream, needed)
    _refuse_layers(ops, causes, states)
    repeated = loop_of([op for op in upstream if op not in causes], states, scatter_gradients=False)
    if any(isinstance(op, AtenOp) and op.is_random and not SITE.is_on(op) for op in repeated):
        raise refusal(needed[0])  # the copy would get other random numbers

    earliest = (cause_of(op) for op in needed if causes[op] is op)
    first = FirstPass(set(), set(), tuple(dict.fromkeys(map(_described, earliest))))
    copies = dict[SSAValue, SSAValue]()
    for op in upstream:
        operands = [copies.get(operand, operand) for operand in op.operands]
        if op in repeated:
            copy = op.create(operands=operands, result_types=op.result_types, attributes=dict(op.attributes))
            first.loop.add(Builder(op).insert(copy))
            copies.update(zip(op.results, copy.results, strict=True))
        elif op in causes or any(value.owner in first.loop or value.owner in first.whole_batch for value in operands):
            op.operands = operands
            first.whole_batch.add(op)
    erase_dead_producers(repeated)
    return first


def _described(op: Operation) -> str:
    origin = origin_of(op)
    return f"{op.name} at {basename(origin.file)}:{origin.line}" if origin.file else op.name


def _causes(ops: Sequence[Operation], reductions: Sequence[Operation]) -> dict[Operation, Operation]:
    """Each op that follows from one of `reductions`, with the earliest of them."""
    causes = {op: op for op in reductions}
    for op in ops:
        if earlier := next((causes[source] for source in producers(op) if source in causes), None):
            causes[op] = earlier
    return causes


def _needed_reductions(
    ops: Sequence[Operation], states: Mapping[str, StateOp], may_wait: Container[Operation]
) -> list[Operation]:
    """The reshards across microbatches that depend on a parameter, and that some microbatch's work depends on."""
    from_weights = depending_on_weights(ops, states)
    feeding = _with_ancestors(ops, [op for op in ops if computes_on_microbatch(op) and op not in may_wait])
    return [op for op in feeding if op in from_weights and spans_microbatches(op)]


def _with_ancestors(ops: Sequence[Operation], roots: Sequence[Operation]) -> list[Operation]:
    found = set(roots)
    for op in reversed(ops):
        if op in found:
            found.update(producers(op))
    return [op for op in ops if op in found]


def _refuse_layers(
    ops: Sequence[Operation], causes: Mapping[Operation, Operation], states: Mapping[str, StateOp]
) -> None:
    """A layer among the whole-batch ops would hold all rows' activations, which microbatches are there to avoid.

    That is so with batch norm. A learned scalar, such as a temperature, makes no layer.
    """
    weights = set[Operation]()
    for op in ops:
        sources = producers(op)
        if isinstance(op, LoadOp):
            if states[op.symbol].role in WEIGHTS and math.prod(tensor_of(op.results[0]).shape) > 1:
                weights.add(op)
        elif sources and weights.issuperset(sources) and len(sources) == len(op.operands):
            weights.add(op)
        elif op in causes and not weights.isdisjoint(sources):
            raise refusal(causes[op])
