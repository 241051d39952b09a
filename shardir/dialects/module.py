"""Finds the parts of a program's module: its mesh, its state and its functions."""

from collections.abc import Callable, Iterator

from xdsl.dialects.builtin import FunctionType, ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.dist.declarations import MeshOp, StateOp
from shardir.dialects.dist.declarations import mesh_of as mesh_of
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.types import MeshAttr, is_tensor, set_type, tensor_of, with_layout
from shardir.support.errors import ShardirError

FORMAT_VERSION = 3
"""The version of the text format.

Each version only adds to the last, so no program needs an upgrade. docs/ir.md lists what they add.
"""

STARTUP = "startup"
"""The name of the function that makes each state's first value."""

ROW_PLAN = "rows.plan"
"""The name of the function that chooses, on the host, the rows that a packed program computes."""


def states_of(module: ModuleOp) -> dict[str, StateOp]:
    """Returns a module's state declarations by name."""
    return {op.symbol: op for op in module.ops if isinstance(op, StateOp)}


def functions_of(module: ModuleOp) -> dict[str, FuncOp]:
    """Returns the functions that run on the ranks, which are all but the row plan."""
    functions = _all_functions(module)
    functions.pop(ROW_PLAN, None)
    return functions


def row_plan_of(module: ModuleOp) -> FuncOp | None:
    """Returns the function that `skip-rows` has added, or None if the program is not packed."""
    return _all_functions(module).get(ROW_PLAN)


def _all_functions(module: ModuleOp) -> dict[str, FuncOp]:
    return {op.sym_name.data: op for op in module.ops if type(op) is FuncOp}


def steps_of(module: ModuleOp) -> list[FuncOp]:
    """Returns every function but @startup."""
    return [function for name, function in functions_of(module).items() if name != STARTUP]


def entry_of(module: ModuleOp, default: FuncOp | None = None) -> FuncOp:
    """Returns the function that a run of the program begins at: @step, @main or `default`."""
    functions = functions_of(module)
    entry = functions.get("step") or functions.get("main") or default
    if entry is None:
        raise ShardirError("the program has neither @step nor @main")
    return entry


def body_ops(module: ModuleOp) -> Iterator[Operation]:
    """Yields the ops of every function. The caller may erase the current one."""
    for function in functions_of(module).values():
        yield from function.body.block.ops


def values_of(function: FuncOp) -> Iterator[SSAValue]:
    """Yields every tensor that a function takes or computes."""
    yield from filter(is_tensor, function.args)
    for op in function.body.block.ops:
        yield from filter(is_tensor, op.results)


def has_all_layouts(module: ModuleOp) -> bool:
    """Returns whether every tensor of every function has a layout."""
    functions = functions_of(module).values()
    return all(tensor_of(value).layout for function in functions for value in values_of(function))


def layouts_in(module: ModuleOp) -> set[Layout]:
    """Returns every layout that a state or a value of the module has."""
    layouts = {state.tensor.layout for state in states_of(module).values()}
    for function in functions_of(module).values():
        layouts.update(tensor_of(value).layout for value in values_of(function))
    return {layout for layout in layouts if layout}


def replace_mesh(
    module: ModuleOp, mesh: Mesh, move: Callable[[Layout], Layout] | None = None
) -> None:
    """Gives the module another mesh, and moves every layout onto it.

    `move` maps an old layout to its new one. By default each keeps its splits.
    """
    moved = {
        layout: move(layout) if move else layout.seen_on(mesh) for layout in layouts_in(module)
    }
    for op in module.ops:
        if isinstance(op, MeshOp):
            op.mesh_attr = MeshAttr(mesh)
        elif isinstance(op, StateOp) and op.tensor.layout:
            op.type = with_layout(op.type, moved[op.tensor.layout])
    for function in functions_of(module).values():
        for value in values_of(function):
            if layout := tensor_of(value).layout:
                set_type(value, with_layout(value, moved[layout]))
        refresh_signature(function)


def return_of(function: FuncOp) -> ReturnOp:
    """Returns the op that ends a function."""
    terminator = function.body.block.last_op
    assert isinstance(terminator, ReturnOp)
    return terminator


def refresh_signature(function: FuncOp) -> None:
    """Makes a function's type agree with its arguments and with what it returns."""
    function.function_type = FunctionType.from_lists(
        function.body.block.arg_types, return_of(function).operand_types
    )
