"""The values that depend only on the batch, and are small enough for the host to compute."""

import math
from collections.abc import Hashable, Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.op import AtenOp, CallOp
from shardir.dialects.dist.origin import ORIGIN
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.sizes import Size, estimate

_NARROW = 4
"""A narrow value has at most this many numbers for each row of the batch."""


class BatchValues:
    """Knows a step's *host values*, such as its labels and its padding mask."""

    def __init__(self, step: FuncOp, batch: Sequence[SSAValue]) -> None:
        """`batch` has the step's arguments that are tensors of the batch."""
        self.examples = _count_examples(step, batch)
        shapes = [estimate(tensor_of(value).shape) for value in batch]
        self._most_elements = _NARROW * max(map(_rows_in, shapes))
        self._first: dict[Hashable, Operation] = {}
        self._originals: dict[SSAValue, SSAValue | None] = {
            argument: argument if argument in batch and self.is_narrow(argument) else None
            for argument in step.args
        }
        self.from_batch = set(batch)
        """The values that depend on the batch, whether or not the host can compute them."""
        for op in step.body.block.ops:
            self._add(op)

    def is_narrow(self, value: SSAValue) -> bool:
        return math.prod(estimate(tensor_of(value).shape)) <= self._most_elements

    def original(self, value: SSAValue) -> SSAValue | None:
        """Returns the first value that is computed as this one is, or None if it is no host value.

        The backward pass often makes a mask again, which must count as the same mask.
        """
        if value not in self._originals:  # an analysis has emitted it since
            assert isinstance(value.owner, Operation)
            self._add(value.owner)
        return self._originals[value]

    def __contains__(self, value: SSAValue) -> bool:
        return self.original(value) is not None

    def _add(self, op: Operation) -> None:
        if not self.from_batch.isdisjoint(op.operands):
            self.from_batch.update(op.results)
        if not all(map(self.__contains__, op.operands)) or not self._can_run(op):
            self._originals.update(dict.fromkeys(op.results))
            return
        attributes = tuple(item for item in op.attributes.items() if item[0] != ORIGIN)
        key = op.name, tuple(map(self.original, op.operands)), attributes, op.result_types
        first = self._first.setdefault(key, op)
        self._originals.update(zip(op.results, first.results, strict=True))

    def _can_run(self, op: Operation) -> bool:
        if not isinstance(op, AtenOp) or op.is_random:
            return False
        is_foreign = isinstance(op, CallOp) and not op.arg("target").startswith("aten.")
        return not is_foreign and all(map(self.is_narrow, op.results))


def _rows_in(shape: Sequence[int]) -> int:
    return math.prod(shape[:2])


def _count_examples(step: FuncOp, batch: Sequence[SSAValue]) -> Size:
    """Returns the number of examples, as the model's layers see it.

    That need not be the batch's own: a preference loss may first join two of its tensors.
    """
    from_batch = set(batch)
    for op in step.body.block.ops:
        if from_batch.isdisjoint(op.operands):
            continue
        from_batch.update(op.results)
        if op.name == "aten.embedding" and len(tensor_of(op.operands[1]).shape) == 2:
            return tensor_of(op.operands[1]).shape[0]
        if op.name == "aten.attention":
            break
    sizes = (size for value in batch for size in tensor_of(value).shape[:1])
    return next((size for size in sizes if size != 1), 1)
