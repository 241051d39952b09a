"""Functions as graph modules, and calls between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import fx
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from shardir.backend.lowering.emitter import Buffer, Emitter, Lowered, Memory, lowering
from shardir.backend.lowering.graphs import graph_module
from shardir.backend.lowering.host_values import on_host
from shardir.backend.lowering.state import declare_states, finish_stores
from shardir.backend.lowering.symbols import symbols_used_by
from shardir.dialects.annotations import MICROBATCH, SITE
from shardir.dialects.attributes import to_attr
from shardir.dialects.builder import erase
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.dist.types import is_tensor
from shardir.dialects.module import functions_of, return_of
from shardir.dialects.sizes import SymbolicError


def finish(e: Emitter) -> fx.GraphModule:
    return graph_module(e.graph if e.compiler is None else e.compiler(e.graph, e.constants), e.constants)


def emit_entry(e: Emitter) -> list[str]:
    """Emits a function that takes its arguments and then the states whose names this returns."""
    for index, argument in enumerate(e.block.args):
        e.memory[argument] = Memory((Buffer(owned=False),))
        e.bind(argument, e.graph.placeholder(f"arg{index}"))
    states = declare_states(e)
    results = [_released(e, value) for value in _emit_body(e)]
    finish_stores(e)
    e.graph.output(results)
    return states


def _emit_body(e: Emitter) -> Sequence[SSAValue]:
    for op in e.block.ops:
        if isinstance(op, ReturnOp):
            e.op = op
            return op.operands
        e.emit(op)
    return ()


def _released(e: Emitter, value: SSAValue) -> fx.Node:
    """The caller keeps a result, so it must not change with the next step."""
    is_ours = not is_tensor(value) or all(buffer.owned for buffer in e.memory[value].buffers)
    return e[value] if is_ours else e.method("clone", e[value])


def lift_state(entry: FuncOp, functions: dict[str, FuncOp]) -> None:
    """Leaves all loads and stores in the entry function, which alone can tell when a state's old value is dead."""
    lifted: dict[str, list[LoadOp]] = {}
    for call in [op for op in entry.body.block.ops if isinstance(op, CallOp)]:
        name = call.callee.string_value()
        if any(isinstance(op, StoreOp) for op in functions[name].body.block.ops):
            _inline(call, functions[name])
            continue
        if name not in lifted:
            lifted[name] = _loads_to_arguments(functions[name].body.block)
        loads = [load.clone() for load in lifted[name]]
        entry.body.block.insert_ops_before(loads, call)
        call.operands = [*call.operands, *(load.results[0] for load in loads)]


def _inline(call: CallOp, callee: FuncOp) -> None:
    assert call.parent is not None
    values: dict[SSAValue, SSAValue] = dict(zip(callee.body.block.args, call.operands, strict=True))
    for op in list(callee.body.block.ops)[:-1]:
        copy = op.clone(values)
        if any(symbol.name == MICROBATCH_AXIS for symbol in symbols_used_by(copy)):
            raise SymbolicError("the size of a microbatch in a function that writes state")
        if SITE.is_on(copy):
            copy.attributes.setdefault(MICROBATCH.name, call.attributes.get(MICROBATCH.name, to_attr(0)))
        call.parent.insert_op_before(copy, call)
    erase(call, [values[value] for value in return_of(callee).operands])


def _loads_to_arguments(block: Block) -> list[LoadOp]:
    loads = [op for op in block.ops if isinstance(op, LoadOp)]
    for load in loads:
        erase(load, [block.insert_arg(load.results[0].type, len(block.args))])
    return loads


@dataclass(frozen=True)
class Callee:
    """A function, emitted for callers that give up the same arguments."""

    module: fx.GraphModule
    arguments: list[Buffer]
    results: list[Memory]
    host_arguments: list[int]
    host_results: list[int]
    """The arguments that it also takes on the host, and the results that it also gives there, after the others."""


@lowering(CallOp)
def _call(e: Emitter, op: CallOp) -> Lowered:
    donated = tuple(e.owns(operand) for operand in op.operands)
    callee = _callee(e, op, donated)
    outer = {inner: e.memory[operand] for inner, operand in zip(callee.arguments, op.operands, strict=True)}
    for result, memory in zip(op.results, callee.results, strict=True):
        parts = [outer.setdefault(buffer, Memory((Buffer(buffer.owned),))) for buffer in memory.buffers]
        buffers = tuple(buffer for part in parts for buffer in part.buffers)
        e.memory[result] = Memory(buffers, memory.dense and all(part.dense for part in parts))
    if MICROBATCH.is_on(op):
        e.call(partial(setattr, e.env.rng, "microbatch", MICROBATCH.get(op)))
    # The callee empties the list, so that each argument is freed at its last use there.
    host_arguments = [on_host(e, op.operands[index]) for index in callee.host_arguments]
    returned = e.call(callee.module.forward, e.call(list, list(op.operands)), *host_arguments)
    nodes = e.unpack(returned, len(op.results) + len(callee.host_results))
    for index, node in zip(callee.host_results, nodes[len(op.results) :], strict=True):
        e.host_nodes[op.results[index]] = node
    return nodes[: len(op.results)]


def _callee(e: Emitter, op: CallOp, donated: tuple[bool, ...]) -> Callee:
    name = op.callee.string_value()
    if (name, donated) not in e.callees:
        e.callees[name, donated] = None
        inner = Emitter(e.module, functions_of(e.module)[name].body.block, e.rank, e.env, e.symbols, e.compiler)
        inner.callees = e.callees
        inner.is_recorded = e.is_recorded
        e.callees[name, donated] = _emit_callee(inner, donated)
    if (callee := e.callees[name, donated]) is None:
        raise error_at(op, f"@{name} calls itself")
    return callee


def _emit_callee(e: Emitter, donated: tuple[bool, ...]) -> Callee:
    box, buffers = e.graph.placeholder("arguments"), [Buffer(owned) for owned in donated]
    for argument, buffer in reversed(list(zip(e.block.args, buffers, strict=True))):
        e.memory[argument] = Memory((buffer,))
        e.bind(argument, e.method("pop", box))
    _refuse_state(e.block.ops)
    host_arguments = e.host_arguments = []
    results = _emit_body(e)
    host_results = {index: e.host_nodes[value] for index, value in enumerate(results) if value in e.host_nodes}
    e.graph.output([*(e[value] for value in results), *host_results.values()])
    return Callee(finish(e), buffers, [e.memory[value] for value in results], host_arguments, list(host_results))


def _refuse_state(ops: Iterable[Operation]) -> None:
    for op in ops:
        if isinstance(op, LoadOp | StoreOp):
            raise error_at(op, "only the step, and the functions that it calls directly, may use state")
