"""What a trace has been seen to read so far, from which come its scope and its gaps."""

import builtins
import importlib.util
import os
import sys
from collections.abc import Collection
from contextlib import suppress
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from shardir.frontend.guards import trust
from shardir.frontend.guards.code_names import Names, all_names_in, names_by_line
from shardir.frontend.guards.code_walk import Use
from shardir.frontend.guards.frames import UNKNOWN, object_at
from shardir.frontend.guards.gaps import Gap, Mentions, Position
from shardir.frontend.guards.scope import Scope, VariableNames
from shardir.frontend.guards.walk import Walk
from shardir.interop.private.autograd import is_in_backward
from shardir.interop.private.builtin_lookups import SHADOWED, not_defined_in
from shardir.interop.private.modules import ENVIRONMENT

_GRADIENT_ADVICE = "read it in the loop, and pass it in the batch"
_SEED_ADVICE = "ask for it in the loop, and pass it in the batch"


class Reads:
    """Collects the names and the gaps that a `Follower` reports.

    Each `note_` method extends the walk by what some code is about to read.
    """

    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.mentions = Mentions()
        self.gaps: list[Gap] = []
        """The gaps that show in the code itself, and not in the objects that it reaches."""
        self.library_draw: Position | None = None
        """The latest line with which a library of models may have drawn from a global generator."""
        self._variables: dict[int, set[Any]] = {}
        self._library_variables: dict[int, set[str]] = {}
        self._namespaces: dict[int, tuple[str, dict[Any, Any]]] = {}
        self._whole: set[type] = set()
        self._in_backward: set[str] = set()
        self._assigned: set[str] = set()
        self._imports: set[str] = set()
        """The modules that followed code is about to load."""

    @property
    def scope(self) -> Scope:
        return Scope(
            names=frozenset(self.walk.names),
            followed_names=frozenset(self.walk.followed_names),
            module_names=frozenset(self.walk.module_names),
            backward_names=frozenset(self._in_backward - self._assigned),
            whole=frozenset(self._whole),
            variables=_frozen(self._variables),
            library_variables=_frozen(self._library_variables),
            namespaces=self._namespaces,
        )

    def note_trusted(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Notes a function of a trusted library, as it starts."""
        self.walk.learn(all_names_in(code))
        module = str(namespace.get("__name__"))
        is_model_library = trust.package_of(module) in trust.MODEL_LIBRARIES
        if is_model_library or module.startswith("torch.nn."):
            self._namespaces[id(namespace)] = module, namespace
            variables = (namespace.keys() & code.co_names) - SHADOWED
            self._library_variables.setdefault(id(namespace), set()).update(variables)
        if is_model_library and "random" in code.co_names:
            self.library_draw = code.co_filename, _first_line_with_random(code)

    def note_line(self, frame: FrameType, names: Names) -> None:
        """Notes a line of followed code, the first time that it is reached."""
        namespace = frame.f_globals
        variables = names.variables - not_defined_in(namespace)
        self.walk.learn(names.strings)
        self.walk.learn(names.attributes, Use.ON_INSTANCE)
        self.walk.learn(names.members, Use.ON_ANYTHING)
        self.note_variables(str(namespace.get("__name__")), namespace, variables)
        self.note_variables("builtins", builtins.__dict__, variables - namespace.keys())
        self._note_imports(names.imports, namespace.get("__package__"))
        self._assigned.update(names.assigned, frame.f_code.co_cellvars)
        if is_in_backward():
            self._in_backward.update(names.attributes, names.strings, variables)
        if "__getattribute__" in names.attributes and frame.f_code.co_name != "__getattribute__":
            self.note_gap("calls __getattribute__")

    def note_special(self, frame: FrameType, route: tuple[str, ...]) -> None:
        """Notes a read of `__dict__`, `grad` or `initial_seed`, by the object that has it."""
        owner = object_at(frame, route[:-1])
        if route[-1] == "__dict__":
            self._note_opened(owner, Use.ON_INSTANCE)
        elif route[-1] == "initial_seed":
            is_users_generator = (
                id(owner) in self.walk.index
                and type(owner) is not ModuleType
                and owner is not torch.default_generator
            )
            if not is_users_generator:
                self.note_gap("asks for torch's seed", _SEED_ADVICE, is_hidden=True)
        elif not is_in_backward() and self._outlives_the_step(owner):
            self.note_gap("reads a gradient", _GRADIENT_ADVICE)

    def note_lookup(self, function: str, arguments: tuple[Any, ...], is_followed: bool) -> None:
        """Notes a call of `getattr`, `vars`, `open` or the like."""
        use = Use.ON_INSTANCE if is_followed else Use.TRUSTED
        if function == "open":
            self.note_gap("opens a file")
        elif function in ("vars", "dir"):
            self._note_opened(arguments[0], use)
        elif len(arguments) > 1 and type(arguments[1]) is str:
            is_on_module = is_followed and issubclass(type(arguments[0]), ModuleType)
            self.walk.learn([arguments[1]], Use.ON_ANYTHING if is_on_module else use)

    def note_variables(
        self, name: str, namespace: dict[Any, Any], variables: Collection[Any]
    ) -> None:
        """Notes that some variables of the namespace called `name` are read."""
        known = self._variables.setdefault(id(namespace), set())
        self._namespaces[id(namespace)] = name, namespace
        if new := set(variables) - known:
            known |= new
            self.walk.visit_variables(name, namespace, new)

    def note_environment(self, key: object) -> None:
        if isinstance(key, str | bytes):
            self.note_variables("os.environ", ENVIRONMENT, [os.fsencode(key)])

    def note_loaded_modules(self) -> None:
        """Notes the modules that followed code imports, as far as they exist by now."""
        if loaded := self._imports & sys.modules.keys():
            self._imports -= loaded
            self.note_variables("sys.modules", sys.modules, loaded)

    def note_gap(self, deed: str, advice: str | None = None, *, is_hidden: bool = False) -> None:
        """Notes a gap at the user's latest line."""
        self.gaps.append(Gap(deed, self.mentions.latest, advice, is_hidden))

    def _note_imports(self, imports: Collection[tuple[str, int]], package: str | None) -> None:
        for name, dots in imports:
            with suppress(ImportError):  # the line itself will raise it
                module = importlib.util.resolve_name("." * dots + name, package)
                self._imports |= {module, trust.package_of(module)}
        self.note_loaded_modules()

    def _note_opened(self, item: Any, use: Use) -> None:
        """Notes that the code has all the attributes of an object at once, as after `vars`."""
        if item is UNKNOWN or issubclass(type(item), ModuleType | type):
            if use is not Use.TRUSTED:
                self.note_gap("reads a whole namespace")
        elif id(item) in self.walk.index and hasattr(item, "__dict__"):
            self._whole.add(type(item))
            self.walk.learn([name for name in vars(item) if type(name) is str], use)

    def _outlives_the_step(self, owner: Any) -> bool:
        """Returns whether an object may be a tensor whose gradient is there before the step."""
        if not issubclass(type(owner), torch.Tensor):
            return owner is UNKNOWN
        return id(owner) in self.walk.index or isinstance(owner, torch.nn.Parameter)


def _first_line_with_random(code: CodeType) -> int:
    lines = [
        line
        for line, names in names_by_line(code).items()
        if line and "random" in names.attributes | names.variables
    ]
    return min(lines, default=code.co_firstlineno)


def _frozen(variables: dict[int, set[Any]]) -> VariableNames:
    return tuple(
        (namespace, tuple(sorted(names))) for namespace, names in variables.items() if names
    )
