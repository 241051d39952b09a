"""Finds the module and the user's line that are running, for origins and for errors."""

import contextlib
import linecache
import os
import sys
import traceback
from collections.abc import Generator, Iterator
from functools import cache
from types import FrameType

import torch

import shardir
from shardir.dialects.dist.origin import Origin, Phase
from shardir.interop.private import tracing as internals
from shardir.support.errors import ShardirError

_TORCH = os.path.dirname(torch.__file__) + os.sep
_SHARDIR = os.path.dirname(shardir.__file__) + os.sep
_LAYERS = os.path.dirname(torch.nn.modules.__file__)
_LIBRARIES = (_TORCH, _SHARDIR, contextlib.__file__)
_TRACER = os.path.join(os.path.dirname(__file__), "tracer.py")
"""Frames from here outwards are the callers of the trace, and no part of the model."""
_NO_MEMORY = (
    "needs a tensor's address, but a traced tensor has no memory; register the kernel with "
    "torch.library.custom_op, or use shardir.distribute, which runs such a model op by op"
)


class Origins:
    """Follows which module is running. Calling it gives the origin of the op being recorded.

    A backward op gets the module and the line of the forward op that made its autograd node.
    """

    def __init__(self, model: torch.nn.Module, prefix: str = "") -> None:
        self.backward = False
        self.names = {module: name for name, module in model.named_modules(prefix=prefix)}
        self._path = [prefix]
        """The names of the modules that are running, after that of the root."""
        self._of_node: dict[int | None, Origin] = {}
        self._latest = Origin()

    def __call__(self) -> Origin:
        if self.backward and len(self._path) == 1:
            forward = self._of_node.get(internals.running_autograd_node(), self._latest)
            self._latest = forward._replace(phase=Phase.BACKWARD)
        else:  # a module runs, which in the backward pass is a recomputation
            file, line = position(sys._getframe(1))
            phase = Phase.BACKWARD if self.backward else Phase.FORWARD
            self._latest = Origin(phase, self._path[-1], _base_name(file), line)
            self._of_node.setdefault(internals.newest_autograd_node(), self._latest)
        return self._latest

    @property
    def module(self) -> str:
        return self._path[-1]

    @contextlib.contextmanager
    def inside(self, module: str) -> Generator[None]:
        """Counts the block's ops as those of a module that is not called, but whose
        weight is read.
        """
        self._path.append(module)
        try:
            yield
        finally:
            self._path.pop()

    def placed(self, error: ShardirError) -> ShardirError:
        """Returns `error`. One from the backward pass gets the forward op's line if it has none."""
        if error.where is None and self.backward and self._latest.file:
            where = f"{self._latest.file}:{self._latest.line}"
            error.__init__(f"in the backward pass, {error.message}", where)
        return error

    @contextlib.contextmanager
    def following(self) -> Generator[None]:
        """Hooks every module for as long as the block runs."""

        def enter(module: torch.nn.Module, *_: object) -> None:
            self._path.append(self.names[module])

        def leave(*_: object) -> None:
            self._path.pop()

        with contextlib.ExitStack() as hooks:
            for module in self.names:
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield


def position(frame: FrameType | None) -> tuple[str, int]:
    """Returns the innermost line outside torch and shardir, from `frame` outwards.

    In a model made only of torch's layers, it is the innermost layer's.
    """
    layer = ("", 0)
    while frame is not None and (file := frame.f_code.co_filename) != _TRACER:
        if not file.startswith(_LIBRARIES):
            return file, frame.f_lineno
        if not layer[0] and file.startswith(_LAYERS):
            layer = file, frame.f_lineno
        frame = frame.f_back
    return layer


def frames_of_model(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields the frames outside torch and shardir, from `frame` out to where the trace began."""
    while frame is not None and frame.f_code.co_filename != _TRACER:
        if is_of_model(frame):
            yield frame
        frame = frame.f_back


def is_of_model(frame: FrameType) -> bool:
    """Returns whether a frame is outside torch and shardir.

    One in `contextlib` counts, since it has the `with` of a manager that is used as a decorator.
    """
    return not frame.f_code.co_filename.startswith((_TORCH, _SHARDIR))


def position_here() -> tuple[str, int]:
    """Returns the user's line that is running."""
    return position(sys._getframe(1))


def error_here(message: str) -> ShardirError:
    """Returns an error that blames the user's line that is running."""
    return error_on_line(message, *position(sys._getframe(1)))


def kernel_error_here() -> ShardirError:
    """Returns an error for the Triton kernel or the function that asks for a tensor's address."""
    frame = sys._getframe(1)
    kernel = None
    while frame.f_back and (frame.f_code.co_filename.startswith(_LIBRARIES) or _is_tritons(frame)):
        if _is_tritons(frame):
            kernel = getattr(frame.f_locals.get("self"), "__name__", kernel)
        frame = frame.f_back
    name = kernel or frame.f_code.co_qualname
    return error_on_line(f"{name} {_NO_MEMORY}", frame.f_code.co_filename, frame.f_lineno)


def _is_tritons(frame: FrameType) -> bool:
    """Returns whether a frame is Triton's, or in the code that it generates to bind arguments."""
    if "__name__" not in frame.f_globals and frame.f_back:
        return _is_tritons(frame.f_back)
    return frame.f_globals.get("__name__", "").startswith("triton.")


def error_from(error: Exception) -> ShardirError:
    """Returns what the model raised as a `ShardirError` at the user's innermost line."""
    if isinstance(error, ShardirError):
        return error
    if internals.is_raw_access(error):
        message = f"this call {_NO_MEMORY}"
    else:
        message = f"tracing the model raised {type(error).__name__}: {error}"
    wrapped = error_on_line(message, *_line_of(error))
    wrapped.__cause__ = error
    return wrapped


@contextlib.contextmanager
def naming_extensions() -> Generator[None]:
    """Explains the error of a C++ extension that asks for a live tensor's address in the block."""
    try:
        yield
    except RuntimeError as error:
        if not internals.is_raw_access(error):
            raise
        cause = "this call takes a sharded tensor's address in C++, where it has none"
        advice = "register the kernel with torch.library.custom_op, and it gets real tensors"
        raise error_on_line(f"{cause}; {advice}", *_line_of(error)) from error


def _line_of(error: Exception) -> tuple[str, int]:
    """Returns the user's innermost line in an error's traceback."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return frame.f_code.co_filename, line
    return "", 0


def error_on_line(message: str, file: str, line: int) -> ShardirError:
    """Returns an error that names a line of source and quotes it."""
    if text := linecache.getline(file, line).strip():
        message += f"\n    {text}"
    return ShardirError(message, f"{file}:{line}" if file else None)


_base_name = cache(os.path.basename)
"""Drops a file's folder, so that programs are equal on nodes that keep code in other places."""
