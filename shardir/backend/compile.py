"""One rank's program, ready to run."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.debugging.anomalies import Watcher
from shardir.backend.env import Env
from shardir.backend.lowering import collectives, updates
from shardir.backend.lowering.randomness import with_sites
from shardir.backend.lowering.symbols import SymbolTable
from shardir.backend.rank_graphs import RankGraphs, entry_of
from shardir.backend.targets import cudagraphs
from shardir.backend.targets.replays import Replays
from shardir.collector import no_collection
from shardir.dialects.compile_stage import is_localized
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.symbols import guards_of, symbols_of
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.sizes import Values, symbols_in
from shardir.errors import ShardirError
from shardir.passes.localizing.localize import localized

BACKENDS = ("eager", "inductor", "cudagraphs", "inductor+cudagraphs")

_MAX_REMEMBERED = 1024

StepFunction = Callable[..., list[Any]]


class RankProgram:
    """`graph` is the step's: it takes the step's arguments, then the states that it uses.

    With symbols, the graphs take their sizes at run time. Where the rank's own code depends on the sizes, mostly on
    whether a shard is empty, it is lowered once more for each case that comes up.
    """

    def __init__(self, module: ModuleOp, rank: int, env: Env, backend: str) -> None:
        self._module, self._rank, self._env, self._backend = module, rank, env, backend
        self._examples = {s.name: s.example for s in symbols_of(module) if s.name != MICROBATCH_AXIS}
        self._table, self.watcher = SymbolTable(env), Watcher()
        self._replay: Callable[[StepFunction], StepFunction] | None = None
        self.cases: list[RankGraphs] = []
        self._case_for = lru_cache(_MAX_REMEMBERED)(self._find_case)
        first = self._lower(self._examples)
        self.graph = first.graph
        if "cudagraphs" in backend:
            self._replay = self._replaying(first.local)
            first.wrap_step(self._replay)

    def startup(self) -> None:
        """Gives every state in `env.state` its first value."""
        for case in self.cases:
            case.forget_constants()
        self.cases[0].startup()

    def step(self, *arguments: torch.Tensor | float, symbols: Values | None = None) -> Any:
        """Takes this rank's shards of the inputs, then the hyperparameters, and gives its shards of the results."""
        if not self._examples:
            return self.cases[0].step(*arguments)
        values = symbols or self._examples
        case = self._case_for(*map(values.__getitem__, self._examples))
        self._table.start_step(values)
        return case.step(*arguments)

    def _find_case(self, *numbers: float) -> RankGraphs:
        values = dict(zip(self._examples, numbers, strict=True))
        fitting = (case for case in self.cases if all(guard.holds(values) for guard in guards_of(case.local)))
        return next(fitting, None) or self._lower(values)

    @no_collection()
    def _lower(self, values: Values) -> RankGraphs:
        local = localized(self._module, self._rank, values)
        if is_localized(self._module):
            if self.cases:
                raise ShardirError(f"the program was localized for other sizes than {values}; run the global one")
            local = local.clone()
        is_compiled = "inductor" in self._backend
        is_recorded = "cudagraphs" in self._backend and cudagraphs.own_obstacle(local) is None
        case = RankGraphs(local, self._rank, self._env, self._table, self.watcher, is_compiled, is_recorded)
        if self._replay is not None:
            case.wrap_step(self._replay)
        self.cases.append(case)
        return case

    def _replaying(self, local: ModuleOp) -> Callable[[StepFunction], StepFunction]:
        if reason := cudagraphs.obstacle(local, self._env):
            cudagraphs.log.warning("running without CUDA graphs: %s", reason)
            return lambda step: step
        arguments = entry_of(local).args
        rates = {argument.index for argument in arguments if updates.is_learning_rate(argument)}
        if not self._examples:
            return lambda step: cudagraphs.Replayer(step, self._env, len(arguments), rates)
        replays = Replays(self._env, self._table, self._fixed_by_recording(local), len(arguments), rates)
        return lambda step: partial(replays.run, step)

    def _fixed_by_recording(self, local: ModuleOp) -> list[str]:
        """All symbols, except numbers that every rank's kernels read from tensors, whatever case it may come to."""
        shapes = [tensor_of(argument).shape for argument in entry_of(self._module).args if is_tensor(argument)]
        fixed = self._table.in_python | {symbol.name for symbol in symbols_in(shapes)}
        has_one_case = len(guards_of(local)) == len(guards_of(self._module))
        is_free = partial(cudagraphs.on_all_ranks, self._env)
        return [name for name in self._examples if not is_free(has_one_case and name not in fixed)]


def compile_rank(module: ModuleOp, rank: int, env: Env, backend: str = "eager") -> RankProgram:
    """Needs a program that has been through `auto-parallel`, and leaves it as it is."""
    require_backend(backend)
    if env.comm is not None:
        collectives.open_groups(module, env.comm)
    return RankProgram(with_sites(module), rank, env, backend)


def require_backend(backend: object) -> None:
    if backend not in BACKENDS:
        raise ShardirError(f"unknown backend {backend!r}; the choices are {', '.join(BACKENDS)}")
