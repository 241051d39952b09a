"""Copies a rank's graph so that it tells `torch.profiler` which phase, module and collective runs.

The ordinary graph has no such calls, so a step that is not profiled pays nothing for them.
"""

import threading
from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import fx
from xdsl.dialects.func import CallOp
from xdsl.ir import Operation

from shardir.backend.lowering.graphs import graph_module
from shardir.dialects.annotations import MICROBATCH
from shardir.dialects.attributes import from_attr
from shardir.dialects.calls import YieldOp
from shardir.dialects.dist.collectives import CollectiveOp, CommunicationOp, WaitOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.origin import ORIGIN, Origin, Phase, origin_of

RangePath = tuple[str, ...]
"""The names of nested ranges, the outermost first."""

Runner = Callable[[Callable[[], Any]], Any]
"""Calls a function in the thread that the profiler records."""


class _Ranges(threading.local):
    """The profiler's ranges that are open.

    Simulated ranks share them, so that one rank's end where the next one's begin.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self.records: list[torch.profiler.record_function] = []

    def show(self, path: RangePath) -> None:
        """Closes and opens ranges until just those of `path` are open."""
        while tuple(self.names) != path[: len(self.names)]:
            self.names.pop()
            self.records.pop().__exit__(None, None, None)
        for name in path[len(self.names) :]:
            self.names.append(name)
            self.records.append(torch.profiler.record_function(name).__enter__())


_ranges = _Ranges()


class Profiled:
    """Runs as a step's `function` does, inside named ranges.

    If that function replays a CUDA graph, it is one range, since no Python runs inside.
    """

    def __init__(self, function: Callable[..., Any], rank: int, runner: Runner | None) -> None:
        self._runner = runner
        self._root = (f"shardir::rank {rank}",)
        self._prefix: RangePath = self._root
        self._copies: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._function = self._copy(function) if _module_of(function) else function

    def __call__(self, *arguments: object) -> Any:
        result = self._shown(self._function, *arguments)
        return self._in_halves(result) if isinstance(result, Generator) else result

    def _in_halves(self, frame: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Runs a program that yields, with no range left open while it waits."""
        seeds = yield self._shown(next, frame)
        try:
            self._shown(frame.send, seeds)
        except StopIteration as end:
            return end.value

    def _shown(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls `function` inside the rank's range, and closes all ranges afterwards."""
        self._prefix = self._root
        try:
            self._show(())
            return function(*arguments)
        finally:
            self._prefix = ()
            self._show(())

    def _show(self, path: RangePath) -> None:
        show = partial(_ranges.show, self._prefix + path)
        if self._runner:
            self._runner(show)
        else:
            show()

    def _call(self, callee: Callable[..., Any], path: RangePath, *arguments: object) -> Any:
        """Calls a function of the program, so that its ranges lie inside `path`."""
        outer = self._prefix
        self._prefix = self._prefix + path
        results = callee(*arguments)
        self._prefix = outer
        return results

    def _copy(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the copy, with ranges, of a graph's function."""
        if function not in self._copies:
            module = _module_of(function)
            assert module is not None
            self._copies[function] = _GraphCopier(self, module).run()
        return self._copies[function]


class _GraphCopier:
    """Copies one graph, with a call of `_show` wherever the path changes."""

    def __init__(self, profiled: Profiled, module: fx.GraphModule) -> None:
        self.profiled = profiled
        self.module = module
        self.graph = fx.Graph()
        self.constants = dict[str, object]()
        self.values: dict[fx.Node, fx.Node] = {}

    def run(self) -> Callable[..., Any]:
        shown: RangePath | None = None
        for node in self.module.graph.nodes:
            ops = _ops_of(node)
            if (path := _path(ops)) and path != shown:
                self._call(partial(self.profiled._show, path))
                shown = path
            self.values[node] = self._copy(node, ops)
            if ops and isinstance(ops[0], CommunicationOp | ExchangeOp | CallOp):
                shown = None  # the callee, or another simulated rank, has shown its own
        return graph_module(self.graph, self.constants).forward

    def _copy(self, node: fx.Node, ops: Sequence[Operation]) -> fx.Node:
        runner = self.profiled._runner
        if node.op == "get_attr":
            return self._constant(self._attribute(node))
        is_kernel = ops and not isinstance(ops[0], CollectiveOp | ExchangeOp | CallOp | YieldOp)
        if runner is None or not is_kernel:
            return self.graph.node_copy(node, self.values.__getitem__)
        arguments, keywords = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        copy = self._call(partial(_run_node, runner, node.target), *arguments, **keywords)
        copy.meta = node.meta
        return copy

    def _attribute(self, node: fx.Node) -> object:
        """Returns the object that a node names. A function that the program calls is copied too."""
        value = getattr(self.module, str(node.target))
        op = node.meta.get("op")
        if not isinstance(op, CallOp) or _module_of(value) is None:
            return value
        index = op.attributes.get(MICROBATCH.name)
        path = () if index is None else (f"shardir::microbatch {from_attr(index)}",)
        return partial(self.profiled._call, self.profiled._copy(value), path)

    def _constant(self, value: object) -> fx.Node:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return self.graph.create_node("get_attr", name)

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> fx.Node:
        return self.graph.call_method("__call__", (self._constant(function), *arguments), keywords)


def _run_node(runner: Runner, target: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Runs a simulated rank's kernel in the one thread that the profiler records."""
    if isinstance(target, str):
        target = getattr(arguments[0], target)  # the node calls a method
        arguments = arguments[1:]
    return runner(torch.no_grad()(lambda: target(*arguments, **keywords)))


def _module_of(function: object) -> fx.GraphModule | None:
    """Returns the graph module whose `forward` is `function`, if there is one."""
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, fx.GraphModule) else None


def _ops_of(node: fx.Node) -> Sequence[Operation]:
    """Returns the ops that a node runs: one, or several for a segment that inductor compiled."""
    if node.op not in ("call_function", "call_method"):
        return ()
    op = node.meta.get("op")
    return node.meta.get("ops") or ([op] if op else ())


def _path(ops: Sequence[Operation]) -> RangePath:
    """Returns the ranges for some ops: their phases, their common modules, and any collective."""
    origins = [origin_of(op) for op in ops if ORIGIN in op.attributes]
    phases = "+".join(dict.fromkeys(origin.phase for origin in origins))
    path = [f"shardir::{phases}"] if phases else []
    for modules in zip(*map(_modules, origins), strict=False):
        if len(set(modules)) > 1:
            break
        path.append(f"module::{modules[0]}")
    path += [_name(op) for op in ops if isinstance(op, CommunicationOp | ExchangeOp | WaitOp)]
    return tuple(path)


def _modules(origin: Origin) -> list[str]:
    """Returns the modules that an op is in, the outermost first: "a", "a.b", "a.b.c".

    The update is in none, since one kernel serves the parameters of many.
    """
    parts = origin.module.split(".") if origin.module and origin.phase != Phase.UPDATE else []
    return list(accumulate(parts, "{}.{}".format))


def _name(op: CommunicationOp | ExchangeOp | WaitOp) -> str:
    if isinstance(op, WaitOp):
        started = op.operands[0].owner
        if isinstance(started, CommunicationOp | ExchangeOp):
            return f"{_name(started)} wait"
        return "dist::wait"
    return f"{op.name.replace('.', '::')}({', '.join(axis.name for axis in op.axes)})"
