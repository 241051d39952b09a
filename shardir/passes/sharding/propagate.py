import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import MICROBATCH_AXIS, Axis
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import is_tensor, set_type, tensor_of, with_layout
from shardir.dialects.module import body_ops, functions_of, mesh_of, replace_mesh, states_of, steps_of
from shardir.dialects.rules.assignment import splits_in
from shardir.dialects.settings import update_options
from shardir.dialects.sizes import bounds, estimate
from shardir.errors import ShardirError
from shardir.passes.remarks import remark
from shardir.passes.sharding.choice import fit
from shardir.passes.sharding.classes import FactorClasses
from shardir.passes.sharding.hints import resolve_hints
from shardir.passes.sharding.inference import infer_layouts, is_open
from shardir.passes.sharding.sequence import all_reduce, scatter_by_sequence


@dataclass(frozen=True)
class Propagate(ModulePass):
    """Gives every tensor a layout, forwards and backwards from the ones that are written.

    Needs a mesh. Hints on state become layouts, and state that nothing constrains is replicated. A partial sum
    stays pending through linear ops, so that it is reduced once. Where all inputs have layouts, an op whose results
    are only returned or resharded runs in the way that sends the fewest bytes. Operands may not fit their ops yet.
    With microbatches, the inputs gain the axis `mb`.
    """

    name = "propagate"

    sequence_parallel: bool | None = None
    """Reduce-scatter the results of tensor-parallel regions along the sequence."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        options = update_options(op, sequence_parallel=self.sequence_parallel)
        _detach_written_types(op)
        states = states_of(op).values()
        if not any(map(is_open, functions_of(op).values())) and all(state.tensor.layout for state in states):
            return
        _split_into_microbatches(op, options.fixed_microbatches or 1)
        by_sequence = options.sequence_parallel
        if by_sequence and not mesh_of(op).axes_for(AxisRole.TENSOR):
            raise ShardirError(f"sequence_parallel needs a 'tp' axis, but the mesh is {mesh_of(op)}")
        hinted = any(state.hint for state in states)
        classes = FactorClasses(steps_of(op) if hinted or by_sequence else ())
        resolve_hints(op, classes)
        _remark_on_missing_rules(op)
        infer_layouts(op, scatter_by_sequence(classes) if by_sequence else all_reduce)


def _detach_written_types(module: ModuleOp) -> None:
    """Moves a written result type to a reshard after its op, where the op cannot give it or had better be expanded."""
    for op in body_ops(module):
        if not isinstance(op, RuledOp) or not any(written := [tensor_of(result).layout for result in op.results]):
            continue
        results = tuple(layout for layout in written if layout)
        operands = tuple(_layout(module, value) for value in op.tensors)
        if len(results) == len(written) and fit(op.rule, operands, results) and not _gathers_to_reduce(op, operands):
            continue
        for result, layout in zip(op.results, written, strict=True):
            if layout:
                set_type(result, with_layout(result, None))
                reshard = Builder.after(result).insert(ReshardOp.of(result, layout))
                result.replace_uses_with_if(reshard.results[0], lambda use, new=reshard: use.operation is not new)


def _gathers_to_reduce(op: RuledOp, operands: tuple[Layout, ...]) -> bool:
    """Whether an op would gather its operand for a smaller result, which its expansion reduces shard by shard."""
    if not isinstance(op, AtenOp) or op.definition.expansion is None:
        return False
    kept = splits_in(op.rule, op.rule.operands[0], operands[0]).values()
    gathers = sum(len(algebra.axes_of(dim)) for dim in kept) < len(operands[0].split_axes)
    return gathers and math.prod(estimate(tensor_of(op.results[0]).shape)) < math.prod(estimate(operands[0].shape))


def _split_into_microbatches(module: ModuleOp, microbatches: int) -> None:
    """Adds `mb` to dim 0 of the inputs that have a row for each example, within each rank's rows."""
    inputs = [arg for function in steps_of(module) for arg in function.args if is_tensor(arg) and tensor_of(arg).shape]
    batched = next((arg for arg in inputs if tensor_of(arg).shape[0] not in (0, 1)), None)
    mesh = mesh_of(module)
    if batched is None or any(MICROBATCH_AXIS in dict(_layout(module, arg).split_axes) for arg in inputs):
        return
    rows = _layout(module, batched).dims[0]
    _, most_rows = bounds(algebra.local_size(rows, mesh.coords(mesh.ranks[0])))
    axis = Axis(MICROBATCH_AXIS, int(min(microbatches, most_rows)))
    if axis.size == 1:
        return
    replace_mesh(module, mesh.with_axes([*(other for other in mesh.axes if other.name != MICROBATCH_AXIS), axis]))
    for arg in inputs:
        if (layout := _layout(module, arg)).shape[0] == algebra.size_of(rows):
            first = algebra.subdivisions(layout.dims[0], (axis,))[0]
            set_type(arg, with_layout(arg, layout.with_dims((first, *layout.dims[1:]))))


def _layout(module: ModuleOp, value: SSAValue) -> Layout:
    return tensor_of(value).layout or Layout.replicated(mesh_of(module), tensor_of(value).shape)


def _remark_on_missing_rules(module: ModuleOp) -> None:
    seen: set[str] = set()
    for op in (op for function in steps_of(module) for op in function.body.block.ops):
        if isinstance(op, AtenOp) and not op.has_rule and (target := op.arg("target")) not in seen:
            seen.add(target)
            remark(op, f"{target} has no sharding rule, so it runs replicated")
