"""Lowers a call of one of the program's functions: a stage's, a tile's or a layer's."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import fx
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.backend.lowering.emitter import Buffer, Emitter, Lowered, Memory, Request, lowering
from shardir.backend.lowering.functions import emit_body, finish
from shardir.backend.lowering.state import declare_states, finish_stores, lend_state
from shardir.dialects.annotations import MICROBATCH, SITE
from shardir.dialects.blocks.calls import renaming_for
from shardir.dialects.dist.collectives import WaitOp
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.module import functions_of


class _Passing(NamedTuple):
    """How a call passes its operands. Calls that agree in this share their callee's code."""

    donated: tuple[bool, ...]
    """Whether the caller gives each one up, so that the function may overwrite it."""
    firsts: tuple[int, ...]
    """The first operand with the same node as each. The results of a transfer in flight share one."""


@dataclass(frozen=True)
class Callee:
    """A function of the program, as it was emitted."""

    function: FuncOp
    module: fx.GraphModule
    states: list[str]
    """The states that a block function updates. It takes their tensors after its arguments."""
    requests: list[Request]
    """What it takes after those."""
    arguments: list[Buffer]
    """The buffers of its arguments, and then those of its states."""
    results: list[Memory]
    """Where each result lives: in new buffers, or in those of `arguments`."""
    places: list[int]
    """Where each result is among the values that it returns."""
    host_places: dict[int, int]
    """The same, for the results that it also gives on the host."""


@lowering(CallOp)
def _call(e: Emitter, op: CallOp) -> Lowered:
    callee = _callee(e, op)
    names = list(map(renaming_for(op, callee.function).name, callee.states))
    _note_memory_of_results(e, op, callee, names)
    if MICROBATCH.is_on(op):
        e.call(partial(setattr, e.env.rng, "microbatch", MICROBATCH.get(op)))
    if SITE.is_on(op):
        e.call(partial(setattr, e.env.rng, "site_offset", SITE.get(op)))
    states = [lend_state(e, name) for name in names]
    requested = [request(e, op.operands) for request in callee.requests]
    # The callee empties this list, so that each argument is freed at its last use there.
    arguments = e.call(list, list(op.operands))
    returned = e.call(callee.module.forward, arguments, *states, *requested)
    nodes = e.unpack(returned, len({*callee.places, *callee.host_places.values()}))
    for index, place in callee.host_places.items():
        e.host_nodes[op.results[index]] = nodes[place]
    return [nodes[place] for place in callee.places]


def _note_memory_of_results(e: Emitter, op: CallOp, callee: Callee, states: list[str]) -> None:
    """Translates the callee's buffers to the caller's: an operand's, a state's or new ones."""
    passed = [*map(e.memory.__getitem__, op.operands), *(Memory((e.states[x][1],)) for x in states)]
    outer = dict(zip(callee.arguments, passed, strict=True))
    for result, memory in zip(op.results, callee.results, strict=True):
        parts = [outer.setdefault(own, Memory((Buffer(own.owned),))) for own in memory.buffers]
        buffers = tuple(buffer for part in parts for buffer in part.buffers)
        e.memory[result] = Memory(buffers, memory.dense and all(part.dense for part in parts))


def _callee(e: Emitter, op: CallOp) -> Callee:
    """Returns the function that `op` calls, and emits it if no such call has come before."""
    name = op.callee.string_value()
    first_of: dict[fx.Node, int] = {}
    firsts = (first_of.setdefault(e[operand], index) for index, operand in enumerate(op.operands))
    key = name, _Passing(tuple(map(e.owns, op.operands)), tuple(firsts))
    if key not in e.callees:
        e.callees[key] = None  # a call of itself finds this
        function = functions_of(e.module)[name]
        inner = Emitter(e.module, function.body.block, e.rank, e.env, e.symbols, e.compiler)
        inner.callees = e.callees
        inner.is_recorded = e.is_recorded
        e.callees[key] = _emit_callee(inner, function, key[1])
    if (callee := e.callees[key]) is None:
        raise error_at(op, f"@{name} calls itself")
    return callee


def _emit_callee(e: Emitter, function: FuncOp, passing: _Passing) -> Callee:
    if not e.is_of_block:
        _refuse_state(e.block.ops)
    arguments = e.graph.placeholder("arguments")
    states = declare_states(e)
    buffers = _take_arguments(e, arguments, passing)
    requests = e.requests = []
    results = emit_body(e)
    overwritten = {e.states[name][1] for name in e.late_stores}
    for value in results:
        if overwritten.intersection(e.memory[value].buffers):
            e.memory[value] = Memory((Buffer(),), dense=False)
            e.nodes[value] = e.method("clone", e[value])
    finish_stores(e)
    returned: dict[fx.Node, int] = {}
    places = [returned.setdefault(e[value], len(returned)) for value in results]
    host_places = {
        index: returned.setdefault(e.host_nodes[value], len(returned))
        for index, value in enumerate(results)
        if value in e.host_nodes
    }
    e.graph.output(list(returned))
    buffers += [e.states[name][1] for name in states]
    memories = [e.memory[value] for value in results]
    return Callee(function, finish(e), states, requests, buffers, memories, places, host_places)


def _take_arguments(e: Emitter, arguments: fx.Node, passing: _Passing) -> list[Buffer]:
    """Takes the arguments out of their list, and returns their buffers."""
    nodes = [e.method("pop", arguments) for _ in e.block.args][::-1]
    buffers = [Buffer(owned) for owned in passing.donated]
    for argument, buffer, first in zip(e.block.args, buffers, passing.firsts, strict=True):
        e.memory[argument] = Memory((buffer,))
        e.bind(argument, nodes[first if _is_awaited(argument) else argument.index])
    return buffers


def _is_awaited(value: SSAValue) -> bool:
    return any(isinstance(use.operation, WaitOp) for use in value.uses)


def _refuse_state(ops: Iterable[Operation]) -> None:
    for op in ops:
        if isinstance(op, LoadOp | StoreOp):
            message = "only the step, and the functions that it calls directly, may use state"
            raise error_at(op, message)
