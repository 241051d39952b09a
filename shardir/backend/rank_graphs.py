"""Lowers one rank's localized program to graphs, and runs them."""

from collections.abc import Callable, Generator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from shardir.backend.debugging.anomalies import Watcher
from shardir.backend.debugging.profiling import Profiled
from shardir.backend.env import Env
from shardir.backend.lowering import (
    assertions,
    aten,
    attention,
    calls,
    collectives,
    core,
    experts,
    foreign,
    halo,
    offload,
    packing,
    quantized,
    recurrence,
    ring,
    updates,
    yielding,
)
from shardir.backend.lowering.emitter import Emitter, GraphCompiler
from shardir.backend.lowering.functions import emit_entry, finish
from shardir.backend.lowering.graphs import failed_op
from shardir.backend.lowering.hoisting import hoist_constants
from shardir.backend.lowering.lifting import lift_state
from shardir.backend.lowering.symbol_values import SymbolValues
from shardir.backend.targets import inductor
from shardir.dialects.aten.assertions import ASSERT
from shardir.dialects.blocks.calls import block_functions
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.symbols import guards_of
from shardir.dialects.module import STARTUP, entry_of, functions_of
from shardir.interop.private.kernels import without_autograd
from shardir.interop.private.profiler import is_profiling
from shardir.interop.private.sdpa_backends import allowed_backends
from shardir.passes.driver import run_passes
from shardir.passes.fusion.fuse import Fuse
from shardir.passes.inlining.calls import inline_blocks
from shardir.passes.unfolding.loop_calls import loops_to_calls
from shardir.passes.unfolding.stacks import unfold_stacks
from shardir.support.errors import ShardirError

LOWERING_MODULES = (
    assertions,
    aten,
    attention,
    calls,
    collectives,
    core,
    experts,
    foreign,
    halo,
    offload,
    packing,
    quantized,
    recurrence,
    ring,
    updates,
    yielding,
)
"""Importing these registers their lowerings."""


class _Code(NamedTuple):
    """The Python function that was generated from a graph."""

    function: Callable[..., Any]
    states: list[str]
    """The names of the states whose tensors it takes after its own arguments."""


class Paused(NamedTuple):
    """A run that has given the outputs of its forward pass, and waits for their gradients."""

    outputs: list[torch.Tensor]
    are_read: list[bool]
    """For each output, whether the rest of the run reads its memory."""
    resume: Callable[[dict[int, torch.Tensor]], list[Any]]
    """Runs the rest, given a tensor for each `dist.seed` by its index, and returns the results."""


class RankGraphs:
    """The graphs of one localized program: its step, its constants and its start-up.

    Variants of the step for debugging are built when they are first needed.
    """

    def __init__(
        self,
        local: ModuleOp,
        rank: int,
        env: Env,
        symbols: SymbolValues,
        watcher: Watcher,
        is_compiled: bool,
        is_recorded: bool,
    ) -> None:
        """Lowers `local`, and changes it in doing so.

        With `is_compiled` inductor takes the step, and with `is_recorded` a CUDA graph may.
        """
        self.local = local
        self._rank = rank
        self._env = env
        self._symbols = symbols
        self._watcher = watcher
        self._is_recorded = is_recorded
        self._kept: list[torch.Tensor] = []
        """The results of the hoisted constant ops. The first step computes them."""
        # Skipping autograd's dispatch keys is faster, but inductor's tracing needs them.
        self._dispatch = nullcontext if is_compiled else without_autograd
        entry = entry_of(local)
        run_passes(local, [Fuse()])
        self.guards = guards_of(local)
        """The conditions on the symbols under which these graphs are right."""
        self._constants, _ = self._emit(hoist_constants(local, self._kept, env.changing))
        lift_state(entry, functions_of(local))
        loops_to_calls(local)
        self._compiler = inductor.SegmentCompiler(local, symbols) if is_compiled else None
        self._step, self.graph = self._emit(entry.body.block, self._compiler)

    def wrap_step(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._step = self._step._replace(function=wrap(self._step.function))

    def forget_constants(self) -> None:
        """Has the next step compute the hoisted constants again, as a new state requires."""
        self._kept.clear()

    def startup(self) -> None:
        self._env.rng.replay.manual_seed(self._env.rng.seed_of(STARTUP))
        if (function := functions_of(self.local).get(STARTUP)) is not None:
            unfold_stacks(self.local)
            self._run(self._emit(function.body.block)[0])

    def step(self, *arguments: torch.Tensor | float) -> Any:
        """Runs the step, and returns its results, or for a program that yields, a `Paused`."""
        self._env.sdpa_backends = allowed_backends(self._env.device)
        if not self._kept:
            self._kept += self._run(self._constants)
        self._env.rng.microbatch = 0
        if self._watcher.is_on:
            code = self._watched
        elif is_profiling():
            code = self._profiled
        else:
            code = self._step
        results = self._run(code, *arguments)
        if isinstance(results, Generator):
            results = self._pause(results)
        self._env.rng.step += 1
        return results

    def _pause(self, frame: Generator[Any, Any, list[Any]]) -> Paused:
        """Runs a program up to its yield."""
        step = self._env.rng.step
        symbols = self._symbols.values
        sdpa_backends = self._env.sdpa_backends

        def resume(seeds: dict[int, torch.Tensor]) -> list[Any]:
            # Other calls may have run meanwhile. The backward pass needs its forward's sizes and
            # kernels, and a recomputed random op must draw what it did.
            now = self._env.rng.step
            self._env.rng.step = step
            self._symbols.start_step(symbols)
            self._env.sdpa_backends = sdpa_backends
            try:
                with self._running():
                    frame.send(seeds)
            except StopIteration as end:
                return end.value
            finally:
                self._env.rng.step = now
            raise ShardirError("a program may yield only once")

        with self._running():
            outputs, are_read = next(frame)
        return Paused(outputs, are_read, resume)

    @cached_property
    def _watched(self) -> _Code:
        inline_blocks(self.local)  # so that each layer has its own name
        entry = entry_of(self.local)
        self._watcher.instrument(self.local, entry)
        return self._emit(entry.body.block)[0]

    @cached_property
    def _profiled(self) -> _Code:
        on_caller = self._env.comm.on_caller if self._env.comm else None
        step = self._step
        if block_functions(self.local) and not self._is_recorded:
            inline_blocks(self.local)
            step, _ = self._emit(entry_of(self.local).body.block, self._compiler)
        return step._replace(function=Profiled(step.function, self._rank, on_caller))

    def _emit(self, block: Block, compiler: GraphCompiler | None = None) -> tuple[_Code, fx.Graph]:
        e = Emitter(self.local, block, self._rank, self._env, self._symbols, compiler)
        e.is_recorded = self._is_recorded
        states = emit_entry(e)
        return _Code(finish(e).forward, states), e.graph

    def _run(self, code: _Code, *arguments: object) -> Any:
        states = [self._env.state[name] for name in code.states]
        with self._running():
            results = code.function(*arguments, *states)
        return results if isinstance(results, Generator) else list(results)

    @contextmanager
    def _running(self) -> Generator[None]:
        """Sets torch up to run a graph, and blames a kernel's failure on the op that called it."""
        try:
            with torch.no_grad(), self._dispatch():
                yield
        except (RuntimeError, LookupError, TypeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            # An assertion raises what the model itself would have.
            if (op := failed_op(error.__traceback__)) is None or op.name == ASSERT:
                raise
            raise error_at(op, f"{op.name} failed: {error}") from error
