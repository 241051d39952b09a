"""What a graph needs of a program's symbols: sizes, and objects that are built from sizes, all found at run time."""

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
"""For how many values of its symbols an entry keeps what it has built."""


class SymbolTable:
    """One rank's. A graph calls the entries that it needs as it begins."""

    def __init__(self, env: Env) -> None:
        self._env = env
        self.values: Values = {}
        """Of the step that is running."""
        self.in_python: set[str] = set()
        """The symbols that some kernel gets as a plain number, which a CUDA graph would fix."""
        self.retained: dict[int, object] | None = None
        """If set, it keeps all that entries give alive, for a CUDA graph that refers to their memory."""
        self._scalars: dict[tuple[Symbolic, torch.dtype], torch.Tensor] = {}

    def start_step(self, values: Values) -> None:
        self.values = values
        for (number, _), tensor in self._scalars.items():
            tensor.fill_(evaluate(number, values))

    def entry(self, build: Callable[[Values], Any], depends_on: object) -> Callable[[], Any]:
        """A function that gives `build(values)`, built once for the values of the symbols in `depends_on`."""
        names = [symbol.name for symbol in symbols_in(depends_on)]
        self.in_python.update(names)
        built = lru_cache(_MAX_KEPT)(lambda *values: build(dict(zip(names, values, strict=True))))

        def current() -> Any:
            values, microbatch = self.values, self._env.rng.microbatch
            found = built(*[microbatch if name == MICROBATCH_AXIS else values[name] for name in names])
            if self.retained is not None and not isinstance(found, int | float):
                self.retained[id(found)] = found
            return found

        return current

    def scalar(self, number: Symbolic, dtype: torch.dtype) -> Callable[[], torch.Tensor] | None:
        """An entry for a number in a tensor on the device, which compiled code and CUDA graphs read anew at each step.

        None for a number that changes within a step.
        """
        if any(symbol.name == MICROBATCH_AXIS for symbol in symbols_in(number)):
            return None
        if (number, dtype) not in self._scalars:
            first = evaluate(number, self.values) if self.values else 0
            self._scalars[number, dtype] = torch.full((), first, dtype=dtype, device=self._env.device)
        tensor = self._scalars[number, dtype]
        return lambda: tensor


def symbols_used_by(op: Operation) -> list[Symbol | Number]:
    """In its attributes and in its results' shapes."""
    shapes = [tensor_of(result).shape for result in op.results if is_tensor(result)]
    return symbols_in([shapes, *map(from_attr, op.attributes.values())])
