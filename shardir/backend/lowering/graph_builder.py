"""Builds a torch.fx graph whose nodes may call any Python object, in a fixed order."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import fx
from xdsl.ir import Operation, SSAValue

from shardir.backend.lowering.symbol_values import SymbolValues
from shardir.dialects.sizes import Symbolic, evaluate

_LITERALS = (fx.Node, bool, int, float, type(None), torch.dtype, torch.memory_format)
"""The arguments that fx may write into the code as they are."""


class GraphBuilder:
    """Appends nodes to a graph. They run in the order of their making, used or not.

    An argument of a node may be a node, an IR value that has one, a symbolic size, a list of those,
    or any other Python object.
    """

    def __init__(self, symbols: SymbolValues) -> None:
        self.symbols = symbols
        self.graph = fx.Graph()
        self.constants: dict[str, object] = {}
        """The Python objects that the graph refers to, by the names that it has for them."""
        self.nodes: dict[SSAValue, fx.Node] = {}
        self.op: Operation | None = None
        """The op that is being lowered. Each node notes it, for errors and for the profiler."""
        self._names: dict[int, str] = {}
        self._numbers: dict[Symbolic, fx.Node] = {}

    def __getitem__(self, value: SSAValue) -> fx.Node:
        return self.nodes[value]

    def call(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> fx.Node:
        """Emits `function(*args, **kwargs)`."""
        arguments = tuple(map(self._argument, args))
        keywords = {key: self._argument(value) for key, value in kwargs.items()}
        is_builtin = isinstance(function, BuiltinFunctionType)
        if is_builtin and getattr(torch, function.__name__, None) is function:
            return self._node("call_function", function, arguments, keywords)
        return self._node(
            "call_method", "__call__", (self.constant(function), *arguments), keywords
        )

    def opaque(self, function: Callable[..., Any], /, *args: object) -> fx.Node:
        """Emits a call that always runs as Python, and that inductor never sees.

        The nodes of ops outside the `aten` dialect run so in any case.
        """
        node = self.call(function, *args)
        node.meta["opaque"] = True
        return node

    def method(self, name: str, of: fx.Node, /, *args: object, **kwargs: object) -> fx.Node:
        """Emits `of.name(...)`. The name becomes code, so it must not come from the program."""
        keywords = {key: self._argument(value) for key, value in kwargs.items()}
        return self._node("call_method", name, (of, *map(self._argument, args)), keywords)

    def item(self, sequence: fx.Node, index: int) -> fx.Node:
        """Emits `sequence[index]`."""
        return self.method("__getitem__", sequence, index)

    def unpack(self, sequence: fx.Node, count: int) -> list[fx.Node]:
        """Returns a node for each of the first `count` items of a sequence."""
        items = [self.item(sequence, index) for index in range(count)]
        if sequence.meta.get("opaque"):
            for item in items:
                item.meta["opaque"] = True  # compiled code takes tensors, and no sequence of them
        return items

    def constant(self, value: object) -> fx.Node:
        """Returns a node for any Python object.

        The code refers to it by a name of ours, so that no text of the user's becomes code.
        """
        name = self._names.setdefault(id(value), f"c{len(self.constants)}")
        self.constants[name] = value
        return self._node("get_attr", name, (), {})

    def at_start(self, function: Callable[[], object]) -> fx.Node:
        """Emits `function()` at the start of the graph, where it splits no compiled segment."""
        first = next((node for node in self.graph.nodes if node.op != "placeholder"), None)
        with self.graph.inserting_before(first) if first else nullcontext():
            node = self.call(function)
        node.meta["op"] = None
        return node

    def _argument(self, value: object) -> Any:
        if isinstance(value, SSAValue):
            return self.nodes[value]
        if isinstance(value, Symbolic):
            return self._number(value)
        if type(value) in (list, tuple):
            return type(value)(map(self._argument, value))  # pyright: ignore
        return value if isinstance(value, _LITERALS) else self.constant(value)

    def _number(self, value: Symbolic) -> fx.Node:
        """Returns the node that works out a symbolic size or number, once in each run."""
        if value not in self._numbers:
            node = self.at_start(self.symbols.derived(partial(evaluate, value), value))
            node.meta["number"] = value
            self._numbers[value] = node
        return self._numbers[value]

    def _node(
        self, kind: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> fx.Node:
        node = self.graph.create_node(kind, target, args, kwargs, name=f"v{len(self.graph.nodes)}")
        node.meta["op"] = self.op
        return node
