"""The parts that a packed batch is dealt into: one for each data rank and microbatch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.dist.axes import MICROBATCH_AXIS, Axis, AxisRole
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import set_type, tensor_of, with_layout
from shardir.dialects.module import mesh_of, replace_mesh
from shardir.dialects.settings import options_of
from shardir.dialects.sizes import Size, divides
from shardir.passes.sharding.propagate import split_into_microbatches
from shardir.passes.skipping.facts import StepFacts
from shardir.passes.skipping.sites import Sites


@dataclass(frozen=True)
class Parts:
    """How many parts there are, and whether an example may go to any of them."""

    data_axes: Axes
    microbatches: int
    examples_move: bool
    """If not, each example stays in the part that the dense program gives it."""

    @property
    def axes(self) -> Axes:
        in_time = (Axis(MICROBATCH_AXIS, self.microbatches),) if self.microbatches > 1 else ()
        return (*self.data_axes, *in_time)

    @property
    def count(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def can_hold(self, examples: Size) -> bool:
        return self.examples_move or divides(self.count, examples)


def choose_parts(module: ModuleOp, facts: StepFacts, sites: Sites) -> Parts:
    """Returns the parts for a step.

    Examples move unless a wide activation, such as the logits, must be dense as well. It would have
    to be summed over all ranks to get its rows back in order.
    """
    axes = tuple(axis for axis in mesh_of(module).axes_for(AxisRole.DATA) if axis.size > 1)
    microbatches = options_of(module).fixed_microbatches or 1
    has_several = bool(axes) or microbatches > 1
    return Parts(axes, microbatches, has_several and not _has_wide_crossing(facts, sites))


def lay_out_batch(
    module: ModuleOp, parts: Parts, batch: Sequence[SSAValue], facts: StepFacts
) -> None:
    """Adds the microbatches to the mesh, and gives each rank the inputs that it may take from."""
    if not parts.examples_move:
        split_into_microbatches(module, parts.microbatches)
    if (mesh := mesh_of(module)).size_of(MICROBATCH_AXIS) != parts.microbatches:
        others = (axis for axis in mesh.axes if not axis.is_microbatch)
        replace_mesh(module, mesh.with_axes([*others, parts.axes[-1]]))
    for value in batch if parts.examples_move else ():
        if value in facts.host or facts.marks.has_examples(value):
            whole = Layout.replicated(mesh_of(module), tensor_of(value).shape)
            set_type(value, with_layout(value, whole))


def _has_wide_crossing(facts: StepFacts, sites: Sites) -> bool:
    """Returns whether a wide activation passes between a packed op and one that is not.

    An input or a fill does not count, since every rank can have all of it at no cost.
    """
    for op in facts.ops:
        for value in op.operands:
            maker = value.owner
            is_activation = isinstance(maker, Operation) and bool(maker.operands)
            crosses = is_activation and (op in sites.of_ops) != (maker in sites.of_ops)
            if crosses and _is_wide(value, facts):
                return True
    return False


def _is_wide(value: SSAValue, facts: StepFacts) -> bool:
    """Returns whether a value has many numbers for each position, or is an image or the like."""
    is_vector_by_example = len(tensor_of(value).shape) <= 2 and value not in facts.marks.positions
    has_rows = value in facts.marks.examples or value in facts.marks.positions
    return has_rows and not is_vector_by_example and not facts.host.is_narrow(value)
