"""Emits whole functions as graph modules, and lowers the calls between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import fx
from xdsl.dialects.func import CallOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from shardir.backend.lowering.emitter import Buffer, Emitter, Lowered, Memory, lowering
from shardir.backend.lowering.graphs import graph_module
from shardir.backend.lowering.host_values import on_host
from shardir.backend.lowering.state import declare_states, finish_stores
from shardir.dialects.annotations import MICROBATCH
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.dist.types import is_tensor
from shardir.dialects.module import functions_of


def finish(e: Emitter) -> fx.GraphModule:
    """Returns the emitted graph as a module that can run, after any compiler has had it."""
    return graph_module(
        e.graph if e.compiler is None else e.compiler(e.graph, e.constants), e.constants
    )


def emit_entry(e: Emitter) -> list[str]:
    """Emits the function that the runtime calls, and returns the names of the states that it uses.

    The function takes its own arguments, and then the tensors of those states.
    """
    for index, argument in enumerate(e.block.args):
        e.memory[argument] = Memory((Buffer(owned=False),))
        e.bind(argument, e.graph.placeholder(f"arg{index}"))
    states = declare_states(e)
    results = [_released(e, value) for value in _emit_body(e)]
    finish_stores(e)
    e.graph.output(results)
    return states


def _emit_body(e: Emitter) -> Sequence[SSAValue]:
    """Emits all ops of the block, and returns the values that it returns."""
    for op in e.block.ops:
        if isinstance(op, ReturnOp):
            e.op = op
            return op.operands
        e.emit(op)
    return ()


def _released(e: Emitter, value: SSAValue) -> fx.Node:
    """Returns a result in memory that the caller may keep, and that no later step changes."""
    if not is_tensor(value) or e.is_temporary(value):
        return e[value]
    return e.method("clone", e[value])


@dataclass(frozen=True)
class Callee:
    """A function of the program, emitted for all calls that give up the same arguments.

    The function may overwrite an argument that its caller gives up.
    """

    module: fx.GraphModule
    arguments: list[Buffer]
    results: list[Memory]
    """Where each result lives: in new buffers, or in those of `arguments`."""
    host_arguments: list[int]
    """The positions of the arguments that it also takes on the host, after the others."""
    host_results: list[int]
    """The positions of the results that it also gives on the host, after the others."""


@lowering(CallOp)
def _call(e: Emitter, op: CallOp) -> Lowered:
    donated = tuple(e.owns(operand) for operand in op.operands)
    callee = _callee(e, op, donated)
    _note_memory_of_results(e, op, callee)
    if MICROBATCH.is_on(op):
        e.call(partial(setattr, e.env.rng, "microbatch", MICROBATCH.get(op)))
    host_arguments = [on_host(e, op.operands[index]) for index in callee.host_arguments]
    # The callee empties this list, so that each argument is freed at its last use there.
    arguments = e.call(list, list(op.operands))
    returned = e.call(callee.module.forward, arguments, *host_arguments)
    nodes = e.unpack(returned, len(op.results) + len(callee.host_results))
    for index, node in zip(callee.host_results, nodes[len(op.results) :], strict=True):
        e.host_nodes[op.results[index]] = node
    return nodes[: len(op.results)]


def _note_memory_of_results(e: Emitter, op: CallOp, callee: Callee) -> None:
    """Translates the callee's buffers to the caller's: an operand's memory, or else new memory."""
    passed = zip(callee.arguments, op.operands, strict=True)
    outer = {inner: e.memory[operand] for inner, operand in passed}
    for result, memory in zip(op.results, callee.results, strict=True):
        parts = [outer.setdefault(own, Memory((Buffer(own.owned),))) for own in memory.buffers]
        buffers = tuple(buffer for part in parts for buffer in part.buffers)
        e.memory[result] = Memory(buffers, memory.dense and all(part.dense for part in parts))


def _callee(e: Emitter, op: CallOp, donated: tuple[bool, ...]) -> Callee:
    """Returns the function that `op` calls, and emits it if no such call has come before."""
    name = op.callee.string_value()
    if (name, donated) not in e.callees:
        e.callees[name, donated] = None  # a call of itself finds this
        block = functions_of(e.module)[name].body.block
        inner = Emitter(e.module, block, e.rank, e.env, e.symbols, e.compiler)
        inner.callees = e.callees
        inner.is_recorded = e.is_recorded
        e.callees[name, donated] = _emit_callee(inner, donated)
    if (callee := e.callees[name, donated]) is None:
        raise error_at(op, f"@{name} calls itself")
    return callee


def _emit_callee(e: Emitter, donated: tuple[bool, ...]) -> Callee:
    arguments = e.graph.placeholder("arguments")
    buffers = [Buffer(owned) for owned in donated]
    for argument, buffer in reversed(list(zip(e.block.args, buffers, strict=True))):
        e.memory[argument] = Memory((buffer,))
        e.bind(argument, e.method("pop", arguments))
    _refuse_state(e.block.ops)
    host_arguments = e.host_arguments = []
    results = _emit_body(e)
    host_results = [index for index, value in enumerate(results) if value in e.host_nodes]
    also_on_host = [e.host_nodes[results[index]] for index in host_results]
    e.graph.output([*(e[value] for value in results), *also_on_host])
    memories = [e.memory[value] for value in results]
    return Callee(finish(e), buffers, memories, host_arguments, host_results)


def _refuse_state(ops: Iterable[Operation]) -> None:
    for op in ops:
        if isinstance(op, LoadOp | StoreOp):
            message = "only the step, and the functions that it calls directly, may use state"
            raise error_at(op, message)
