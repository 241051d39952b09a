"""What a forward pass does in Python, which a trace cannot repeat at each step."""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch

from shardir.errors import ShardirError
from shardir.frontend.tracing.sources import error_on_line
from shardir.interop.private import tracing as internals

_CONTAINERS = (dict, list, set, deque)
_PLAIN = (bool, int, float, str, tuple, torch.Size)
_INTERNAL = frozenset(vars(torch.nn.Module())) - {"training"}
_ABSENT = object()


class Attributes:
    """Every module's attributes, and the contents of those that are containers, as they are now."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = [(path, vars(module), dict(vars(module))) for path, module in model.named_modules()]
        self._model, self._tensors = model, _tensor_names(model)
        values = (value for _, _, saved in self._modules for value in saved.values())
        self._contents = {id(value): (value, _items(value)) for value in values if isinstance(value, _CONTAINERS)}

    def changed(self) -> Iterator[str]:
        """State is left out, but not a buffer or parameter that has come into being."""
        yield from _tensor_names(self._model) - self._tensors
        for path, live, saved in self._modules:
            for name in {**saved, **live}.keys() - _INTERNAL:
                if not internals.lazy_state_of_rnn(name) and self._differs(
                    saved.get(name, _ABSENT), live.get(name, _ABSENT)
                ):
                    yield f"{path}.{name}" if path else name

    def restore(self) -> None:
        for _, live, saved in self._modules:
            live.clear()
            live.update(saved)
        for container, items in self._contents.values():
            if not _same(_items(container), items):
                container.clear()
                pairs = dict(zip(items[::2], items[1::2], strict=True)) if isinstance(container, dict) else items
                (container.update if isinstance(container, dict | set) else container.extend)(pairs)

    def _differs(self, old: Any, new: Any) -> bool:
        if old is new:
            return id(old) in self._contents and not _same(_items(old), self._contents[id(old)][1])
        return not (type(old) is type(new) and isinstance(old, _PLAIN) and repr(old) == repr(new))


def _tensor_names(model: torch.nn.Module) -> set[str]:
    named = *model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)
    return {name for name, _ in named}


def _items(container: Any) -> list[Any]:
    return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)


def _same(items: list[Any], others: list[Any]) -> bool:
    return len(items) == len(others) and all(item is other for item, other in zip(items, others, strict=True))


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
