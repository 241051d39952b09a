"""Splits a stage's backward pass in two, for schedules such as zero-bubble.

One half is what the previous stage waits for. The other is the weight gradients, which can wait.
"""

from collections.abc import Collection, Mapping, Sequence

from xdsl.ir import Attribute, Block, Operation, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.attributes import to_attr
from shardir.dialects.builder import Builder, copy_of, erase
from shardir.dialects.dist.schedule import Task, TaskPhase
from shardir.dialects.rules.op import RuledOp
from shardir.dialects.rules.rule import factors_in
from shardir.passes.dataflow import backward_slice, consumers, producers
from shardir.passes.pipelining.tasks import is_crossing


def separate_convolutions(block: Block) -> None:
    """Gives a convolution's input and weight gradients an op each, so that they can run apart."""
    for op in list(block.ops):
        if not isinstance(op, AtenOp) or op.name != "aten.convolution_backward":
            continue
        for_input, for_weight, for_bias = op.arg("output_mask")
        if for_input and for_weight:
            of_input = _with_outputs(op, [True, False, False], op.result_types[:1])
            of_weights = _with_outputs(op, [False, True, for_bias], op.result_types[1:])
            erase(op, [*of_input, *of_weights])


def _with_outputs(op: AtenOp, mask: list[bool], types: Sequence[Attribute]) -> Sequence[SSAValue]:
    copy = copy_of(op, result_types=types)
    copy.attributes["output_mask"] = to_attr(mask)
    return Builder(op).insert(copy).results


def with_weight_tasks(
    tasks: Mapping[Task, list[Operation]], stages: Collection[int]
) -> dict[Task, list[Operation]]:
    """Returns `tasks`, with the backward task of each of `stages` split in two."""
    in_loop = {op for ops in tasks.values() for op in ops}
    split: dict[Task, list[Operation]] = {}
    for task, ops in tasks.items():
        if task.phase == TaskPhase.BACKWARD and task.stage in stages:
            urgent = _urgent(ops, in_loop.difference(ops))
            split[task] = [op for op in ops if op in urgent]
            split[Task(task.stage, TaskPhase.WEIGHTS)] = [op for op in ops if op not in urgent]
        else:
            split[task] = ops
    return split


def _urgent(ops: Sequence[Operation], in_other_tasks: set[Operation]) -> set[Operation]:
    """Returns the ops of a backward task that must not be put off.

    They are what other tasks wait for, and the cheap gradients, such as a norm's or a bias's. Those
    would keep large operands alive to save next to no time. If nothing waits, as for stage 0, no op
    is urgent.
    """
    exits = (op for op in ops if is_crossing(op) or not in_other_tasks.isdisjoint(consumers(op)))
    awaited = set(backward_slice(exits, ops))
    if not awaited:
        return awaited
    costly = set[Operation]()
    for op in ops:
        if op not in awaited and (_contracts(op) or costly.intersection(producers(op))):
            costly.add(op)
    cheap = set(ops).difference(backward_slice(costly, ops))
    return set(backward_slice(awaited | cheap, ops))


def _contracts(op: Operation) -> bool:
    """Returns whether an op sums over a factor that two operands share, as a matmul does."""
    if not isinstance(op, RuledOp):
        return False
    rule = op.rule
    in_operands = [factors_in(dims) for dims in rule.operands]
    return any(sum(factor in own for own in in_operands) > 1 for factor in rule.reduced(0))
