"""Compiles a sharded program for one rank, into a `RankProgram` that is ready to run."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.debugging.anomalies import Watcher
from shardir.backend.env import Env
from shardir.backend.lowering import collectives, updates
from shardir.backend.lowering.randomness import with_sites
from shardir.backend.lowering.symbol_values import SymbolValues
from shardir.backend.rank_graphs import RankGraphs
from shardir.backend.targets import cudagraphs
from shardir.backend.targets.replays import Replays
from shardir.dialects.compile_stage import is_localized
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.symbols import guards_of, symbols_of
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.module import entry_of
from shardir.dialects.sizes import Values, symbols_in
from shardir.passes.localizing.localize import localized
from shardir.support.collector import no_collection
from shardir.support.errors import ShardirError

BACKENDS = ("eager", "inductor", "cudagraphs", "inductor+cudagraphs")

_MAX_REMEMBERED = 1024
"""For how many values of its symbols a program remembers which case fits."""

StepFunction = Callable[..., list[Any]]


class RankProgram:
    """The runnable form of a program on one rank.

    With symbols, its graphs take their sizes at run time. The rank's code may still depend on the
    sizes, mostly on whether a shard is empty. So the program is lowered once more for each such
    case that comes up.
    """

    def __init__(self, module: ModuleOp, rank: int, env: Env, backend: str) -> None:
        self._module = module
        self._rank = rank
        self._env = env
        self._backend = backend
        self._examples = {
            symbol.name: symbol.example
            for symbol in symbols_of(module)
            if symbol.name != MICROBATCH_AXIS
        }
        self._symbols = SymbolValues(env)
        self.watcher = Watcher()
        self._wrap_in_replay: Callable[[StepFunction], StepFunction] | None = None
        self.cases: list[RankGraphs] = []
        self._case_for = lru_cache(_MAX_REMEMBERED)(self._find_case)
        first = self._lower(self._examples)
        self.graph = first.graph
        """The first case's step. It takes the step's arguments, then the states that it uses."""
        if "cudagraphs" in backend:
            self._wrap_in_replay = self._replay_wrapper(first.local)
            first.wrap_step(self._wrap_in_replay)

    def startup(self) -> None:
        """Gives every state in `env.state` its first value."""
        for case in self.cases:
            case.forget_constants()
        self.cases[0].startup()

    def step(self, *arguments: torch.Tensor | float, symbols: Values | None = None) -> Any:
        """Runs one step, and returns this rank's shards of the results.

        `arguments` are its shards of the inputs, and then the hyperparameters. A program that
        yields returns a `Paused`.
        """
        if not self._examples:
            return self.cases[0].step(*arguments)
        values = symbols or self._examples
        case = self._case_for(*map(values.__getitem__, self._examples))
        self._symbols.start_step(values)
        return case.step(*arguments)

    def _find_case(self, *numbers: float) -> RankGraphs:
        """Returns the graphs for these values of the symbols, and lowers new ones if none fit."""
        values = dict(zip(self._examples, numbers, strict=True))
        for case in self.cases:
            if all(guard.holds(values) for guard in case.guards):
                return case
        return self._lower(values)

    @no_collection()
    def _lower(self, values: Values) -> RankGraphs:
        local = localized(self._module, self._rank, values)
        if is_localized(self._module):
            if self.cases:
                raise ShardirError(
                    f"the program was localized for other sizes than {values}; run the global one"
                )
            local = local.clone()  # `RankGraphs` changes its module, and this is the caller's
        is_compiled = "inductor" in self._backend
        is_recorded = "cudagraphs" in self._backend and cudagraphs.own_obstacle(local) is None
        case = RankGraphs(
            local, self._rank, self._env, self._symbols, self.watcher, is_compiled, is_recorded
        )
        if self._wrap_in_replay is not None:
            case.wrap_step(self._wrap_in_replay)
        self.cases.append(case)
        return case

    def _replay_wrapper(self, local: ModuleOp) -> Callable[[StepFunction], StepFunction]:
        """Returns a function that wraps a step so that it runs as a CUDA graph, where it can."""
        if reason := cudagraphs.obstacle(local, self._env):
            cudagraphs.log.warning("running without CUDA graphs: %s", reason)
            return lambda step: step
        arguments = entry_of(local).args
        rates = {argument.index for argument in arguments if updates.is_learning_rate(argument)}
        if not self._examples:
            return lambda step: cudagraphs.Replayer(step, self._env, len(arguments), rates)
        replays = Replays(
            self._env, self._symbols, self._fixed_by_recording(local), len(arguments), rates
        )
        return lambda step: partial(replays.run, step)

    def _fixed_by_recording(self, local: ModuleOp) -> list[str]:
        """Returns the symbols whose values a CUDA graph fixes. All ranks must call this together.

        A symbol is free only if every rank's kernels read it from a tensor, whatever case comes up.
        """
        inputs = filter(is_tensor, entry_of(self._module).args)
        in_shapes = symbols_in([tensor_of(argument).shape for argument in inputs])
        fixed = self._symbols.in_python | {symbol.name for symbol in in_shapes}
        has_one_case = len(guards_of(local)) == len(guards_of(self._module))

        def is_free(name: str) -> bool:
            return cudagraphs.on_all_ranks(self._env, has_one_case and name not in fixed)

        return [name for name in self._examples if not is_free(name)]


def compile_rank(module: ModuleOp, rank: int, env: Env, backend: str = "eager") -> RankProgram:
    """Returns one rank's runnable form of a program that has been through `auto-parallel`.

    `module` stays as it is. If `env` has links, all ranks must call this together.
    """
    require_backend(backend)
    if env.comm is not None:
        collectives.open_groups(module, env.comm)
    return RankProgram(with_sites(module), rank, env, backend)


def require_backend(backend: object) -> None:
    if backend not in BACKENDS:
        raise ShardirError(f"unknown backend {backend!r}; the choices are {', '.join(BACKENDS)}")
