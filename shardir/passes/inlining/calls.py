"""Replaces calls by copies of their callees' bodies."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import count

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from shardir.dialects.annotations import SITE
from shardir.dialects.builder import Builder, erase
from shardir.dialects.constrain import ConstrainOp
from shardir.dialects.control_flow import callee_of, loop_bodies
from shardir.dialects.dist.origin import ORIGIN, error_at
from shardir.dialects.dist.types import is_tensor, open_layout_of, tensor_of
from shardir.dialects.module import STARTUP, body_ops, functions_of, refresh_signature, return_of

MAX_OPS = 1 << 20
"""The most ops that a function may have once its calls are inlined."""

_ENTRIES = (STARTUP, "step", "main")

_CallsOf = Mapping[FuncOp, Sequence[CallOp]]


def inline_calls(module: ModuleOp) -> None:
    """Inlines every call outside loops, and erases the functions that were only there to be called."""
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
            _inline(call, callee, new_sites if callee in called else None)
            called[callee] = None
        refresh_signature(function)
    still_called = {callee_of(op) for op in body_ops(module) if isinstance(op, CallOp)}
    for callee in called:
        if callee.sym_name.data not in (*_ENTRIES, *bodies) and callee not in still_called:
            module.body.block.erase_op(callee)


def as_declared(b: Builder, value: SSAValue, declared: Attribute) -> SSAValue:
    """Returns `value` in the layout that a type has, if it has one."""
    if not is_tensor(declared) or value.type == declared:
        return value
    if constraint := open_layout_of(declared):
        return b.insert(ConstrainOp.of(value, constraint.notation)).result
    layout = tensor_of(declared).layout
    return b.reshard(value, layout) if layout else value


def _inline(call: CallOp, callee: FuncOp, new_sites: Iterator[int] | None) -> None:
    """Replaces one call. With `new_sites`, the copies of random ops are numbered anew."""
    b = Builder(call)
    passed = zip(callee.args, call.operands, strict=True)
    values: dict[SSAValue, SSAValue] = {
        argument: as_declared(b, operand, argument.type) for argument, operand in passed
    }
    sites = defaultdict(new_sites.__next__) if new_sites else None
    *body, _ = callee.body.block.ops
    for op in body:
        copy = b.insert(op.clone(values))
        for original, copied in zip(op.walk(), copy.walk(), strict=True):
            _mark_copy(copied, original, call, sites)
    returned = zip(return_of(callee).operands, call.result_types, strict=True)
    erase(call, [as_declared(b, values[value], declared) for value, declared in returned])


def _mark_copy(
    copy: Operation, original: Operation, call: CallOp, sites: Mapping[int, int] | None
) -> None:
    copy.location = original.location
    if ORIGIN in call.attributes:
        copy.attributes.setdefault(ORIGIN, call.attributes[ORIGIN])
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
