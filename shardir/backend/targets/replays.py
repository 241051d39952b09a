"""CUDA graphs for a program with symbols: one for each of a bounded number of their values."""

from collections import OrderedDict
from collections.abc import Callable, Container, Sequence
from typing import Any

from shardir.backend.env import Env
from shardir.backend.lowering.symbols import SymbolTable
from shardir.backend.targets.cudagraphs import Pool, Replayer, log

MAX_SHAPES = 16
"""Steps of any further shape run without a graph. Evicting one would record again and again in a long run."""
_MAX_SEEN = 1024


class Replays:
    """A shape gets a `Replayer` when it comes again. All ranks see the same shapes, so they record together."""

    def __init__(self, env: Env, table: SymbolTable, fixed: Sequence[str], count: int, rates: Container[int]) -> None:
        """A recording holds only for one value of each symbol in `fixed`. `count` and `rates` are `Replayer`'s."""
        self._env, self._table, self._fixed, self._count, self._rates = env, table, fixed, count, rates
        self._pool = Pool()
        self._seen = OrderedDict[object, None]()
        self.replayers: dict[object, Replayer] = {}

    def run(self, step: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
        key = tuple(self._table.values[name] for name in self._fixed)
        if key in self._seen and key not in self.replayers and len(self.replayers) < MAX_SHAPES:
            self.replayers[key] = self._replayer(step)
            if len(self.replayers) == MAX_SHAPES:
                log.warning("CUDA graphs now hold %d batch shapes; any others will run without them", MAX_SHAPES)
        if key in self.replayers:
            return self.replayers[key](*arguments)
        self._seen[key] = None
        if len(self._seen) > _MAX_SEEN:
            self._seen.popitem(last=False)
        return step(*arguments)

    def _replayer(self, step: Callable[..., list[Any]]) -> Replayer:
        retained: dict[int, object] = {}

        def retaining(*arguments: Any) -> list[Any]:
            self._table.retained = retained
            try:
                return step(*arguments)
            finally:
                self._table.retained = None

        return Replayer(retaining, self._env, self._count, self._rates, self._pool)
