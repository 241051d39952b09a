"""Taking a custom op to another process.

An op that a module registers is had by importing that module. One that the script defines goes as
its schema and its kernels. Torch does not give a Python kernel back, so `recording_kernels` notes
those that a `torch.library.Library` gets.
"""

import importlib
import inspect
import io
import os
import pickle
import re
import site
import sys
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import cache, wraps
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverloadPacket

from shardir.interop.private.adapters import original_name
from shardir.interop.private.op_schemas import OpOverload, find_op
from shardir.interop.private.patching import replacing
from shardir.support.errors import ShardirError

_C: Any = torch._C
_REGISTERED_AT = re.compile(r"registered at (.+?\.py):\d+")
_PACKAGES = (*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(torch.__file__))
_KEYS = {"": "CompositeImplicitAutograd", None: "CompositeExplicitAutograd"}

_recorded: dict[str, dict[str, Callable[..., Any]]] = {}
"""The Python kernels of each op, by dispatch key."""
_installed: dict[str, dict[str, Callable[..., Any]]] = {}
_libraries: dict[str, tuple[str, torch.library.Library]] = {}


class _ScriptOp(NamedTuple):
    schema: str
    tags: list[str]
    kernels: bytes


class _Definition(NamedTuple):
    path: list[str]
    modules: list[str]
    shared_objects: list[str]
    script_ops: list[_ScriptOp]


class _KernelPickler(cloudpickle.Pickler):
    """Also pickles ops, and such odd modules as `torch.ops`, by their names."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:
            return importlib.import_module, (obj.__name__,)
        if isinstance(obj, CustomOpDef | OpOverload | OpOverloadPacket):
            return _OpByName, (str(obj._opoverload if isinstance(obj, CustomOpDef) else obj),)
        return super().reducer_override(obj)


class _OpByName(NamedTuple):
    """Calls an op that may not have been defined yet when this is unpickled."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return attrgetter(self.name)(torch.ops)(*args, **kwargs)


@contextmanager
def recording_kernels() -> Generator[None]:
    """Notes the kernels that the script registers in the block. No public hook tells of them."""
    stock = torch.library.Library.impl

    @wraps(stock)
    def impl(self: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        stock(self, op_name, fn, dispatch_key, **options)
        if getattr(fn, "__name__", "") == "func_no_dynamo":  # as `register_kernel` wraps it
            fn = inspect.getclosurevars(inspect.unwrap(fn)).nonlocals["func"]
        if _is_the_scripts(fn):
            name = op_name if isinstance(op_name, str) else op_name.name()
            key = dispatch_key or self.dispatch_key or _KEYS[""]
            _recorded.setdefault(f"{self.ns}::{name.rpartition('::')[2]}", {})[key] = fn

    with replacing(torch.library.Library, "impl", impl):
        yield


def definition_of(name: str) -> bytes:
    """Returns what `install` needs for an op such as "mylib.scan.default".

    It changes when a value does that a kernel of the script's reads.
    """
    op: Any = find_op(original_name(name))
    if op is None:
        raise ShardirError(f"the op {name} is not registered; import the library that defines it")
    if not _script_kernels(op.name()):
        return _definition_in_library(op)
    found = {op.name(): _script_op(op.name())}
    waiting = [op.name()]
    while waiting:  # a kernel may call other ops of the script's, whose names it then holds
        pickled = found[waiting.pop()].kernels
        others = (other for other in (*OPDEFS, *_recorded) if _short(other).encode() in pickled)
        for other in filter(_script_kernels, [other for other in others if other not in found]):
            found[other] = _script_op(other)
            waiting.append(other)
    return pickle.dumps(_Definition(sys.path, [], [], list(found.values())))


def install(name: str, definition: bytes) -> None:
    """Makes an op known in this process, or gives it new kernels."""
    own: _Definition = pickle.loads(definition)
    sys.path[:] = dict.fromkeys([*own.path, *sys.path])
    for module in own.modules:
        importlib.import_module(module)
    for script_op in own.script_ops:
        _define(script_op)
    if find_op(original_name(name)) is None:
        for path in own.shared_objects:
            torch.ops.load_library(path)
    if find_op(original_name(name)) is None:
        raise ShardirError(
            f"the op {name} cannot be had here; define it with torch.library.custom_op, or after "
            "shardir.start, or in a module that registers it when it is imported"
        )


def _short(name: str) -> str:
    """Returns "scan" for "mylib::scan.out"."""
    return name.partition("::")[2].partition(".")[0]


def _script_op(name: str) -> _ScriptOp:
    op: Any = find_op(name.replace("::", "."))
    file = io.BytesIO()
    try:
        _KernelPickler(file).dump(_script_kernels(name))
    except Exception as error:
        raise ShardirError(
            f"the workers need the op {name}, but its kernel cannot be pickled ({error}); define "
            "it in a module that the script imports"
        ) from error
    return _ScriptOp(str(op._schema), [tag.name for tag in op.tags], file.getvalue())


def _script_kernels(name: str) -> dict[str, Callable[..., Any]]:
    """Returns an op's kernels that the script defines, unless the op has gone with its library."""
    kernels = _kernels_of(name) if find_op(name.replace("::", ".")) else {}
    return {key: kernel for key, kernel in kernels.items() if _is_the_scripts(kernel)}


def _kernels_of(name: str) -> dict[str, Callable[..., Any]]:
    kernels = dict(_recorded.get(name, {}))
    if definition := OPDEFS.get(name):
        for device, wrapper in definition._backend_fns.items():
            key = _KEYS.get(device) or _C._dispatch_key_for_device(device)
            is_off = device in definition._disabled_kernel
            given = inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals["fn"]
            kernels[key] = definition._init_fn if is_off else given
    return {key: fn for key, fn in kernels.items() if not key.startswith(("Auto", "Meta"))}


def _is_the_scripts(kernel: object) -> bool:
    """Returns whether importing a module would not register this kernel."""
    function = getattr(kernel, "func", kernel)  # of a partial
    module = getattr(function, "__module__", None) or "__main__"
    if module == "__main__" or module not in sys.modules:
        return True
    is_local = "<locals>" in getattr(function, "__qualname__", "")
    is_installed = str(getattr(sys.modules[module], "__file__", "")).startswith(_PACKAGES)
    return is_local and not is_installed and not module.startswith("shardir.")


@cache
def _definition_in_library(op: OpOverload) -> bytes:
    files = set(_REGISTERED_AT.findall(_C._dispatch_dump(op.name())))
    names = {kernel.__module__ for kernel in _kernels_of(op.name()).values()} | {op.namespace}
    modules = [
        name
        for name, module in list(sys.modules.items())
        if name != "__main__"
        and (name in names or inspect.getattr_static(module, "__file__", None) in files)
    ]
    shared_objects = sorted(torch.ops.loaded_libraries)
    return pickle.dumps(_Definition(list(sys.path), modules, shared_objects, []))


def _define(definition: _ScriptOp) -> None:
    """Registers an op once. Compiled graphs hold it, so new kernels only take the old ones' place."""
    name = definition.schema.partition("(")[0]
    namespace, _, signature = definition.schema.partition("::")
    kernels = pickle.loads(definition.kernels)
    shape = repr((definition.schema, sorted(kernels)))
    _installed[name] = kernels
    if name in _libraries and _libraries[name][0] != shape:
        _libraries.pop(name)[1]._destroy()
    if name in _libraries:
        return
    library = torch.library.Library(namespace, "FRAGMENT")
    _libraries[name] = shape, library
    if find_op(name.replace("::", ".")) is None:
        library.define(signature, tags=[getattr(torch.Tag, tag) for tag in definition.tags])
    for key in kernels:
        library.impl(name, _current_kernel(name, key), key, allow_override=True)


def _current_kernel(name: str, key: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: _installed[name][key](*args, **kwargs)
