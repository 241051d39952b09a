"""Which module and which line of the user's code is running."""

import contextlib
import linecache
import os
import sys
import traceback
from collections.abc import Generator
from functools import cache
from types import FrameType

import torch

import shardir
from shardir.dialects.dist.origin import Origin, Phase
from shardir.interop.private import tracing as internals
from shardir.support.errors import ShardirError

_TORCH, _SHARDIR = (
    os.path.dirname(package.__file__ or "") + os.sep for package in (torch, shardir)
)
_LAYERS = os.path.dirname(torch.nn.modules.__file__)
_LIBRARIES = (_TORCH, _SHARDIR, contextlib.__file__)
_TRACE = os.path.join(os.path.dirname(__file__), "trace.py")
"""Frames from here outwards are the callers of the trace, and no part of the model."""
_NO_MEMORY = (
    "needs a tensor's address, but a traced tensor has no memory; register the kernel with torch.library.custom_op, "
    "or use shardir.distribute, which runs such a model op by op"
)


class Origins:
    """A backward op gets the module and the line of the forward op that made its autograd node."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.backward = False
        self._names = {module: name for name, module in model.named_modules()}
        self._path = [""]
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
        """The ops in this block belong to a module that is not called, as when code reads only its weight."""
        self._path.append(module)
        try:
            yield
        finally:
            self._path.pop()

    def placed(self, error: ShardirError) -> ShardirError:
        """Gives an error in the backward pass, where no line of the user's runs, the position of the forward op."""
        if error.where is None and self.backward and self._latest.file:
            error.__init__(
                f"in the backward pass, {error.message}", f"{self._latest.file}:{self._latest.line}"
            )
        return error

    @contextlib.contextmanager
    def following(self) -> Generator[None]:
        def enter(module: torch.nn.Module, *_: object) -> None:
            self._path.append(self._names[module])

        def leave(*_: object) -> None:
            self._path.pop()

        with contextlib.ExitStack() as hooks:
            for module in self._names:
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield


def position(frame: FrameType | None) -> tuple[str, int]:
    """The innermost line outside torch; in a model made only of torch's layers, the innermost layer's."""
    layer = ("", 0)
    while frame is not None and (file := frame.f_code.co_filename) != _TRACE:
        if not file.startswith(_LIBRARIES):
            return file, frame.f_lineno
        if not layer[0] and file.startswith(_LAYERS):
            layer = file, frame.f_lineno
        frame = frame.f_back
    return layer


def position_here() -> tuple[str, int]:
    return position(sys._getframe(1))


def error_here(message: str) -> ShardirError:
    return error_on_line(message, *position(sys._getframe(1)))


def kernel_error_here() -> ShardirError:
    """Refuses the Triton kernel that is being launched, or else the running function, which asks for an address."""
    frame, kernel = sys._getframe(1), None
    while frame.f_back and (frame.f_code.co_filename.startswith(_LIBRARIES) or _is_tritons(frame)):
        if _is_tritons(frame):
            kernel = getattr(frame.f_locals.get("self"), "__name__", kernel)
        frame = frame.f_back
    return error_on_line(
        f"{kernel or frame.f_code.co_qualname} {_NO_MEMORY}",
        frame.f_code.co_filename,
        frame.f_lineno,
    )


def _is_tritons(frame: FrameType) -> bool:
    """Triton binds a kernel's arguments in generated code, which belongs to no module."""
    if "__name__" not in frame.f_globals and frame.f_back:
        return _is_tritons(frame.f_back)
    return frame.f_globals.get("__name__", "").startswith("triton.")


def error_from(error: Exception) -> ShardirError:
    """Whatever the model raised, as the user's error, at the innermost line of theirs."""
    if isinstance(error, ShardirError):
        return error
    message = f"tracing the model raised {type(error).__name__}: {error}"
    wrapped = error_on_line(
        f"this call {_NO_MEMORY}" if internals.is_raw_access(error) else message, *_line_of(error)
    )
    wrapped.__cause__ = error
    return wrapped


@contextlib.contextmanager
def naming_extensions() -> Generator[None]:
    """For code that runs on live tensors: names the call of a C++ extension that asks for the address of one."""
    try:
        yield
    except RuntimeError as error:
        if not internals.is_raw_access(error):
            raise
        cause = "this call takes a sharded tensor's address in C++, where it has none"
        advice = "register the kernel with torch.library.custom_op, and it gets real tensors"
        raise error_on_line(f"{cause}; {advice}", *_line_of(error)) from error


def _line_of(error: Exception) -> tuple[str, int]:
    lines = [
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return next((at for at in reversed(lines) if not at[0].startswith(_LIBRARIES)), ("", 0))


def error_on_line(message: str, file: str, line: int) -> ShardirError:
    text = linecache.getline(file, line).strip()
    return ShardirError(
        message + (f"\n    {text}" if text else ""), f"{file}:{line}" if file else None
    )


_base_name = cache(os.path.basename)
"""A file's name without its folder, so that programs are equal on nodes that keep the code in different places."""
