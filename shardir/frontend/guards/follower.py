"""Following the Python that a trace runs, to learn what it can read just before it does."""

import builtins
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Collection, Generator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType, ModuleType
from typing import Any

from shardir.frontend.guards import trust
from shardir.frontend.guards.code_names import Names, all_names_in, names_by_line
from shardir.frontend.guards.code_walk import Use
from shardir.frontend.guards.gaps import Gap, Mentions, Position
from shardir.frontend.guards.lookups import LOOKUPS, Lookups, not_defined_in
from shardir.frontend.guards.scope import Scope, Variables
from shardir.frontend.guards.walk import Walk
from shardir.interop.private.modules import ENVIRONMENT

_ENVIRON: Any = type(os.environ)
_BY_KEY = {id(method.__code__) for method in (_ENVIRON.__getitem__, _ENVIRON.__setitem__, _ENVIRON.__delitem__)}
_AS_A_WHOLE = {id(method.__code__) for method in (_ENVIRON.__iter__, _ENVIRON.__len__)}


class Follower:
    """Extends a walk by the names of each trusted function as it starts, and of each other line as it is reached."""

    def __init__(self, walk: Walk, after_learning: Callable[[], None]) -> None:
        self.mentions = Mentions()
        self.gaps: list[Gap] = []
        """Those that show in the code itself, and not in the objects that it reaches."""
        self.library_draw: Position | None = None
        """The latest line with which a library of models may have drawn from a global generator."""
        self._walk = walk
        self._after_learning = after_learning
        self._functions: dict[int, tuple[CodeType, bool]] = {}
        """Whether each function that has started is followed, by the `id` of its code."""
        self._lines: set[tuple[int, int | None]] = set()
        self._variables: dict[int, set[Any]] = {}
        self._library_variables: dict[int, set[str]] = {}
        self._namespaces: dict[int, tuple[str, dict[Any, Any]]] = {}
        self._whole: set[type] = set()
        self._imports: set[str] = set()
        """The modules that followed code is about to load."""
        self._lookups = Lookups(self._on_lookup)
        self._paused = 0
        self._on_call: Any = None

    @property
    def scope(self) -> Scope:
        return Scope(
            names=frozenset(self._walk.names),
            followed_names=frozenset(self._walk.followed_names),
            module_names=frozenset(self._walk.module_names),
            whole=frozenset(self._whole),
            variables=_frozen(self._variables),
            library_variables=_frozen(self._library_variables),
            namespaces=self._namespaces,
        )

    @contextmanager
    def following(self) -> Generator[None]:
        debugger = sys.gettrace()

        def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
            own = None if self._paused else self._enter(frame, by_line=debugger is None)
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

    def note_variables(self, name: str, namespace: dict[Any, Any], variables: Collection[Any]) -> None:
        known = self._variables.setdefault(id(namespace), set())
        self._namespaces[id(namespace)] = name, namespace
        if new := set(variables) - known:
            known |= new
            self._walk.visit_variables(name, namespace, new)

    def _enter(self, frame: FrameType, by_line: bool) -> Any:
        """Returns the function that traces a new frame, if it needs one. A debugger keeps the lines for itself."""
        code = frame.f_code
        if known := self._functions.get(id(code)):
            return self._on_line if known[1] and by_line else None
        if code.co_name == "_find_and_load":  # what an import does is no part of a step
            self._paused += 1
            frame.f_trace_lines = False
            return self._until_return
        if id(code) in _BY_KEY or id(code) in _AS_A_WHOLE:
            return self._note_environment(frame)
        is_followed = trust.is_followed(frame.f_globals)
        self._functions[id(code)] = code, is_followed
        if code.co_filename.startswith(trust.OWN_FOLDER):
            return None
        self._lookups.listen(frame.f_globals, code.co_names)
        if is_followed:
            self._walk.learn([code.co_name], Use.ON_INSTANCE)  # no line names a special method
            for line in () if by_line else names_by_line(code):
                self._note_line(frame, line)
        else:
            self._note_trusted(frame)
        self._after_learning()
        return self._on_line if is_followed and by_line else None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and not self._paused:
            self._note_line(frame, frame.f_lineno)
        return self._on_line

    def _until_return(self, _frame: FrameType, event: str, _: Any) -> Any:
        self._paused -= event == "return"
        if not self._paused:
            self._note_imports()
        return self._until_return

    def _note_trusted(self, frame: FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        self._walk.learn(all_names_in(code))
        module = str(namespace.get("__name__"))
        is_model_library = trust.package_of(module) in trust.MODEL_LIBRARIES
        if is_model_library or module.startswith("torch.nn."):
            self._namespaces[id(namespace)] = module, namespace
            variables = (namespace.keys() & code.co_names) - LOOKUPS
            self._library_variables.setdefault(id(namespace), set()).update(variables)
        if is_model_library and "random" in code.co_names:
            lines = names_by_line(code).items()
            drawing = (line for line, names in lines if line and "random" in names.attributes | names.variables)
            self.library_draw = code.co_filename, min(drawing, default=code.co_firstlineno)

    def _note_line(self, frame: FrameType, line: int | None) -> None:
        code = frame.f_code
        if (names := names_by_line(code).get(line)) is None:
            return
        if not trust.is_installed(frame.f_globals):
            self.mentions.note(names.attributes | names.variables | names.locals, (code.co_filename, line or 0))
        if (id(code), line) not in self._lines:
            self._lines.add((id(code), line))
            self._learn(frame, names)
        for route in names.opened:
            self._note_opened(_object_at(frame, route))

    def _learn(self, frame: FrameType, names: Names) -> None:
        namespace = frame.f_globals
        variables = names.variables - not_defined_in(namespace)
        self._walk.learn(names.strings)
        self._walk.learn(names.attributes, Use.ON_INSTANCE)
        self._walk.learn(names.members, Use.ON_ANYTHING)
        self.note_variables(str(namespace.get("__name__")), namespace, variables)
        self.note_variables("builtins", builtins.__dict__, variables - namespace.keys())
        for name, dots in names.imports:
            with suppress(ImportError):  # the line itself will raise it
                module = importlib.util.resolve_name("." * dots + name, namespace.get("__package__"))
                self._imports |= {module, trust.package_of(module)}
        self._note_imports()
        if "__getattribute__" in names.attributes and frame.f_code.co_name != "__getattribute__":
            self._note_gap("calls __getattribute__")
        self._after_learning()

    def _note_imports(self) -> None:
        if loaded := self._imports & sys.modules.keys():
            self._imports -= loaded
            self.note_variables("sys.modules", sys.modules, loaded)

    def _note_environment(self, frame: FrameType) -> None:
        if id(frame.f_code) in _AS_A_WHOLE:
            self._note_gap("reads the whole environment")
        elif isinstance(key := frame.f_locals["key"], str | bytes):
            self.note_variables("os.environ", ENVIRONMENT, [os.fsencode(key)])

    def _on_lookup(self, caller: FrameType, function: str, arguments: tuple[Any, ...]) -> None:
        if self._paused or sys.gettrace() is not self._on_call:  # as in another thread, or inside an op
            return
        sys.settrace(None)
        try:
            is_followed = trust.is_followed(caller.f_globals) or caller.f_globals.get("__name__") == "dataclasses"
            self._note_lookup(function, arguments, is_followed)
        finally:
            sys.settrace(self._on_call)

    def _note_lookup(self, function: str, arguments: tuple[Any, ...], is_followed: bool) -> None:
        if function == "open":
            self._note_gap("opens a file")
        elif function in ("vars", "dir"):
            self._note_opened(arguments[0], is_followed)
        elif len(arguments) > 1 and type(arguments[1]) is str:
            use = Use.ON_ANYTHING if issubclass(type(arguments[0]), ModuleType) else Use.ON_INSTANCE
            self._walk.learn([arguments[1]], use if is_followed else Use.TRUSTED)
            self._after_learning()

    def _note_opened(self, item: Any, is_followed: bool = True) -> None:
        """The code has all the attributes of an object at once."""
        if item is _UNKNOWN or issubclass(type(item), ModuleType | type):
            if is_followed:
                self._note_gap("reads a whole namespace")
        elif id(item) in self._walk.index and hasattr(item, "__dict__"):
            self._whole.add(type(item))
            names = [name for name in vars(item) if type(name) is str]
            self._walk.learn(names, Use.ON_INSTANCE if is_followed else Use.TRUSTED)
            self._after_learning()

    def _note_gap(self, deed: str) -> None:
        self.gaps.append(Gap(deed, self.mentions.latest))


_UNKNOWN = object()


def _object_at(frame: FrameType, route: tuple[str, ...]) -> Any:
    """Returns the value of `variable.attribute...` in a frame, if that can be told without running code."""
    if not route:
        return _UNKNOWN
    item = frame.f_locals.get(route[0], frame.f_globals.get(route[0], _UNKNOWN))
    for name in route[1:]:
        item = inspect.getattr_static(item, name, _UNKNOWN)
    return _UNKNOWN if inspect.isdatadescriptor(item) else item


def _frozen(variables: dict[int, set[Any]]) -> Variables:
    return tuple((namespace, tuple(sorted(names))) for namespace, names in variables.items() if names)
