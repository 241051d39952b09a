"""Checks what must hold for every program, before and after every pass.

Whether the layouts satisfy the ops' rules is not checked here, but by the pass `verify-sharding`.
"""

from collections.abc import Container

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, f64, i1
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import SymbolTable

from shardir.dialects.annotations import BLOCK, LAYOUTS, MICROBATCH, verify_annotations
from shardir.dialects.base import BaseOp
from shardir.dialects.blocks.calls import block_functions, state_ops
from shardir.dialects.blocks.repetition import Repetition, twins_of
from shardir.dialects.blocks.stacks import StackOp, stacks_of
from shardir.dialects.compile_stage import is_localized, record_of
from shardir.dialects.control_flow import check_branches, check_call
from shardir.dialects.dist.declarations import MeshOp, StateOp
from shardir.dialects.dist.origin import ORIGIN, OriginAttr, error_at, position_of
from shardir.dialects.dist.schedule import is_in_loop
from shardir.dialects.dist.state import GivenOp, LoadOp, PersistOp, StateAccess, StateWrite, StoreOp
from shardir.dialects.dist.symbols import GuardOp, SymbolOp, symbols_of, type_in_microbatch
from shardir.dialects.dist.types import Tensor, is_tensor, tensor_of
from shardir.dialects.module import (
    FORMAT_VERSION,
    STARTUP,
    functions_of,
    row_plan_of,
    states_of,
    values_of,
)
from shardir.dialects.module_attributes import read_attributes
from shardir.dialects.optim import GradientOp
from shardir.dialects.pending import pending_passes
from shardir.dialects.row_plan import check_row_plan
from shardir.dialects.settings import options_of
from shardir.dialects.sizes import is_static, symbols_in
from shardir.support.errors import ShardirError, did_you_mean

_Declaration = MeshOp | StateOp | SymbolOp | GuardOp | StackOp
_InStartup = PersistOp | GivenOp
_InStep = LoadOp | StoreOp


def verify(module: ModuleOp, trusted: Container[Operation] = ()) -> None:
    """Raises a `ShardirError`, with the position of the fault, if a program is malformed.

    The `trusted` ops are known to be well formed in themselves, so only their places are checked.
    """
    version = read_attributes(module, ["version"]).get("version", FORMAT_VERSION)
    check_version(version, position_of(module))
    _verify_options(module)
    _verify_declarations(module)
    for function in functions_of(module).values():
        if LAYOUTS.is_on(function) and not is_localized(module):
            raise error_at(
                function,
                "this is one rank's function, but the module lacks the attribute shardir.rank",
            )
        _verify_function(function, trusted)
        Repetition(function.body.block)  # which checks the markers of stacks
    if plan := row_plan_of(module):
        _verify_function(plan, trusted)
        check_row_plan(plan, module)
    _verify_symbols(module)
    verify_state(module)


def check_version(version: object, where: str | None) -> None:
    """Refuses a format version that this release cannot read. `where` is the error's position."""
    if type(version) is not int or version < 1:
        raise ShardirError(f"the format version must be a positive integer, not {version!r}", where)
    if version > FORMAT_VERSION:
        message = (
            f"the program has format version {version}, "
            f"and this shardir reads up to {FORMAT_VERSION}; upgrade it"
        )
        raise ShardirError(message, where)


def verify_state(module: ModuleOp, *, placed: bool = False) -> None:
    """Checks the ops that name a state against the states' declarations.

    Each state has one persistable value and at most one store a function, and every access fits its
    type. If the program is `placed`, that includes the layout.
    """
    states = states_of(module)
    persisted = set[str]()
    placed = placed or record_of(module).placed
    callees = block_functions(module)
    for name, function in functions_of(module).items():
        written = persisted if name == STARTUP else set[str]()
        for op, state in () if name in callees else state_ops(function.body.block, callees):
            if isinstance(op, StateAccess):
                _verify_access(
                    op, state, states, written, in_startup=name == STARTUP, placed=placed
                )
            elif isinstance(op, GradientOp):
                _verify_gradient(op, state, states)
    missing = [name for name, op in states.items() if name not in persisted and not op.is_pinned]
    if missing:  # which the twins of a stack's states are, once they are declared
        stacks = stacks_of(module)
        persisted = {twin for name in persisted for twin in twins_of(stacks, name)}
    for name in missing:
        if name not in persisted:
            raise error_at(
                states[name],
                f"state @{name} has no persistable value; @startup needs a dist.persist for it",
            )


def _verify_access(
    op: StateAccess,
    name: str,
    states: dict[str, StateOp],
    written: set[str],
    in_startup: bool,
    placed: bool,
) -> None:
    """Checks one read or write of the state `name`. `written` gathers those that were written."""
    if isinstance(op, _InStep if in_startup else _InStartup):
        raise error_at(op, f"{op.name} belongs {'outside' if in_startup else 'in'} @startup")
    if isinstance(op, GivenOp) and LAYOUTS.is_on(op):
        return  # one rank's part of a given tensor need not be its part of the state
    if name not in states:
        raise error_at(op, f"unknown state @{name}{did_you_mean(name, states)}")
    if isinstance(op, StateWrite):
        if name in written:
            problem = "has two persistable values" if in_startup else "is stored twice"
            raise error_at(op, f"state @{name} {problem}")
        written.add(name)
    value = (op.results or op._operands)[0]
    declared = states[name].type
    # Types are interned, so this settles most accesses.
    if value.type is declared:
        return
    if not is_tensor(value) or not _fits(op, tensor_of(value), tensor_of(declared), placed):
        what = "persistable value" if isinstance(op, PersistOp) else f"value of {op.name}"
        raise error_at(
            op,
            f"the {what} has the wrong type: it is {value.type}, but state @{name} is {declared}",
        )


def _verify_gradient(op: GradientOp, name: str, states: dict[str, StateOp]) -> None:
    state = states.get(name)
    if state is None:
        raise error_at(op, f"unknown state @{name}{did_you_mean(name, states)}")
    if state.role != "parameter":
        raise error_at(op, f"only a parameter has a gradient, but @{name} is a {state.role}")
    if tensor_of(op.gradient).shape != state.tensor.shape:
        raise error_at(op, f"the gradient is {op.gradient.type}, but state @{name} is {state.type}")


def _fits(op: StateAccess, value: Tensor, state: Tensor, placed: bool) -> bool:
    if isinstance(op, GivenOp):
        return value.shape == state.shape
    return value == state if placed else value.matches(state)


def _verify_symbols(module: ModuleOp) -> None:
    """Checks that the sizes use only declared symbols, and that state and @startup use none."""
    declared = set(symbols_of(module))
    for name, state in states_of(module).items():
        if not is_static(state.tensor.shape):
            raise error_at(state, f"state must have fixed sizes, but @{name} is {state.type}")
    for name, function in functions_of(module).items():
        # In a program with no symbols, one could only come in through an argument.
        values = values_of(function) if declared else filter(is_tensor, function.args)
        shapes = dict.fromkeys([tensor_of(value).shape for value in values])
        for symbol in symbols_in(list(shapes)):
            if name == STARTUP:
                raise error_at(
                    function, f"@startup has no inputs to give the symbol {symbol} a value"
                )
            if symbol not in declared:
                raise error_at(
                    function,
                    f"@{name} uses the symbol {symbol}, which no dist.symbol declares in that way",
                )


def _verify_options(module: ModuleOp) -> None:
    try:
        options_of(module)
        pending_passes(module)
    except ShardirError as error:
        raise error_at(module, error.message) from None


def _verify_declarations(module: ModuleOp) -> None:
    """Checks the ops at the top level: each is a declaration, and declares something new."""
    declared = set[str]()
    has_mesh = False
    for op in module.ops:
        if not isinstance(op, _Declaration | FuncOp):
            raise error_at(op, f"{op.name} must stand in a function")
        verify_op(op)
        if isinstance(op, MeshOp):
            if has_mesh:
                raise error_at(op, "a program has one mesh; use a slice of it, as in @m[pp = 0]")
            has_mesh = True
        for name in _declared_names(op):
            if name in declared:
                raise error_at(op, f"{name} is declared twice")
            declared.add(name)


def _declared_names(op: Operation) -> list[str]:
    """Returns what an op declares, as an error would name it: `state @w` or `symbol S`."""
    if isinstance(op, StateOp):
        return [f"state @{name}" for name in (op.symbol, *op.aliases)]
    if isinstance(op, SymbolOp):
        return [f"symbol {op.symbol}"]
    if isinstance(op, StackOp):
        blocks = (f"block {block!r}" for repeat in op.repeats for block in repeat)
        return [f"stack @{op.symbol}", *blocks]
    return [f"function @{op.sym_name.data}"] if isinstance(op, FuncOp) else []


def _verify_function(function: FuncOp, trusted: Container[Operation]) -> None:
    name = function.sym_name.data
    if len(function.body.blocks) != 1 or not isinstance(function.body.block.last_op, ReturnOp):
        raise error_at(function, f"@{name} must be one block that ends in func.return")
    if BLOCK.is_on(function) and not is_in_loop(function):
        raise error_at(function, f"@{name} names a block, and so must be private")
    block = function.body.block
    if name == STARTUP and (block.args or function.function_type.outputs):
        raise error_at(function, "@startup takes and returns nothing")
    for type_ in block.arg_types:
        if not is_tensor(type_) and type_ not in (f64, i1):
            raise error_at(function, f"an argument of @{name} is {type_}; expected a tensor or f64")
    _verify_block(block, set(block.args), trusted)


def _verify_block(block: Block, defined: set[SSAValue], trusted: Container[Operation]) -> None:
    """Checks the ops of a function or a branch, which may use the values that are `defined`."""
    for op in block.ops:
        is_known = isinstance(op, BaseOp | CallOp | scf.IfOp) or op is block.last_op
        if not is_known or isinstance(op, _Declaration):
            raise error_at(op, f"{op.name} cannot stand in a function")
        if not defined.issuperset(op._operands):
            raise error_at(
                op, f"{op.name} uses a value that is not defined before it in this function"
            )
        if op not in trusted:
            verify_op(op)
        for branch in op.regions:
            _verify_block(branch.block, set(defined), trusted)
        defined.update(op.results)


def verify_op(op: Operation) -> None:
    """Runs an op's own verifier, and reports a failure in one line, at the op's position."""
    try:
        if not isinstance(op.attributes.get(ORIGIN), OriginAttr | None):
            raise ShardirError("expected a #dist.origin for 'origin'")
        if isinstance(op, BaseOp):
            op.verify_()
        else:
            verify_annotations(op)
            LAYOUTS.verify(op)
            BLOCK.verify(op)
            if isinstance(op, scf.IfOp):
                check_branches(op)
            elif isinstance(op, CallOp) and not _is_in_localized(op):
                check_call(op)
            elif not isinstance(op, scf.YieldOp) and not _is_microbatch_call(op):
                op.verify(verify_nested_ops=False)
    except Exception as error:  # xDSL's own report would print the whole module
        raise error_at(op, f"{op.name}: {_short_message(error).strip()}") from None


def _short_message(error: Exception) -> str:
    if isinstance(error, ShardirError):
        return error.message
    return " ".join(str(error).split("\n")[:2])


def _is_in_localized(op: Operation) -> bool:
    module = op.get_toplevel_object()
    return isinstance(module, ModuleOp) and is_localized(module)


def _is_microbatch_call(op: Operation) -> bool:
    """Returns whether the op is a call that fits its callee once the symbol `mb` has its value.

    xDSL's verifier would refuse such a call, since it compares the types as they are written.
    """
    if not isinstance(op, CallOp) or not MICROBATCH.is_on(op):
        return False
    callee = SymbolTable.lookup_symbol(op, op.callee)
    microbatch = MICROBATCH.get(op, 0)
    if not isinstance(callee, FuncOp):
        return False
    signature = callee.function_type
    inputs = [type_in_microbatch(type_, microbatch) for type_ in signature.inputs]
    outputs = [type_in_microbatch(type_, microbatch) for type_ in signature.outputs]
    return inputs == list(op.operand_types) and outputs == list(op.result_types)
