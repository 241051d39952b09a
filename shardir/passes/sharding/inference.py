"""Running the sweeps over a module, and writing what they find into its types.

It is the core of `propagate`. Later passes that add ops or clear layouts run it again.
"""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from shardir.dialects.builder import Builder
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.dist.types import (
    is_tensor,
    layout_of,
    open_layout_of,
    set_type,
    tensor_of,
    with_layout,
)
from shardir.dialects.module import (
    functions_of,
    mesh_of,
    refresh_signature,
    return_of,
    states_of,
    values_of,
)
from shardir.passes.sharding.sequence import all_reduce
from shardir.passes.sharding.splits import meet
from shardir.passes.sharding.sweeps import ReducedLayout, Sweeps
from shardir.passes.sharding.zero import parameter_zero_axes


def infer_layouts(module: ModuleOp, reduce_to: ReducedLayout = all_reduce) -> None:
    """Gives a layout to every state and tensor that has none."""
    states = states_of(module)
    functions = [function for function in functions_of(module).values() if is_open(function)]
    sweeps = _sweep(module, functions, reduce_to)
    if _infer_states(module, sweeps):
        sweeps = _sweep(module, functions, reduce_to)  # the first ones took those as replicated
    for function, sweep in zip(functions, sweeps, strict=True):
        for value in values_of(function):
            if isinstance(value.owner, LoadOp):
                set_type(value, states[value.owner.symbol].type)
            elif tensor_of(value).layout is None:
                set_type(value, with_layout(value, sweep.layout(value)))
        _reduce_results(function)


def is_open(function: FuncOp) -> bool:
    """Returns whether some tensor of the function has no layout yet."""
    return any(tensor_of(value).layout is None for value in values_of(function))


def _sweep(module: ModuleOp, functions: list[FuncOp], reduce_to: ReducedLayout) -> list[Sweeps]:
    split_by_zero = parameter_zero_axes(module)
    known = {
        name: _as_read(state, split_by_zero.get(name, ()))
        for name, state in states_of(module).items()
        if state.tensor.layout
    }
    sweeps = [Sweeps(function, mesh_of(module), known, reduce_to) for function in functions]
    for sweep in sweeps:
        sweep.run()
    return sweeps


def _as_read(state: StateOp, split_by_zero: Axes) -> Layout:
    """Returns a state's layout without its stage and ZeRO split, which activations must not get."""
    return layout_of(state.type).without_stage().without(split_by_zero)


def _infer_states(module: ModuleOp, sweeps: list[Sweeps]) -> bool:
    """Gives a layout to each state that has none. Returns whether uses have split any of them.

    A state is split as all its forward uses slice it. Optimizer state follows its parameter.
    """
    mesh = mesh_of(module)
    states = states_of(module)
    batch_axes = [axis for axis in mesh.axes if axis.splits_batch]
    any_split = False
    owners_first = sorted(states.values(), key=lambda state: state.of is not None)
    for state in owners_first:
        if state.tensor.layout:
            continue
        layout = Layout.replicated(mesh, state.tensor.shape)
        owner = states.get(state.of or "")
        reads = frozenset(read for sweep in sweeps for read in sweep.state_reads[state.symbol])
        if owner and owner.tensor.shape == state.tensor.shape:
            layout = owner.tensor.layout or layout
        elif reads:
            layout = meet(reads).without(batch_axes)
            if layout.split_axes:
                any_split = True
                state.why = state.why or "inferred: every use slices it this way"
        if written := open_layout_of(state.type):
            layout = written.nearest(layout)
            any_split = True
        state.type = with_layout(state.type, layout)
    return any_split


def _reduce_results(function: FuncOp) -> None:
    """Reduces the partial values that a function returns, unless its signature says partial."""
    terminator = return_of(function)
    declared = function.function_type.outputs.data
    for index, value in enumerate(terminator.operands):
        is_partial = is_tensor(value) and layout_of(value).partial
        if is_partial and not tensor_of(declared[index]).layout:
            builder = Builder(terminator, like=Builder.after(value).like)
            terminator.operands[index] = builder.reshard(value, layout_of(value).with_partial(()))
    refresh_signature(function)
