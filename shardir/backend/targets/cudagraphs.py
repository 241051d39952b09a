"""Records a whole step as one CUDA graph, so that a step costs one launch."""

import logging
from collections.abc import Callable, Container, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.env import Env
from shardir.backend.lowering.randomness import is_capturable
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.calls import YieldOp
from shardir.dialects.dist.collectives import CommunicationOp, RecvOp, SendOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.routing import RouteOp
from shardir.dialects.module import steps_of
from shardir.dialects.offload import HostCopy

log = logging.getLogger("shardir")

MAX_CAPTURES = 4
"""How often a step is recorded before giving up.

A schedule that changes more than the learning rate would need a new graph for every step.
"""


_replayers: "WeakSet[Replayer]" = WeakSet()


def release_graphs() -> None:
    """Frees all CUDA graphs, since NCCL cannot end a group while one holds a collective of it."""
    for replayer in list(_replayers):
        replayer.give_up()


def obstacle(module: ModuleOp, env: Env) -> str | None:
    """Returns why the step cannot be recorded, if that is known in advance, and else None.

    All ranks must call this, since NCCL needs them all to record, or none.
    """
    if env.device.type != "cuda":
        return "the device is not a GPU"
    reason = own_obstacle(module)
    if on_all_ranks(env, reason is None):
        return None
    return reason or "another rank cannot record its step"


def on_all_ranks(env: Env, condition: bool) -> bool:
    return condition if env.comm is None else env.comm.holds_everywhere(condition)


def own_obstacle(module: ModuleOp) -> str | None:
    """Returns why one rank's program cannot be recorded, or None if it can."""
    for op in (op for function in steps_of(module) for op in function.body.block.ops):
        if isinstance(op, SendOp | RecvOp):
            return "messages between stages outlast a step's calls"
        if isinstance(op, YieldOp):
            return "the backward pass waits for the loop"
        if isinstance(op, HostCopy):
            return "what is offloaded gets new memory on the host at each step"
        if isinstance(op, RouteOp):
            return "the number of rows that each expert gets differs from step to step"
        if isinstance(op, CommunicationOp | ExchangeOp) and not torch.distributed.is_initialized():
            return "simulated ranks take turns within a step"
        if isinstance(op, AtenOp) and op.is_random and not is_capturable(module, op):
            return f"{op.name} draws from a generator that a graph cannot hold"
    return None


class GraphPool:
    """Memory that several graphs share.

    That is safe because they never run at once, and each one's results are copied out right away.
    """

    def __init__(self) -> None:
        self.graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    @property
    def handle(self) -> Any:
        """Torch's handle for the pool, or None if none of the graphs that keep it alive is left."""
        return next((graph.pool() for graph in self.graphs), None)


class Replayer:
    """Calls `step` once, which also warms it up, and from then on replays a recording of it.

    A graph fixes addresses and numbers. So inputs and learning rates are copied to tensors of its
    own, and a change of another hyperparameter or of a state's tensor records a new one.
    """

    def __init__(
        self,
        step: Callable[..., list[Any]],
        env: Env,
        count: int,
        rates: Container[int],
        pool: GraphPool | None = None,
    ) -> None:
        """The first `count` arguments are inputs and hyperparameters, and the rest are states.

        `rates` has the positions of the learning rates.
        """
        self.step = step
        self.env = env
        self.count = count
        self.rates = rates
        self.pool = pool or GraphPool()
        self.captures_left = MAX_CAPTURES
        self.is_warm = False
        self.graph: torch.cuda.CUDAGraph | None = None
        self.fixed: list[Any] = []
        """What the graph holds only for: other hyperparameters' values, and the states' `id`s."""
        self.arguments: list[Any] = []
        """Those that the graph was recorded with, and so reads."""
        self.results: list[Any] = []
        """The tensors that each replay overwrites."""
        _replayers.add(self)

    def __call__(self, *arguments: Any) -> list[Any]:
        fixed = [
            id(x) if i >= self.count else x
            for i, x in enumerate(arguments)
            if not self._is_copied(i, x)
        ]
        if self.is_warm and fixed != self.fixed:
            self.graph = None
            self.fixed = fixed
            self.results = []
            self._capture(arguments)
        self.is_warm = True
        if (graph := self.graph) is None:  # another thread may give it up
            return self.step(*arguments)
        for index, own in enumerate(self.arguments[: self.count]):
            given = arguments[index]
            if isinstance(given, Tensor):
                own.copy_(given)
            elif index in self.rates:
                own.fill_(given)
        self.env.rng.seed_all()
        graph.replay()
        if self.env.comm is not None:
            self.env.comm.watch(self.env.device)
        return [result.clone() if isinstance(result, Tensor) else result for result in self.results]

    def give_up(self) -> None:
        """Frees the graph, and runs without one from now on."""
        graph = self.graph
        self.graph = None
        self.captures_left = -1
        if graph is not None:
            self.pool.graphs.discard(graph)
            graph.reset()

    def _is_copied(self, index: int, argument: object) -> bool:
        return index < self.count and (isinstance(argument, Tensor) or index in self.rates)

    def _capture(self, arguments: Sequence[Any]) -> None:
        """Records a new graph. If any rank fails to, all go on without one."""
        self.captures_left -= 1
        if self.captures_left == -1:
            log.warning(
                "running without CUDA graphs: "
                "hyperparameters other than the learning rate keep changing"
            )
        if self.captures_left < 0:
            return
        stream = torch.cuda.current_stream()
        failure = None
        try:
            self.graph = self._record(arguments)
        except RuntimeError as error:  # nothing has run, so the step can still be called
            torch.cuda.set_stream(stream)
            failure = str(error)
        if not on_all_ranks(self.env, failure is None):
            self.give_up()
            self.arguments = []
            self.results = []
            reason = failure or "on another rank"
            log.warning("running without CUDA graphs: the step could not be recorded (%s)", reason)

    def _record(self, arguments: Sequence[Any]) -> torch.cuda.CUDAGraph:
        self.arguments = [
            self._own(x) if self._is_copied(i, x) else x for i, x in enumerate(arguments)
        ]
        graph = torch.cuda.CUDAGraph()
        for generator in self.env.rng.generators.values():
            graph.register_generator_state(generator)
        with torch.cuda.graph(graph, pool=self.pool.handle, capture_error_mode="thread_local"):
            self.results = self.step(*self.arguments)
        self.pool.graphs.add(graph)
        return graph

    def _own(self, argument: Tensor | float) -> Tensor:
        """Returns the graph's own tensor for an input or a learning rate."""
        if isinstance(argument, Tensor):
            return torch.empty_like(argument)
        return torch.empty((), dtype=torch.float32, device=self.env.device)
