"""Refusing a forward pass that draws from Python's or NumPy's generator, which a trace cannot repeat at each step."""

import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch

from shardir.errors import ShardirError
from shardir.frontend.tracing.sources import error_on_line


class PythonGenerators:
    """The generators of Python and NumPy: the global ones, and those that modules hold."""

    def __init__(self, model: torch.nn.Module) -> None:
        kinds = (random.Random, np.random.RandomState, np.random.Generator)
        held = [value for module in model.modules() for value in vars(module).values() if isinstance(value, kinds)]
        self._generators: list[Any] = [random, np.random, *(g for g in held if not isinstance(g, random.SystemRandom))]
        self._saved = list(map(_state, self._generators))

    def drawn_from(self) -> str | None:
        for generator, saved in zip(self._generators, self._saved, strict=True):
            if _comparable(_state(generator)) != _comparable(saved):
                return "Python" if hasattr(generator, "getstate") else "NumPy"
        return None

    def restore(self) -> None:
        for generator, saved in zip(self._generators, self._saved, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = saved
            else:
                (generator.setstate if hasattr(generator, "getstate") else generator.set_state)(saved)

    def refuse_draw(self, run: Callable[[], object]) -> None:
        """Runs the forward pass again, line by line, to name the one that draws. An import draws only once."""

        def watch(frame: FrameType, event: str, _: object) -> Any:
            nonlocal line
            if frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "shardir", "random", "numpy"):
                return None
            if owner := self.drawn_from():
                raise _draw_error(owner, *line)
            line = frame.f_code.co_filename, frame.f_lineno
            return watch

        line, previous = ("", 0), sys.gettrace()
        self.restore()
        sys.settrace(watch)
        try:
            run()
        finally:
            sys.settrace(previous)
            self.restore()


def _draw_error(owner: str, file: str, line: int) -> ShardirError:
    message = (
        f"the forward pass draws from {owner}'s random generator, but the model's Python runs only once, so every "
        "step would get the same number; draw with torch (torch.rand) and choose with torch.where"
    )
    return error_on_line(message, file, line)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _comparable(value) for key, value in state.items()}
    return state.tobytes() if isinstance(state, np.ndarray) else state
