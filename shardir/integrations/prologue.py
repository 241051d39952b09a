"""Takes the bookkeeping out of the call of one of transformers' vision encoders.

Such an encoder begins by working out its patches' positions and windows from its images' sizes, in
Python, with the functions `get_vision_*`. That prologue needs no weight and no pixel. Run ahead, it
leaves the rest of the call to one program, in place of one for each layer.
"""

import inspect
import sys
from collections import deque
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack, suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch

from shardir.frontend.tracing.manual.regions import current_placing
from shardir.interop import trees
from shardir.interop.private.multimodal import NOT_READ, is_stock_forward
from shardir.interop.private.patching import replacing

_HELPER = "get_vision_"

Results = list[tuple[str, Any]]
"""Each helper's name with what it returned, in the order of the calls."""


class _EndOfPrologueError(Exception):
    """`forward` has come to something that must happen only once."""


class VisionPrologue:
    """The prologue of one encoder's `forward`: see `session/libraries.py`."""

    def __init__(self, module: torch.nn.Module, forward: Any, helpers: list[str]) -> None:
        self._module = module
        self._function = inspect.unwrap(forward.__func__)
        self._helpers = helpers
        self.after = partial(_replaying, forward, self._function.__module__, helpers)

    def run(self, *args: Any, **kwargs: Any) -> Results:
        """Runs `forward` for as long as it needs nothing but settings and integers."""
        results: Results = []
        function = self._function
        names = function.__globals__
        recorders = {name: partial(_record, results, name, names[name]) for name in self._helpers}
        copy = FunctionType(function.__code__, names | recorders, None, None, function.__closure__)
        copy.__defaults__ = function.__defaults__
        copy.__kwdefaults__ = function.__kwdefaults__
        args, kwargs = trees.map_tensors((args, kwargs), _unless_pixels)
        # An error of the user's also ends it. The call itself then raises that again.
        with suppress(_EndOfPrologueError, AttributeError, IndexError, TypeError, ValueError):
            copy(_Settings(self._module), *args, **kwargs)
        return results


def prologue_of(module: torch.nn.Module, forward: Callable[..., Any]) -> VisionPrologue | None:
    """Returns the prologue of a stock encoder that has one."""
    if not is_stock_forward(module, forward):
        return None
    function = inspect.unwrap(type(module).forward)
    names = (name for name in function.__code__.co_names if name in function.__globals__)
    helpers = [name for name in names if name.startswith(_HELPER)]
    return VisionPrologue(module, forward, helpers) if helpers else None


class _Settings:
    """Stands in for the encoder, without its submodules, tensors and methods."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__module, name)
        if callable(value) or isinstance(value, torch.Tensor):
            raise _EndOfPrologueError
        return value


def _unless_pixels(_: trees.Path, tensor: torch.Tensor) -> Any:
    """Returns an object without attributes for a tensor of floats, so that any use of it raises."""
    return object() if tensor.is_floating_point() else tensor


def _record(
    results: Results, name: str, helper: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    options = kwargs.get("kwargs") or {}
    count = len(options)
    result = helper(*args, **kwargs)
    if len(options) != count:  # it has taken the caller's own result out, which a replay would not
        raise _EndOfPrologueError
    results.append((name, result))
    return result


def _replaying(
    forward: Callable[..., Any],
    file_name: str,
    helpers: list[str],
    results: Results,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Calls `forward`, whose helpers now only return what they did in the prologue."""
    file = sys.modules[file_name]
    left = deque(results)

    def replay(name: str, helper: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return left.popleft()[1] if left and left[0][0] == name else helper(*args, **kwargs)

    with ExitStack() as stack:
        for name in helpers:
            stack.enter_context(replacing(file, name, partial(replay, name, getattr(file, name))))
        return _with_whole_features(forward(*args, **kwargs))


def _with_whole_features(output: Any) -> Any:
    """Has the encoder's program gather the images' features.

    Its caller cuts them up by the images' sizes. On split features, each new size would compile.
    """
    placing = current_placing()
    if placing is None or not isinstance(output, MutableMapping):
        return output

    def whole(_: trees.Path, features: torch.Tensor) -> torch.Tensor:
        return placing.constrain(features, f"[{', '.join('_' * features.ndim)}]")

    for key in [key for key in output if key not in NOT_READ]:
        output[key] = trees.map_tensors(output[key], whole)
    return output
