"""The one way to use or replace a private name of another library.

A release may rename it. A patch that then did nothing would change results or memory in silence, so
it raises.
"""

import re
import sys
from collections.abc import Callable, Generator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from shardir.support.errors import ShardirError

_ABSENT = object()
_OLDEST = {"transformers": (5, 27), "trl": (1, 20)}
"""The first releases that the patches were written for. An older one may lack their targets."""


def required(owner: Any, name: str) -> Any:
    """Returns an attribute of a module, class or object. Raises if this release lacks it."""
    if (value := getattr(owner, name, _ABSENT)) is _ABSENT:
        raise ShardirError(_lacking(owner, name))
    return value


@contextmanager
def replacing(owner: Any, name: str, value: Any) -> Generator[None]:
    """Replaces an attribute that `owner` has or inherits, for the length of the block."""
    required(owner, name)
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextmanager
def wrapping(module_name: str, name: str, wrap: Callable[[Any], Any]) -> Generator[None]:
    """Replaces a name in a module by `wrap(original)`, for the length of the block.

    It does nothing if nothing has imported the module, or if the release is older than the name.
    """
    module = sys.modules.get(module_name)
    library = module_name.partition(".")[0]
    if module is None or (not hasattr(module, name) and _is_older(library)):
        yield
        return
    with replacing(module, name, wrap(required(module, name))):
        yield


def _is_older(library: str) -> bool:
    numbers = re.findall(r"\d+", _version_of(library))
    return tuple(map(int, numbers)) < _OLDEST.get(library, ())


def _lacking(owner: Any, name: str) -> str:
    """Returns the message for an attribute that is gone."""
    if isinstance(owner, ModuleType):
        path = owner.__name__
    else:
        kind = owner if isinstance(owner, type) else type(owner)
        path = f"{kind.__module__}.{kind.__qualname__}"
    library = path.partition(".")[0]
    return (
        f"{library} {_version_of(library)} has no {path}.{name}, which shardir depends on; "
        f"upgrade shardir, or install a release of {library} that it supports"
    )


def _version_of(library: str) -> str:
    return str(getattr(sys.modules.get(library), "__version__", "(of an unknown version)"))
