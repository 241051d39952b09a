"""One rank's program, ready to run."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block

from shardir.backend.debugging.anomalies import Watcher
from shardir.backend.debugging.profiling import Profiled
from shardir.backend.env import Env
from shardir.backend.lowering import aten, attention, collectives, core, experts, updates
from shardir.backend.lowering.emitter import Emitter, GraphCompiler
from shardir.backend.lowering.functions import emit_entry, finish, lift_state
from shardir.backend.lowering.graphs import failed_op
from shardir.backend.lowering.hoisting import hoist_constants
from shardir.backend.lowering.randomness import with_sites
from shardir.backend.targets import cudagraphs, inductor
from shardir.dialects.compile_stage import is_localized
from shardir.dialects.dist.origin import error_at
from shardir.dialects.module import STARTUP, functions_of
from shardir.errors import ShardirError
from shardir.interop.private.kernels import without_autograd
from shardir.interop.private.profiler import is_profiling
from shardir.passes.driver import run_passes
from shardir.passes.fusion.fuse import Fuse
from shardir.passes.localizing.localize import localized

BACKENDS = ("eager", "inductor", "cudagraphs", "inductor+cudagraphs")
LOWERINGS = (aten, attention, core, experts, updates, collectives)
"""Importing these registers them."""


class _Code(NamedTuple):
    function: Callable[..., Any]
    states: list[str]
    """What it takes after its own arguments."""


class RankProgram:
    """The graphs of one rank. `graph` is the step's: it takes the step's arguments, then the states that it uses."""

    def __init__(self, local: ModuleOp, rank: int, env: Env, backend: str) -> None:
        self._local, self._rank, self._env = local, rank, env
        self._kept: list[torch.Tensor] = []
        self.watcher = Watcher()
        is_compiled = "inductor" in backend
        self._dispatch = nullcontext if is_compiled else without_autograd  # tracing needs the usual keys
        entry = _entry(local)
        run_passes(local, [Fuse()])
        self._constants, _ = self._emit(hoist_constants(local, self._kept, env.changing))
        lift_state(entry, functions_of(local))
        self._step, self.graph = self._emit(entry.body.block, inductor.with_compiled_segments if is_compiled else None)
        if "cudagraphs" in backend:
            self._step = self._step._replace(function=self._replayed(entry.body.block))

    def startup(self) -> None:
        """Gives every state in `env.state` its first value."""
        self._env.rng.replay.manual_seed(self._env.rng.seed_of(STARTUP))
        self._kept.clear()
        if (function := functions_of(self._local).get(STARTUP)) is not None:
            self._run(self._emit(function.body.block)[0])

    def step(self, *arguments: torch.Tensor | float) -> list[Any]:
        """Takes this rank's shards of the inputs, then the hyperparameters, and gives its shards of the results."""
        if not self._kept:
            self._kept += self._run(self._constants)
        self._env.rng.microbatch = 0
        code = self._watched if self.watcher.is_on else self._profiled if is_profiling() else self._step
        results = self._run(code, *arguments)
        self._env.rng.step += 1
        return results

    @cached_property
    def _watched(self) -> _Code:
        entry = _entry(self._local)
        self.watcher.instrument(self._local, entry)
        return self._emit(entry.body.block)[0]

    @cached_property
    def _profiled(self) -> _Code:
        on_caller = self._env.comm.on_caller if self._env.comm else None
        return self._step._replace(function=Profiled(self._step.function, self._rank, on_caller))

    def _emit(self, block: Block, compiler: GraphCompiler | None = None) -> tuple[_Code, fx.Graph]:
        e = Emitter(self._local, block, self._rank, self._env, compiler)
        states = emit_entry(e)
        return _Code(finish(e).forward, states), e.graph

    def _replayed(self, block: Block) -> Callable[..., Any]:
        if reason := cudagraphs.obstacle(self._local, self._env):
            cudagraphs.log.warning("running without CUDA graphs: %s", reason)
            return self._step.function
        rates = {argument.index for argument in block.args if updates.is_learning_rate(argument)}
        return cudagraphs.Replayer(self._step.function, self._env, len(block.args), rates)

    def _run(self, code: _Code, *arguments: object) -> list[Any]:
        states = [self._env.state[name] for name in code.states]
        try:
            with torch.no_grad(), self._dispatch():
                return list(code.function(*arguments, *states))
        except (RuntimeError, LookupError, TypeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError) or (op := failed_op(error.__traceback__)) is None:
                raise
            raise error_at(op, f"{op.name} failed: {error}") from error


def compile_rank(module: ModuleOp, rank: int, env: Env, backend: str = "eager") -> RankProgram:
    """Needs a program that has been through `auto-parallel`, and leaves it as it is."""
    if backend not in BACKENDS:
        raise ShardirError(f"unknown backend {backend!r}; the choices are {', '.join(BACKENDS)}")
    if env.comm is not None:
        collectives.open_groups(module, env.comm)
    local = localized(with_sites(module), rank)
    return RankProgram(local.clone() if is_localized(module) else local, rank, env, backend)


def _entry(module: ModuleOp) -> FuncOp:
    functions = functions_of(module)
    if (entry := functions.get("step") or functions.get("main")) is None:
        raise ShardirError("the program has neither @step nor @main")
    return entry
