"""Keeps CUDA graphs for a program with symbols: one for each of a limited number of shapes."""

from collections import OrderedDict
from collections.abc import Callable, Container, Sequence
from typing import Any

from shardir.backend.env import Env
from shardir.backend.lowering.symbol_values import SymbolValues
from shardir.backend.targets.cudagraphs import GraphPool, Replayer, log

MAX_SHAPES = 16
"""Steps of any further shape run without a graph. Evicting would make a long run keep recording."""
_MAX_SEEN = 1024


class Replays:
    """Runs each step through the `Replayer` for its shape. A shape gets one when it comes again.

    All ranks see the same shapes, so they record together.
    """

    def __init__(
        self,
        env: Env,
        symbols: SymbolValues,
        fixed: Sequence[str],
        count: int,
        rates: Container[int],
    ) -> None:
        """A recording holds for one value of each symbol in `fixed`. The rest is `Replayer`'s."""
        self._env = env
        self._symbols = symbols
        self._fixed = fixed
        self._count = count
        self._rates = rates
        self._pool = GraphPool()
        self._seen = OrderedDict[object, None]()
        self.replayers: dict[object, Replayer] = {}

    def run(self, step: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
        key = tuple(self._symbols.values[name] for name in self._fixed)
        if key in self._seen and key not in self.replayers and len(self.replayers) < MAX_SHAPES:
            self.replayers[key] = self._replayer(step)
            if len(self.replayers) == MAX_SHAPES:
                message = "CUDA graphs now hold %d batch shapes; any others will run without them"
                log.warning(message, MAX_SHAPES)
        if key in self.replayers:
            return self.replayers[key](*arguments)
        self._seen[key] = None
        if len(self._seen) > _MAX_SEEN:
            self._seen.popitem(last=False)
        return step(*arguments)

    def _replayer(self, step: Callable[..., list[Any]]) -> Replayer:
        """Returns a replayer that keeps alive what the step builds from the symbols' values.

        The graph refers to that memory, which the symbols' caches might otherwise free.
        """
        retained: dict[int, object] = {}

        def retaining(*arguments: Any) -> list[Any]:
            self._symbols.retained = retained
            try:
                return step(*arguments)
            finally:
                self._symbols.retained = None

        return Replayer(retaining, self._env, self._count, self._rates, self._pool)
