"""What the planner is free to decide: which tensors it may place, and on which axes."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.mesh import Axis
from shardir.dialects.dist.types import is_tensor, open_layout_of, tensor_of
from shardir.dialects.module import layouts_in, mesh_of, states_of, steps_of

Variable = str | tuple[str, int]
"""What a plan places: a state by its name, or an argument by its function and position."""


def free_variables(module: ModuleOp) -> list[Variable]:
    """Returns the parameters and arguments that nobody has placed."""
    parameters = (state for state in states_of(module).values() if state.role == "parameter")
    unplaced = [state.symbol for state in parameters if _is_free(state.type) and not state.hint]
    return [*unplaced, *_free_arguments(module)]


def free_axes(module: ModuleOp) -> Axes:
    """Returns the axes that a plan may use.

    Those of stages and microbatches never are. A data axis is only if the inputs leave it open.
    """
    taken = {axis for layout in layouts_in(module) for axis in layout.split_axes}
    has_open_inputs = bool(_free_arguments(module))

    def is_free(axis: Axis) -> bool:
        if axis.size == 1 or axis.has_role(AxisRole.PIPELINE) or axis.is_microbatch:
            return False
        return not axis.splits_batch or (has_open_inputs and axis not in taken)

    return tuple(filter(is_free, mesh_of(module).axes))


def _free_arguments(module: ModuleOp) -> list[Variable]:
    return [
        (function.sym_name.data, argument.index)
        for function in steps_of(module)
        for argument in function.args
        if is_tensor(argument) and _is_free(argument.type)
    ]


def _is_free(type_: Attribute) -> bool:
    """Returns whether nothing is written of a tensor's layout. Open dims are left to `propagate`."""
    return not (tensor_of(type_).layout or open_layout_of(type_))
