"""The pass that lays out every tensor. It prepares the program for `inference.py`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import MICROBATCH_AXIS, Axis
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import is_tensor, open_layout_of, set_type, tensor_of, with_layout
from shardir.dialects.module import (
    body_ops,
    functions_of,
    mesh_of,
    replace_mesh,
    states_of,
    steps_of,
)
from shardir.dialects.rules.assignment import splits_in
from shardir.dialects.settings import update_options
from shardir.dialects.sizes import bounds, estimate
from shardir.passes.dataflow import looked_up
from shardir.passes.inlining.inline import has_control_flow, inline_functions
from shardir.passes.remarks import remark
from shardir.passes.sharding.assignments import fit
from shardir.passes.sharding.classes import FactorClasses
from shardir.passes.sharding.constraints import detach_open_layouts
from shardir.passes.sharding.hints import resolve_hints
from shardir.passes.sharding.inference import infer_layouts, is_open
from shardir.passes.sharding.retyping import detach_layout
from shardir.passes.sharding.sequence import all_reduce, scatter_by_sequence
from shardir.support.errors import ShardirError


@dataclass(frozen=True)
class Propagate(ModulePass):
    """Gives every tensor a layout, forwards and backwards from the ones that are written.

    Needs a mesh. Hints on state become layouts, and state that nothing constrains is replicated. A
    partial sum stays pending through linear ops, so that it is reduced once, and together with any
    that it is added to, as an adapter's is with its base layer's. Where all inputs have layouts, an
    op whose results are only returned or resharded runs in the way that sends the fewest bytes. If
    its operands must move and it returns a sum, that is reduce-scattered. A reshard moves along a
    chain of ops to where it sends least. An op along a split dim, such as a convolution, passes
    halos in place of a gather. Open dims are filled in. Operands may not fit their ops yet. With
    microbatches, inputs gain the axis `mb`.
    """

    name = "propagate"

    sequence_parallel: bool | None = None
    """Reduce-scatter the results of tensor-parallel regions along the sequence."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        options = update_options(op, sequence_parallel=self.sequence_parallel)
        ops = list(body_ops(op))
        if has_control_flow(ops):  # which a pass has added, or which no pipeline has removed
            inline_functions(op)
            ops = list(body_ops(op))
        _detach_written_types(op, ops)
        if _is_laid_out(op):
            return
        split_into_microbatches(op, options.fixed_microbatches or 1)
        by_sequence = options.sequence_parallel
        if by_sequence and not mesh_of(op).axes_for(AxisRole.TENSOR):
            raise ShardirError(
                f"sequence_parallel needs a 'tp' axis, but the mesh is {mesh_of(op)}"
            )
        # Finding the classes takes a walk of the program, which only these two need.
        needs_classes = by_sequence or any(state.hint for state in states_of(op).values())
        classes = FactorClasses(steps_of(op) if needs_classes else ())
        resolve_hints(op, classes)
        _remark_on_missing_rules(op)
        infer_layouts(op, scatter_by_sequence(classes) if by_sequence else all_reduce)


def _is_laid_out(module: ModuleOp) -> bool:
    if any(map(is_open, functions_of(module).values())):
        return False
    return all(state.tensor.layout for state in states_of(module).values())


def _detach_written_types(module: ModuleOp, ops: Iterable[Operation]) -> None:
    """Moves each written result layout that its op should not give to a reshard after the op.

    One with open dims goes to a constraint.
    """
    for op in ops:
        if any(map(open_layout_of, op.results)) and not isinstance(op, LoadOp):
            detach_open_layouts(op)
        if isinstance(op, RuledOp) and not _keeps_written_types(module, op):
            for result in op.results:
                detach_layout(result)


def _keeps_written_types(module: ModuleOp, op: RuledOp) -> bool:
    """Returns whether the op has no written layouts, or can give them without a needless gather."""
    written = tuple(filter(None, (tensor_of(result).layout for result in op.results)))
    if not written:
        return True
    if len(written) < len(op.results):
        return False
    operands = tuple(_layout(module, value) for value in op.tensors)
    return bool(fit(op.rule, operands, written)) and not _gathers_to_reduce(op, operands)


def _gathers_to_reduce(op: RuledOp, operands: tuple[Layout, ...]) -> bool:
    """Returns whether an op would gather its operand, only to reduce it to a smaller result.

    Only ops with an expansion count, since that can reduce shard by shard.
    """
    if not isinstance(op, AtenOp) or op.definition.expansion is None:
        return False
    kept = splits_in(op.rule, op.rule.operands[0], operands[0]).values()
    gathers = sum(len(algebra.axes_of(dim)) for dim in kept) < len(operands[0].split_axes)
    result_size = math.prod(estimate(tensor_of(op.results[0]).shape))
    return gathers and result_size < math.prod(estimate(operands[0].shape))


def split_into_microbatches(module: ModuleOp, microbatches: int) -> None:
    """Adds `mb` to dim 0 of the inputs that have a row for each example, within a rank's rows."""
    arguments = (argument for function in steps_of(module) for argument in function.args)
    inputs = [value for value in arguments if is_tensor(value) and tensor_of(value).shape]
    tables = looked_up(inputs, [op for step in steps_of(module) for op in step.body.block.ops])
    inputs = [value for value in inputs if value not in tables]
    batched = next((value for value in inputs if tensor_of(value).shape[0] not in (0, 1)), None)
    if batched is None or any(_has_microbatches(_layout(module, value)) for value in inputs):
        return
    mesh = mesh_of(module)
    rows = _layout(module, batched).dims[0]
    # Shards follow torch.chunk, so no rank has more rows than the first.
    _, most_rows = bounds(algebra.local_size(rows, mesh.coords(mesh.ranks[0])))
    axis = Axis(MICROBATCH_AXIS, int(min(microbatches, most_rows)))
    if axis.size == 1:
        return
    others = (other for other in mesh.axes if other.name != MICROBATCH_AXIS)
    replace_mesh(module, mesh.with_axes([*others, axis]))
    for value in inputs:
        layout = _layout(module, value)
        if layout.shape[0] == algebra.size_of(rows):
            split_rows = algebra.subdivisions(layout.dims[0], (axis,))[0]
            set_type(value, with_layout(value, layout.with_dim(0, split_rows)))


def _has_microbatches(layout: Layout) -> bool:
    return any(axis.name == MICROBATCH_AXIS for axis in layout.split_axes)


def _layout(module: ModuleOp, value: SSAValue) -> Layout:
    """Returns the layout of `value`, which counts as replicated while it has none."""
    return tensor_of(value).layout or Layout.replicated(mesh_of(module), tensor_of(value).shape)


def _remark_on_missing_rules(module: ModuleOp) -> None:
    seen: set[str] = set()
    for op in (op for function in steps_of(module) for op in function.body.block.ops):
        if not isinstance(op, AtenOp) or op.has_rule:
            continue
        target = op.arg("target")
        if target not in seen:
            seen.add(target)
            remark(op, f"{target} has no sharding rule, so it runs replicated")
