"""Registering the passes that a user's Python file or module defines, for `--load`."""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from shardir.passes.known import is_pass_class
from shardir.passes.manager import PassManager
from shardir.support.errors import ShardirError


def load_passes(source: str) -> None:
    try:
        module = _from_file(Path(source)) if source.endswith(".py") else import_module(source)
    except Exception as error:
        raise ShardirError(
            f"cannot load passes from {source}: {type(error).__name__}: {error}"
        ) from None
    for value in vars(module).values():
        if is_pass_class(value) and "name" in vars(value):
            PassManager.register(value)


def _from_file(path: Path) -> ModuleType:
    """Imports a file under a name that is its own, and that no other module can have."""
    spec = spec_from_file_location(f"<{path.resolve()}>", path.resolve())
    assert spec is not None and spec.loader is not None
    module = module_from_spec(spec)
    sys.modules[spec.name] = module  # where the types of a pass's options are looked up
    exec(compile(path.read_bytes(), path.resolve(), "exec"), vars(module))
    return module
