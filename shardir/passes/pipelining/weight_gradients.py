"""Splitting a stage's backward pass into what the previous stage waits for, and weight gradients, which can wait."""

from collections.abc import Collection, Mapping, Sequence

from xdsl.ir import Block, Operation

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.attributes import to_attr
from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.schedule import Task, TaskPhase
from shardir.dialects.rules.op import RuledOp
from shardir.dialects.rules.rule import factors_in
from shardir.passes.pipelining.outline import is_crossing
from shardir.passes.pipelining.placement import producers


def separate_convolutions(block: Block) -> None:
    """One op gives both gradients of a convolution. This makes it two, so that they can run apart."""
    for op in list(block.ops):
        if isinstance(op, AtenOp) and op.name == "aten.convolution_backward" and all(op.arg("output_mask")[:2]):
            builder, bias = Builder(op), op.arg("output_mask")[2]
            halves = [([True, False, False], op.result_types[:1]), ([False, True, bias], op.result_types[1:])]
            results = []
            for mask, types in halves:
                attributes = op.attributes | {"output_mask": to_attr(mask)}
                half = op.create(operands=op.operands, result_types=types, attributes=attributes)
                results += builder.insert(half).results
            erase(op, results)


def with_weight_tasks(tasks: Mapping[Task, list[Operation]], stages: Collection[int]) -> dict[Task, list[Operation]]:
    """`tasks`, with the backward task of each of `stages` split in two."""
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
    """What other tasks wait for, and the gradients that are too cheap to put off, such as a norm's or a bias's.

    Those would keep large operands alive to save next to no time. If nothing waits, as for stage 0, none is urgent.
    """
    awaited = _with_producers({op for op in ops if is_crossing(op) or _users(op) & in_other_tasks}, ops)
    if not awaited:
        return awaited
    dear = set[Operation]()
    for op in ops:
        if op not in awaited and (_is_product(op) or dear.intersection(producers(op))):
            dear.add(op)
    return _with_producers(awaited | set(ops).difference(_with_producers(dear, ops)), ops)


def _with_producers(roots: set[Operation], ops: Sequence[Operation]) -> set[Operation]:
    """`roots`, and those of `ops` that they depend on."""
    found = set(roots)
    for op in reversed(ops):
        if op in found:
            found.update(producers(op))
    return found.intersection(ops)


def _users(op: Operation) -> set[Operation]:
    return {use.operation for result in op.results for use in result.uses}


def _is_product(op: Operation) -> bool:
    """Whether an op sums over a factor that two of its operands share, as a matmul does."""
    if not isinstance(op, RuledOp):
        return False
    rule = op.rule
    return any(sum(factor in factors_in(dims) for dims in rule.operands) > 1 for factor in rule.reduced(0))
