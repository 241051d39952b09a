"""One function of a rank's program as a torch.fx graph, and the registry of how each op gets there."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import BuiltinFunctionType
from typing import Any, TypeVar

import torch
from torch import fx
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from shardir.backend.env import Env
from shardir.backend.lowering.symbols import SymbolTable
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.state import StoreOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.sizes import Symbolic, evaluate
from shardir.interop.dtypes import DTYPES

OpT = TypeVar("OpT", bound=Operation)
Lowered = fx.Node | Sequence[fx.Node] | None
"""A node for each result of the op. One node for several results stands for a sequence of them."""

GraphCompiler = Callable[[fx.Graph, dict[str, object]], fx.Graph]
"""Takes a finished graph and its constants, to which it may add, and gives the graph to run."""

_LOWERINGS: dict[type, Callable[[Emitter, Any], Lowered]] = {}
_LITERALS = (fx.Node, bool, int, float, type(None), torch.dtype, torch.memory_format)


def lowering(*kinds: type[OpT]) -> Callable[[Callable[[Emitter, OpT], Lowered]], Callable[[Emitter, OpT], Lowered]]:
    """Registers how ops of these classes, and of their subclasses, become nodes."""

    def register(function: Callable[[Emitter, OpT], Lowered]) -> Callable[[Emitter, OpT], Lowered]:
        _LOWERINGS.update(dict.fromkeys(kinds, function))
        return function

    return register


@dataclass(eq=False)
class Buffer:
    """Memory that one or more values share."""

    owned: bool = True
    """False for state, inputs and constants, which outlive the call."""
    last_use: float = -1
    """The position of the last op that reads it, through any value that has been emitted so far."""


@dataclass(frozen=True)
class Memory:
    """Where a value lives."""

    buffers: tuple[Buffer, ...]
    dense: bool = True
    """The value covers its one buffer, each element once, though maybe not in row-major order."""


class Emitter:
    """Lowers a block op by op. A result is taken to be new memory, unless its lowering calls `share` or `borrow`."""

    def __init__(
        self, module: ModuleOp, block: Block, rank: int, env: Env, symbols: SymbolTable, compiler: GraphCompiler | None
    ) -> None:
        self.module, self.block, self.rank, self.env = module, block, rank, env
        self.symbols, self.compiler = symbols, compiler
        self.eager = compiler is None
        """False if a compiler takes the graph afterwards, and plans the memory itself."""
        self.graph = fx.Graph()
        self.constants: dict[str, object] = {}
        self._names: dict[int, str] = {}
        self._numbers: dict[Symbolic, fx.Node] = {}
        self.nodes: dict[SSAValue, fx.Node] = {}
        self.memory: dict[SSAValue, Memory] = {}
        self.states: dict[str, tuple[fx.Node, Buffer]] = {}
        self.positions = {op: index for index, op in enumerate(block.ops)}
        self.written: dict[SSAValue, str] = {}
        """The values that were made in the tensor of a state, with its name."""
        self.late_stores: dict[str, fx.Node] = {}
        self.callees: dict[object, Any] = {}
        self.seeds: fx.Node | None = None
        """What the caller resumes a program with that has yielded."""
        self.is_recorded = False
        """True if a CUDA graph may record the code, which then must not depend on any tensor's values."""
        self.host_nodes: dict[SSAValue, fx.Node] = {}
        """The values that the host has as well: see `host_values.py`."""
        self.host_arguments: list[int] | None = None
        """In a function that another calls, the arguments that it also takes on the host, after its own."""
        self.shared: dict[object, fx.Node] = {}
        """Nodes that a lowering makes for one op and uses again for later ones, by a key of its own."""
        self.op: Operation | None = None
        self._readers: Counter[Buffer] | None = None
        self._has_written = False

    def __getitem__(self, value: SSAValue) -> fx.Node:
        return self.nodes[value]

    def emit(self, op: Operation) -> None:
        lower = next(filter(None, map(_LOWERINGS.get, type(op).__mro__)), None)
        if lower is None:
            raise error_at(op, f"{op.name} cannot run as it is; run auto-parallel first")
        self.op, self._readers = op, None
        nodes = lower(self, op) or ()
        if isinstance(nodes, fx.Node):
            nodes = [nodes] if len(op.results) == 1 else self.unpack(nodes, len(op.results))
        for result, node in zip(op.results, nodes, strict=True):
            self.bind(result, node)

    def bind(self, value: SSAValue, node: fx.Node) -> None:
        self.nodes[value] = node
        node.meta["type"] = value.type
        last_use = self.last_use(value)
        for buffer in self.memory.setdefault(value, Memory((Buffer(),))).buffers:
            buffer.last_use = max(buffer.last_use, last_use)

    def last_use(self, value: SSAValue) -> float:
        return max((self.positions.get(use.operation, math.inf) for use in value.uses), default=-1)

    # Nodes

    def call(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> fx.Node:
        """Calls anything at run time. Nodes run in the order of their making, used or not."""
        arguments, keywords = tuple(map(self._argument, args)), {k: self._argument(v) for k, v in kwargs.items()}
        if isinstance(function, BuiltinFunctionType) and getattr(torch, function.__name__, None) is function:
            return self._node("call_function", function, arguments, keywords)
        return self._node("call_method", "__call__", (self.constant(function), *arguments), keywords)

    def opaque(self, function: Callable[..., Any], /, *args: object) -> fx.Node:
        """A call that always runs as Python. So do all the nodes of an op that is not a `RuledOp`."""
        node = self.call(function, *args)
        node.meta["opaque"] = True
        return node

    def method(self, name: str, of: fx.Node, /, *args: object, **kwargs: object) -> fx.Node:
        """`of.name(...)`. The name is written into the code, so it must not come from the program."""
        keywords = {key: self._argument(value) for key, value in kwargs.items()}
        return self._node("call_method", name, (of, *map(self._argument, args)), keywords)

    def unpack(self, sequence: fx.Node, count: int) -> list[fx.Node]:
        items = [self.method("__getitem__", sequence, index) for index in range(count)]
        for item in items if sequence.meta.get("opaque") else ():
            item.meta["opaque"] = True  # compiled code takes tensors, and no sequence of them
        return items

    def constant(self, value: object) -> fx.Node:
        """Any Python object. The code refers to it by a name of ours, so no text of the user's becomes code."""
        name = self._names.setdefault(id(value), f"c{len(self.constants)}")
        self.constants[name] = value
        return self._node("get_attr", name, (), {})

    def at_start(self, entry: Callable[[], object]) -> fx.Node:
        """Calls an entry of the symbol table as the function begins, where the call splits no compiled segment."""
        first = next((node for node in self.graph.nodes if node.op != "placeholder"), None)
        with self.graph.inserting_before(first) if first else nullcontext():
            node = self.call(entry)
        node.meta["op"] = None
        return node

    def empty(self, like: SSAValue) -> fx.Node:
        shape, dtype, _ = tensor_of(like)
        return self.call(torch.empty, shape, dtype=DTYPES[dtype], device=self.env.device)

    def _argument(self, value: object) -> Any:
        if isinstance(value, SSAValue):
            return self.nodes[value]
        if isinstance(value, Symbolic):
            return self._number(value)
        if type(value) in (list, tuple):
            return type(value)(map(self._argument, value))  # pyright: ignore
        return value if isinstance(value, _LITERALS) else self.constant(value)

    def _number(self, value: Symbolic) -> fx.Node:
        if value not in self._numbers:
            self._numbers[value] = self.at_start(self.symbols.entry(partial(evaluate, value), value))
            self._numbers[value].meta["number"] = value
        return self._numbers[value]

    def _node(self, kind: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        node = self.graph.create_node(kind, target, args, kwargs, name=f"v{len(self.graph.nodes)}")
        node.meta["op"] = self.op
        return node

    # Memory

    def share(self, result: SSAValue, *operands: SSAValue, dense: bool = False) -> None:
        """Says that a result is a view of operands, or that work in flight reads them until the result's last use.

        `dense`: the result is all of the one operand, each element once.
        """
        buffers = tuple(dict.fromkeys(b for operand in operands for b in self.memory[operand].buffers))
        self.memory[result] = Memory(buffers, dense and len(operands) == 1 and self.memory[operands[0]].dense)

    def borrow(self, result: SSAValue, *operands: SSAValue) -> None:
        """Says that a result may live in memory that outlasts the call, or in that of `operands`."""
        self.share(result, *operands)
        self.memory[result] = Memory((Buffer(owned=False), *self.memory[result].buffers), dense=False)

    def is_dead(self, buffer: Buffer, but: SSAValue | None = None) -> bool:
        """Whether nothing reads a buffer from here on, except this op through the operand `but`, once."""
        assert self.op is not None
        position = self.positions[self.op]
        if buffer.last_use != position:
            return buffer.last_use < position
        if self._readers is None:
            self._readers = Counter(b for operand in self.op.operands for b in self.memory[operand].buffers)
        return but is not None and buffer in self.memory[but].buffers and self._readers[buffer] == 1

    def owns(self, operand: SSAValue) -> bool:
        """Whether the current op may overwrite an operand: a dense intermediate that nothing else will read."""
        memory = self.memory[operand]
        return memory.dense and all(buffer.owned and self.is_dead(buffer, operand) for buffer in memory.buffers)

    def take(self, operand: SSAValue) -> fx.Node:
        """The operand, contiguous, in memory that the current op may overwrite and return as new."""
        if self.owns(operand):
            return self.method("contiguous", self[operand])
        return self.method("clone", self[operand], memory_format=torch.contiguous_format)

    def destination(
        self, result: SSAValue, stored: SSAValue | None = None, over: SSAValue | None = None
    ) -> fx.Node | None:
        """The tensor of the state that a result is stored to, if the current op may write it there right away.

        Where the result only stands for work in flight, `stored` is the value that it will give. With `over`,
        the op works in place, so that operand must be the state's old value.
        """
        stored = stored or result
        for use in stored.uses:
            if isinstance(store := use.operation, StoreOp) and store.symbol in self.states:
                node, buffer = self.states[store.symbol]
                if (over is None or self[over] is node) and self.is_dead(buffer, over):
                    self.memory[stored], self.written[stored] = Memory((buffer,)), store.symbol
                    buffer.last_use = self.positions[store]
                    self.note_write()
                    return node
        return None

    def note_write(self) -> None:
        """Comes before any node that writes a state."""
        if not self._has_written:
            self._has_written = True
            self.opaque(partial(setattr, self.env, "has_written", True))
