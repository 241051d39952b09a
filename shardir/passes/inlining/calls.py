"""Replaces calls by copies of their callees' bodies."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from graphlib import CycleError, TopologicalSorter
from itertools import count

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from shardir.dialects.annotations import SITE
from shardir.dialects.blocks.calls import block_functions, is_block_call, renaming_for
from shardir.dialects.builder import Builder, erase
from shardir.dialects.constrain import ConstrainOp
from shardir.dialects.control_flow import callee_of, loop_bodies
from shardir.dialects.dist.origin import ORIGIN, error_at
from shardir.dialects.dist.types import is_tensor, open_layout_of, tensor_of
from shardir.dialects.module import STARTUP, body_ops, functions_of, refresh_signature, return_of
from shardir.passes.unfolding.unrolling import MAX_OPS

_ENTRIES = (STARTUP, "step", "main")

_CallsOf = Mapping[FuncOp, Sequence[CallOp]]


def inline_calls(module: ModuleOp) -> None:
    """Inlines every call outside loops, and erases the functions that were only there to be called."""
    inline_blocks(module)  # first, since the new sites of other calls must avoid every block's
    bodies = loop_bodies(module)
    calls = {
        function: [] if name in bodies else [op for op in function.walk() if isinstance(op, CallOp)]
        for name, function in functions_of(module).items()
    }
    if not any(calls.values()):
        return
    order = _callees_first(calls)
    _check_sizes(order, calls)
    _check_shared_sites(order, calls)
    new_sites = count(1 + max((SITE.get(op, 0) for op in module.walk()), default=0))
    called = dict[FuncOp, None]()
    for function in order:
        for call in calls[function]:
            callee = callee_of(call)
            sites = defaultdict(new_sites.__next__) if callee in called else None
            _inline(call, callee, partial(_renumber, sites))
            called[callee] = None
        refresh_signature(function)
    still_called = {callee_of(op) for op in body_ops(module) if isinstance(op, CallOp)}
    for callee in called:
        if callee.sym_name.data not in (*_ENTRIES, *bodies) and callee not in still_called:
            module.body.block.erase_op(callee)


def inline_blocks(module: ModuleOp) -> None:
    """Replaces each call of a block function by the ops of its own block."""
    callees = block_functions(module)
    calls = [op for op in module.walk() if is_block_call(op)] if callees else []
    sizes = {name: len(callee.body.block.ops) for name, callee in callees.items()}
    if sum(sizes[call.callee.string_value()] for call in calls) > MAX_OPS:
        raise error_at(calls[0], f"with its blocks inlined, the program has over {MAX_OPS} ops")
    for call in calls:
        callee = callees[call.callee.string_value()]
        _inline(call, callee, renaming_for(call, callee).apply)
    for callee in callees.values():
        erase(callee)


def as_declared(b: Builder, value: SSAValue, declared: Attribute) -> SSAValue:
    """Returns `value` in the layout that a type has, if it has one."""
    if not is_tensor(declared) or value.type == declared:
        return value
    if constraint := open_layout_of(declared):
        return b.insert(ConstrainOp.of(value, constraint.notation)).result
    layout = tensor_of(declared).layout
    return b.reshard(value, layout) if layout else value


def _inline(call: CallOp, callee: FuncOp, adapt: Callable[[Operation], None]) -> None:
    """Replaces one call. `adapt` makes the copy of each op that of this call."""
    b = Builder(call)
    passed = zip(callee.args, call.operands, strict=True)
    values: dict[SSAValue, SSAValue] = {
        argument: as_declared(b, operand, argument.type) for argument, operand in passed
    }
    *body, _ = callee.body.block.ops
    for op in body:
        copy = b.insert(op.clone(values))
        for original, copied in zip(op.walk(), copy.walk(), strict=True):
            copied.location = original.location
            adapt(copied)
            if ORIGIN in call.attributes:
                copied.attributes.setdefault(ORIGIN, call.attributes[ORIGIN])
    returned = zip(return_of(callee).operands, call.result_types, strict=True)
    erase(call, [as_declared(b, values[value], declared) for value, declared in returned])


def _renumber(sites: Mapping[int, int] | None, copy: Operation) -> None:
    """Gives the copy of a random op its new site, if there are new `sites`."""
    if sites is not None and SITE.is_on(copy):
        SITE.set(copy, sites[SITE.get(copy, 0)])


def _callees_first(calls: _CallsOf) -> list[FuncOp]:
    """Returns the functions, each after those that it calls. Refuses recursion."""
    graph = {function: list(map(callee_of, own)) for function, own in calls.items()}
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        cycle: list[FuncOp] = error.args[1][::-1]
    call = next(call for call in calls[cycle[0]] if callee_of(call) is cycle[1])
    path = " -> ".join(f"@{function.sym_name.data}" for function in cycle)
    raise error_at(call, f"recursion is not supported: {path}; unroll it to a fixed depth")


def _check_sizes(order: Sequence[FuncOp], calls: _CallsOf) -> None:
    """Refuses calls that multiply, level by level, to more ops than memory would hold."""
    sizes: dict[FuncOp, int] = {}
    for function in order:
        inlined = sum(sizes[callee_of(call)] for call in calls[function])
        sizes[function] = inlined + sum(1 for _ in function.walk())
        if inlined > MAX_OPS:
            name = function.sym_name.data
            raise error_at(function, f"with its calls inlined, @{name} has over {MAX_OPS} ops")


def _check_shared_sites(order: Sequence[FuncOp], calls: _CallsOf) -> None:
    """Refuses two functions that make the same random numbers, if either runs more than once.

    Nothing would say which call of one belongs to which call of the other.
    """
    runs = Counter[FuncOp]()
    owners: dict[int, FuncOp] = {}
    for function in reversed(order):
        runs[function] = runs[function] or 1
        for call in calls[function]:
            runs[callee_of(call)] += runs[function]
        is_startup = function.sym_name.data == STARTUP
        for op in () if is_startup else filter(SITE.is_on, function.walk()):
            owner = owners.setdefault(SITE.get(op, 0), function)
            if owner is not function and max(runs[owner], runs[function]) > 1:
                raise error_at(
                    op,
                    f"@{owner.sym_name.data} also has site = {SITE.get(op)}, and one of the two "
                    "functions is called several times; give each random op its own site",
                )
