"""Adds a first pass over the microbatches, for values of the whole batch that they need.

A router's token counts and a contrastive loss's logits are such values. The first pass repeats just
the ops that they come from, and keeps no activations. The values, and the gradients that need all
rows too, are then computed once. After that the step's own loop is ordinary accumulation, and gives
the gradient of the whole batch.
"""

import math
from collections.abc import Container, Mapping, Sequence
from os.path import basename
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from shardir.dialects.annotations import SITE
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder, copy_of
from shardir.dialects.dist.origin import origin_of
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.dist.types import tensor_of
from shardir.passes.dataflow import backward_slice, producers
from shardir.passes.dead_code import erase_dead_producers
from shardir.passes.pipelining.membership import (
    cause_of,
    computes_on_microbatch,
    depending_on_weights,
    loop_of,
    refusal,
    spans_microbatches,
)
from shardir.passes.pipelining.placement import WEIGHT_ROLES


class FirstPass(NamedTuple):
    """The ops that run before the step's own loop, to give it values of the whole batch."""

    loop: set[Operation]
    """The copies that run for each microbatch."""
    whole_batch: set[Operation]
    """The ops that then run once, on all rows."""
    causes: tuple[str, ...] = ()
    """The ops of the model that need the whole batch, each with its place."""


def derive_first_pass(
    ops: Sequence[Operation], states: Mapping[str, StateOp], may_wait: Container[Operation]
) -> FirstPass:
    """Adds the first pass to the block of `ops`, and returns it.

    It is empty if no microbatch needs a value that depends on all of them. The ops in `may_wait`
    do not count, since they can run after the loop.
    """
    needed = _needed_reductions(ops, states, may_wait)
    if not needed:
        return FirstPass(set(), set())
    upstream = backward_slice(needed, ops)
    causes = _causes(upstream, needed)
    _refuse_layers(ops, causes, states)
    repeated = loop_of([op for op in upstream if op not in causes], states, scatter_gradients=False)
    if any(isinstance(op, AtenOp) and op.is_random and not SITE.is_on(op) for op in repeated):
        raise refusal(needed[0])  # the copy would get other random numbers

    earliest = (cause_of(op) for op in needed if causes[op] is op)
    first = FirstPass(set(), set(), tuple(dict.fromkeys(map(_described, earliest))))
    _fill(first, upstream, repeated, causes)
    erase_dead_producers(repeated)
    return first


def _fill(
    first: FirstPass,
    ops: Sequence[Operation],
    repeated: Container[Operation],
    on_all_rows: Container[Operation],
) -> None:
    """Copies the `repeated` ops into the first pass, and makes what follows read the copies."""
    copies: dict[SSAValue, SSAValue] = {}
    for op in ops:
        operands = [copies.get(operand, operand) for operand in op.operands]
        owners = [operand.owner for operand in operands]
        reads_first_pass = any(x in first.loop or x in first.whole_batch for x in owners)
        if op in repeated:
            copy = Builder(op).insert(copy_of(op, operands))
            first.loop.add(copy)
            copies.update(zip(op.results, copy.results, strict=True))
        elif op in on_all_rows or reads_first_pass:
            op.operands = operands
            first.whole_batch.add(op)


def _described(op: Operation) -> str:
    origin = origin_of(op)
    return f"{op.name} at {basename(origin.file)}:{origin.line}" if origin.file else op.name


def _causes(
    ops: Sequence[Operation], reductions: Sequence[Operation]
) -> dict[Operation, Operation]:
    """Returns each op that follows from one of `reductions`, with the earliest of them."""
    causes = {op: op for op in reductions}
    for op in ops:
        if earlier := next((causes[source] for source in producers(op) if source in causes), None):
            causes[op] = earlier
    return causes


def _needed_reductions(
    ops: Sequence[Operation], states: Mapping[str, StateOp], may_wait: Container[Operation]
) -> list[Operation]:
    """Returns the reshards across microbatches that make a first pass necessary.

    Each depends on a parameter, and some microbatch's work depends on it.
    """
    from_weights = depending_on_weights(ops, states)
    work = [op for op in ops if computes_on_microbatch(op) and op not in may_wait]
    return [op for op in backward_slice(work, ops) if op in from_weights and spans_microbatches(op)]


def _refuse_layers(
    ops: Sequence[Operation], causes: Mapping[Operation, Operation], states: Mapping[str, StateOp]
) -> None:
    """Raises if an op with weights would have to run on the whole batch, as after batch norm.

    It would hold all rows' activations, which microbatches are there to avoid. A learned scalar,
    such as a temperature, makes no layer.
    """
    weights = set[Operation]()  # loads of weights, and the ops that read nothing else
    for op in ops:
        sources = producers(op)
        if isinstance(op, LoadOp):
            is_weight = states[op.symbol].role in WEIGHT_ROLES
            if is_weight and math.prod(tensor_of(op.results[0]).shape) > 1:
                weights.add(op)
        elif sources and weights.issuperset(sources) and len(sources) == len(op.operands):
            weights.add(op)
        elif op in causes and not weights.isdisjoint(sources):
            raise refusal(causes[op])
