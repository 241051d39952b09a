"""A copy of a rank's graph that tells `torch.profiler` which phase, module and collective is running."""

import threading
from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import accumulate, takewhile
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

Path = tuple[str, ...]
"""The names of nested ranges, the outermost first."""

Runner = Callable[[Callable[[], Any]], Any]
"""Calls a function in the thread that the profiler records."""


class _Ranges(threading.local):
    """The ranges that are open. Simulated ranks share them, so that one rank's end where the next one's begin."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.records: list[torch.profiler.record_function] = []

    def show(self, path: Path) -> None:
        while tuple(self.names) != path[: len(self.names)]:
            self.names.pop()
            self.records.pop().__exit__(None, None, None)
        for name in path[len(self.names) :]:
            self.names.append(name)
            self.records.append(torch.profiler.record_function(name).__enter__())


_ranges = _Ranges()


class Profiled:
    """Runs as `function` does. If that replays a CUDA graph, it is one range, since no Python runs inside."""

    def __init__(self, function: Callable[..., Any], rank: int, runner: Runner | None) -> None:
        self._runner, self._root = runner, (f"shardir::rank {rank}",)
        self._prefix: Path = self._root
        self._copies: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._function = self._copy(function) if _module_of(function) else function

    def __call__(self, *arguments: object) -> Any:
        result = self._shown(self._function, *arguments)
        return self._in_halves(result) if isinstance(result, Generator) else result

    def _in_halves(self, frame: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        seeds = yield self._shown(next, frame)
        try:
            self._shown(frame.send, seeds)
        except StopIteration as end:
            return end.value

    def _shown(self, function: Callable[..., Any], *arguments: object) -> Any:
        self._prefix = self._root
        try:
            self._show(())
            return function(*arguments)
        finally:
            self._prefix = ()
            self._show(())

    def _show(self, path: Path) -> None:
        show = partial(_ranges.show, self._prefix + path)
        self._runner(show) if self._runner else show()

    def _call(self, callee: Callable[..., Any], path: Path, *arguments: object) -> Any:
        outer, self._prefix = self._prefix, self._prefix + path
        results = callee(*arguments)
        self._prefix = outer
        return results

    def _copy(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function not in self._copies:
            module = _module_of(function)
            assert module is not None
            self._copies[function] = _Copier(self, module).run()
        return self._copies[function]


class _Copier:
    """Copies one graph, with a call of `_show` wherever the path changes."""

    def __init__(self, profiled: Profiled, module: fx.GraphModule) -> None:
        self.profiled, self.module = profiled, module
        self.graph, self.constants = fx.Graph(), dict[str, object]()
        self.values: dict[fx.Node, fx.Node] = {}

    def run(self) -> Callable[..., Any]:
        shown: Path | None = None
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
        if runner is None or not ops or isinstance(ops[0], CollectiveOp | ExchangeOp | CallOp | YieldOp):
            return self.graph.node_copy(node, self.values.__getitem__)
        arguments, keywords = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        copy = self._call(partial(_run_node, runner, node.target), *arguments, **keywords)
        copy.meta = node.meta
        return copy

    def _attribute(self, node: fx.Node) -> object:
        value, op = getattr(self.module, str(node.target)), node.meta.get("op")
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
    """The profiler records one thread, so a simulated rank has its kernels run there."""
    if isinstance(target, str):
        target, arguments = getattr(arguments[0], target), arguments[1:]
    return runner(torch.no_grad()(lambda: target(*arguments, **keywords)))


def _module_of(function: object) -> fx.GraphModule | None:
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, fx.GraphModule) else None


def _ops_of(node: fx.Node) -> Sequence[Operation]:
    """A segment that inductor has compiled stands for several."""
    if node.op not in ("call_function", "call_method"):
        return ()
    return node.meta.get("ops") or ([op] if (op := node.meta.get("op")) else ())


def _path(ops: Sequence[Operation]) -> Path:
    """The phases of the ops, the modules that all of them are in, and the collective if they are one."""
    origins = [origin_of(op) for op in ops if ORIGIN in op.attributes]
    phases = "+".join(dict.fromkeys(origin.phase for origin in origins))
    levels = zip(*map(_modules, origins), strict=False)
    modules = [f"module::{level[0]}" for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    collectives = [_name(op) for op in ops if isinstance(op, CommunicationOp | ExchangeOp | WaitOp)]
    return (*([f"shardir::{phases}"] if phases else []), *modules, *collectives)


def _modules(origin: Origin) -> list[str]:
    """A module and those around it. The update has none, since one kernel serves the parameters of many."""
    parts = origin.module.split(".") if origin.module and origin.phase != Phase.UPDATE else []
    return list(accumulate(parts, "{}.{}".format))


def _name(op: CommunicationOp | ExchangeOp | WaitOp) -> str:
    if isinstance(op, WaitOp):
        started = op.operands[0].owner
        return f"{_name(started)} wait" if isinstance(started, CommunicationOp | ExchangeOp) else "dist::wait"
    return f"{op.name.replace('.', '::')}({', '.join(axis.name for axis in op.axes)})"
