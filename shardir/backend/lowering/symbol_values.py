"""Gives a graph the run-time values of a program's symbols, and objects built from them."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from xdsl.ir import Operation

from shardir.backend.env import Env
from shardir.dialects.attributes import from_attr
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.sizes import Number, Symbol, Symbolic, Values, evaluate, symbols_in

_MAX_KEPT = 256
"""For how many values of its symbols `derived` keeps what it has built."""


class SymbolValues:
    """The values that one rank's symbols have in the running step.

    A lowering asks it for functions, which the graph then calls to get a size, a transfer or
    anything else that depends on those values.
    """

    def __init__(self, env: Env) -> None:
        self._env = env
        self.values: Values = {}
        self.in_python: set[str] = set()
        """The symbols that some kernel gets as a plain number, which a CUDA graph would fix."""
        self.retained: dict[int, object] | None = None
        """If set, all that `derived` gives is kept alive here, for a CUDA graph that uses it."""
        self._scalars: dict[tuple[Symbolic, torch.dtype], torch.Tensor] = {}

    def start_step(self, values: Values) -> None:
        self.values = values
        for (number, _), tensor in self._scalars.items():
            tensor.fill_(evaluate(number, values))

    def derived(self, build: Callable[[Values], Any], depends_on: object) -> Callable[[], Any]:
        """Returns a function that gives `build(values)` for the running step.

        It builds once for each set of values of the symbols that occur in `depends_on`.
        """
        names = [symbol.name for symbol in symbols_in(depends_on)]
        self.in_python.update(names)
        built = lru_cache(_MAX_KEPT)(lambda *values: build(dict(zip(names, values, strict=True))))

        def current() -> Any:
            values = self.values
            microbatch = self._env.rng.microbatch
            key = [microbatch if name == MICROBATCH_AXIS else values[name] for name in names]
            found = built(*key)
            if self.retained is not None and not isinstance(found, int | float):
                self.retained[id(found)] = found
            return found

        return current

    def scalar(self, number: Symbolic, dtype: torch.dtype) -> Callable[[], torch.Tensor] | None:
        """Returns a function that gives a tensor on the device, which holds `number` at each step.

        Compiled code and CUDA graphs read such a tensor anew each time. Returns None for a number
        that changes within a step.
        """
        if any(symbol.name == MICROBATCH_AXIS for symbol in symbols_in(number)):
            return None
        if (number, dtype) not in self._scalars:
            first = evaluate(number, self.values) if self.values else 0
            device = self._env.device
            self._scalars[number, dtype] = torch.full((), first, dtype=dtype, device=device)
        tensor = self._scalars[number, dtype]
        return lambda: tensor


def symbols_used_by(op: Operation) -> list[Symbol | Number]:
    """Returns the symbols in an op's attributes and in the shapes of its results."""
    shapes = [tensor_of(result).shape for result in op.results if is_tensor(result)]
    return symbols_in([shapes, *map(from_attr, op.attributes.values())])
