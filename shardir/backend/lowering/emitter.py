"""Lowers one function of a rank's program to a torch.fx graph, and tracks the memory of its values.

Values in the IR never change, but a kernel is faster if it may overwrite an operand, or write
straight into a state. So the emitter knows which values share memory, and when each memory is read
for the last time. Lowerings tell it the first (`share`, `borrow`), and ask it about the second
(`owns`, `take`, `destination`).
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import fx
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from shardir.backend.env import Env
from shardir.backend.lowering.graph_builder import GraphBuilder
from shardir.backend.lowering.symbol_values import SymbolValues
from shardir.dialects.annotations import BLOCK
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.state import StateOp, StoreOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import states_of
from shardir.interop.dtypes import DTYPES

OpT = TypeVar("OpT", bound=Operation)
Lowered = fx.Node | Sequence[fx.Node] | None
"""A node for each result of the op. One node for several results stands for a sequence of them."""

GraphCompiler = Callable[[fx.Graph, dict[str, object]], fx.Graph]
"""Takes a finished graph and its constants, to which it may add, and gives the graph to run."""

Lowering = Callable[["Emitter", OpT], Lowered]

Request = Callable[["Emitter", Sequence[SSAValue]], fx.Node]
"""Emits something in a caller's graph, given its emitter and the operands of its call."""

_LOWERINGS: dict[type, Lowering[Any]] = {}


def lowering(*kinds: type[OpT]) -> Callable[[Lowering[OpT]], Lowering[OpT]]:
    """Registers how ops of these classes, and of their subclasses, become nodes."""

    def register(function: Lowering[OpT]) -> Lowering[OpT]:
        _LOWERINGS.update(dict.fromkeys(kinds, function))
        return function

    return register


@dataclass(eq=False)
class Buffer:
    """One allocation, which one or more values share."""

    owned: bool = True
    """False for state, inputs and constants, which outlive the call."""
    last_use: float = -1
    """The position of the last op that reads it, through any value that has been emitted so far."""


@dataclass(frozen=True)
class Memory:
    """The buffers that a value may live in. They must stay as they are until its last use."""

    buffers: tuple[Buffer, ...]
    dense: bool = True
    """The value covers its one buffer, each element once, though maybe not in row-major order."""


class Emitter(GraphBuilder):
    """Lowers a block op by op.

    A result is taken to be new memory, unless its lowering calls `share` or `borrow`.
    """

    def __init__(
        self,
        module: ModuleOp,
        block: Block,
        rank: int,
        env: Env,
        symbols: SymbolValues,
        compiler: GraphCompiler | None,
    ) -> None:
        super().__init__(symbols)
        self.module = module
        self.block = block
        self.rank = rank
        self.env = env
        self.compiler = compiler
        self.eager = compiler is None
        """False if a compiler takes the graph afterwards, and plans the memory itself."""
        self.is_recorded = False
        """True if a CUDA graph may record the code, which must then read no tensor's values."""

        self.positions = {op: index for index, op in enumerate(block.ops)}
        self.memory: dict[SSAValue, Memory] = {}
        self._readers: Counter[Buffer] | None = None
        """For each buffer, how many operands of the current op live in it."""

        self.states: dict[str, tuple[fx.Node, Buffer]] = {}
        """The tensor of each state that the function uses, by name."""
        self.written: dict[SSAValue, str] = {}
        """The values that were made in the tensor of a state, with its name."""
        self.late_stores: dict[str, fx.Node] = {}
        """New values of states that must wait, since the old ones are still to be read."""
        self._has_written = False

        self.callees: dict[object, Any] = {}
        """The functions that have been emitted for calls: see `functions.py`."""
        self.seeds: fx.Node | None = None
        """What the caller resumes a program with that has yielded: see `yielding.py`."""
        self.host_nodes: dict[SSAValue, fx.Node] = {}
        """The values that the host has as well: see `host_values.py`."""
        self.requests: list[Request] | None = None
        """In a function that another calls, what it takes after its arguments: see `ask_caller`."""
        self.shared: dict[object, fx.Node] = {}
        """Nodes that a lowering makes for one op and uses for later ones, by a key of its own."""

    @cached_property
    def declarations(self) -> dict[str, StateOp]:
        return states_of(self.module)

    @property
    def is_of_block(self) -> bool:
        """Whether this is a block function, which runs once for each of several layers."""
        function = self.block.parent_op()
        return function is not None and BLOCK.is_on(function)

    def emit(self, op: Operation) -> None:
        """Lowers one op, with the lowering of the nearest of its classes that has one."""
        lower = next(filter(None, map(_LOWERINGS.get, type(op).__mro__)), None)
        if lower is None:
            raise error_at(op, f"{op.name} cannot run as it is; run auto-parallel first")
        self.op = op
        self._readers = None
        nodes = lower(self, op) or ()
        if isinstance(nodes, fx.Node):
            nodes = [nodes] if len(op.results) == 1 else self.unpack(nodes, len(op.results))
        for result, node in zip(op.results, nodes, strict=True):
            self.bind(result, node)

    def bind(self, value: SSAValue, node: fx.Node) -> None:
        """Makes `node` stand for `value`, whose memory must then last until its last use."""
        self.nodes[value] = node
        node.meta["type"] = value.type
        last_use = self.last_use(value)
        for buffer in self.memory.setdefault(value, Memory((Buffer(),))).buffers:
            buffer.last_use = max(buffer.last_use, last_use)

    def ask_caller(self, request: Request) -> fx.Node:
        """Returns a further argument, through which each caller passes what `request` gives there."""
        assert self.requests is not None
        self.requests.append(request)
        with self.graph.inserting_after(self.graph.find_nodes(op="placeholder")[-1]):
            return self.graph.placeholder(f"asked{len(self.requests)}")

    def last_use(self, value: SSAValue) -> float:
        """Returns the position of the last op that uses `value`, or -1 if none does."""
        return max((self.positions.get(use.operation, math.inf) for use in value.uses), default=-1)

    def empty(self, like: SSAValue) -> fx.Node:
        """Emits a new, unwritten tensor of the type of `like`."""
        shape, dtype, _ = tensor_of(like)
        return self.call(torch.empty, shape, dtype=DTYPES[dtype], device=self.env.device)

    def share(self, result: SSAValue, *operands: SSAValue, dense: bool = False) -> None:
        """Says that a result is a view of operands, or that work in flight reads them.

        Their memory then lasts until the result's last use. With `dense`, the result is all of its
        one operand, each element once.
        """
        buffers = tuple(dict.fromkeys(self._buffers_of(operands)))
        dense = dense and len(operands) == 1 and self.memory[operands[0]].dense
        self.memory[result] = Memory(buffers, dense)

    def borrow(self, result: SSAValue, *operands: SSAValue) -> None:
        """Says that a result may live in memory that outlasts the call, or in an operand's."""
        self.share(result, *operands)
        buffers = (Buffer(owned=False), *self.memory[result].buffers)
        self.memory[result] = Memory(buffers, dense=False)

    def keep(self, value: SSAValue) -> None:
        """Says that nothing may overwrite a value until the function ends."""
        for buffer in self.memory[value].buffers:
            buffer.last_use = math.inf

    def is_temporary(self, value: SSAValue) -> bool:
        """Whether a value surely lives in memory that this call made: no state and no input."""
        return all(buffer.owned for buffer in self.memory[value].buffers)

    def is_dead(self, buffer: Buffer, but: SSAValue | None = None) -> bool:
        """Whether nothing reads a buffer from here on.

        The current op may still read it, but only once, as the operand `but`.
        """
        assert self.op is not None
        position = self.positions[self.op]
        if buffer.last_use != position:
            return buffer.last_use < position
        if self._readers is None:
            self._readers = Counter(self._buffers_of(self.op.operands))
        return but is not None and buffer in self.memory[but].buffers and self._readers[buffer] == 1

    def owns(self, operand: SSAValue) -> bool:
        """Whether the current op may overwrite an operand: a dense temporary that dies here."""
        memory = self.memory[operand]
        return memory.dense and all(
            buffer.owned and self.is_dead(buffer, operand) for buffer in memory.buffers
        )

    def take(self, operand: SSAValue) -> fx.Node:
        """Returns an operand in contiguous memory that the current op may overwrite and keep."""
        if self.owns(operand):
            return self.method("contiguous", self[operand])
        return self.method("clone", self[operand], memory_format=torch.contiguous_format)

    def destination(
        self, result: SSAValue, stored: SSAValue | None = None, over: SSAValue | None = None
    ) -> fx.Node | None:
        """Returns the tensor of the state that a result is stored to, if the op may write there
        now.

        The caller must then do so, since the store will emit nothing. Where the result only stands
        for work in flight, `stored` is the value that it will give. With `over`, the op works in
        place, so that operand must be the state's old value.
        """
        stored = stored or result
        for use in stored.uses:
            if isinstance(store := use.operation, StoreOp) and store.symbol in self.states:
                node, buffer = self.states[store.symbol]
                if (over is None or self[over] is node) and self.is_dead(buffer, over):
                    self.memory[stored] = Memory((buffer,))
                    self.written[stored] = store.symbol
                    buffer.last_use = self.positions[store]
                    self.note_write()
                    return node
        return None

    def note_write(self) -> None:
        """Has the graph set `env.has_written`. Call it before emitting any write to a state."""
        if not self._has_written:
            self._has_written = True
            self.opaque(partial(setattr, self.env, "has_written", True))

    def _buffers_of(self, values: Sequence[SSAValue]) -> Iterator[Buffer]:
        return (buffer for value in values for buffer in self.memory[value].buffers)
