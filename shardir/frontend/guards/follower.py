"""Following the Python that a trace runs, to learn what it can read just before it does."""

import os
import sys
from collections.abc import Callable, Generator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from shardir.frontend.guards import trust
from shardir.frontend.guards.code_names import names_by_line
from shardir.frontend.guards.code_walk import Use
from shardir.frontend.guards.frames import callables_of
from shardir.frontend.guards.reads import Reads
from shardir.frontend.guards.snapshot import Roots, start_walk
from shardir.frontend.guards.traversal import Reach
from shardir.interop.private.builtin_lookups import Lookups

_ENVIRON: Any = type(os.environ)
_BY_KEY = {
    id(method.__code__)
    for method in (_ENVIRON.__getitem__, _ENVIRON.__setitem__, _ENVIRON.__delitem__)
}
_AS_A_WHOLE = {id(method.__code__) for method in (_ENVIRON.__iter__, _ENVIRON.__len__)}


class Follower:
    """Reports the running code to `Reads`, through `sys.settrace`.

    A trusted function is reported as it starts, and any other line by line. `after_noting` is
    called after each report, and before the code goes on.
    """

    def __init__(self, roots: Roots, reads: Reads, after_noting: Callable[[], None]) -> None:
        self._roots = roots
        self._reads = reads
        self._after_noting = after_noting
        self._functions: dict[int, tuple[CodeType, bool]] = {}
        """Whether each function that has started is followed, by the `id` of its code."""
        self._lines: set[tuple[int, int | None]] = set()
        self._made_here: set[int] = set()
        """The `id` of the code of each function that the trace may have made itself."""
        self._strays: dict[str, list[Any]] = {}
        """The functions that ran although no name led to them, by their qualified names."""
        self._lookups = Lookups(self._on_lookup)
        self._has_users_code = False
        self._imports_under_way = 0
        self._on_call: Any = None

    @contextmanager
    def following(self) -> Generator[None]:
        """Follows the code in the block. A debugger that is attached keeps working."""
        debugger = sys.gettrace()

        def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
            own = None if self._imports_under_way else self._enter(frame, by_line=debugger is None)
            return own or (debugger and debugger(frame, event, argument))

        self._on_call = on_call
        self._functions.clear()  # their modules must report look-ups again
        sys.settrace(on_call)
        try:
            yield
        finally:
            if sys.gettrace() is on_call:  # Python removes a trace function that raises
                sys.settrace(debugger)
            self._lookups.remove()

    def _enter(self, frame: FrameType, by_line: bool) -> Any:
        """Returns the function that traces a new frame's lines, if it needs one.

        `by_line` is false under a debugger, which keeps the lines for itself.
        """
        code = frame.f_code
        if known := self._functions.get(id(code)):
            _, is_followed = known
            return self._on_line if is_followed and by_line else None
        if code.co_name == "_find_and_load":  # what an import does is no part of a step
            self._imports_under_way += 1
            frame.f_trace_lines = False
            return self._until_return
        if id(code) in _BY_KEY:
            return self._reads.note_environment(frame.f_locals["key"])
        if id(code) in _AS_A_WHOLE:
            return self._reads.note_gap("reads the whole environment")
        is_followed = trust.is_followed(frame.f_globals)
        self._functions[id(code)] = code, is_followed
        if not code.co_filename.startswith(trust.OWN_FOLDER):
            self._start(frame, is_followed, by_line)
        return self._on_line if is_followed and by_line else None

    def _start(self, frame: FrameType, is_followed: bool, by_line: bool) -> None:
        """Reports a function the first time that it starts."""
        code = frame.f_code
        self._lookups.listen(frame.f_globals, code.co_names)
        if is_followed:
            # No line names a special method, such as `__call__`.
            self._reads.walk.learn([code.co_name], Use.ON_INSTANCE)
            self._made_here.update(id(item) for item in code.co_consts if type(item) is CodeType)
            is_known = id(code) in self._reads.walk.codes or id(code) in self._made_here
            if not is_known and not trust.is_installed(frame.f_globals):
                self._note_stray(frame)
            if not by_line:
                for line in names_by_line(code):
                    self._note_line(frame, line)
        else:
            self._reads.note_trusted(code, frame.f_globals)
        self._after_noting()

    def _note_stray(self, frame: FrameType) -> None:
        """Adds a function that no name has led to, such as one in a library's registry."""
        name = frame.f_code.co_qualname
        if name in frame.f_globals:
            module = str(frame.f_globals.get("__name__"))
            return self._reads.note_variables(module, frame.f_globals, [name])
        libraries = start_walk(self._roots, self._reads.scope, Reach.LIBRARIES)
        self._strays.setdefault(name, callables_of(frame, libraries.objects))
        self._reads.note_variables("", self._strays, [name])

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and not self._imports_under_way:
            self._note_line(frame, frame.f_lineno)
        return self._on_line

    def _note_line(self, frame: FrameType, line: int | None) -> None:
        code = frame.f_code
        if (names := names_by_line(code).get(line)) is None:
            return
        is_new = (id(code), line) not in self._lines
        self._lines.add((id(code), line))
        is_users = not trust.is_installed(frame.f_globals)
        self._has_users_code |= is_users
        if is_users or not self._has_users_code:  # the model may come from a package
            position = (code.co_filename, line or 0)
            self._reads.mentions.note(names.mentioned if is_new else (), position)
        if is_new:
            self._reads.note_line(frame, names)
        for route in names.special:
            self._reads.note_special(frame, route)
        self._after_noting()

    def _until_return(self, _frame: FrameType, event: str, _: Any) -> Any:
        """Traces an import's frame, only to see it end."""
        self._imports_under_way -= event == "return"
        if not self._imports_under_way:
            self._reads.note_loaded_modules()
        return self._until_return

    def _on_lookup(self, caller: FrameType, function: str, arguments: tuple[Any, ...]) -> None:
        is_following = sys.gettrace() is self._on_call  # not in another thread, or inside an op
        if self._imports_under_way or not is_following:
            return
        sys.settrace(None)
        try:
            is_for_followed = (
                trust.is_followed(caller.f_globals)
                or caller.f_globals.get("__name__") == "dataclasses"
            )
            self._reads.note_lookup(function, arguments, is_for_followed)
            self._after_noting()
        finally:
            sys.settrace(self._on_call)
