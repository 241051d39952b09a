"""All the passes that text can name: those that are registered, and those of installed packages."""

from collections.abc import Iterator, Mapping

from xdsl.passes import ModulePass

from shardir.support import plugins
from shardir.support.errors import ShardirError


class KnownPasses(Mapping[str, type[ModulePass]]):
    """Passes by name. A package's pass is imported when it is asked for, and not before."""

    def __init__(self, registered: Mapping[str, type[ModulePass]]) -> None:
        self._registered = registered

    def __getitem__(self, name: str) -> type[ModulePass]:
        if name in self._registered:
            return self._registered[name]
        entry = plugins.installed(plugins.PASSES)[name]
        found = plugins.load(entry)
        if not is_pass_class(found) or found.name != name:
            raise ShardirError(
                f"{plugins.describe(entry)} must be a subclass of xdsl.passes.ModulePass whose "
                f"name is {name!r}"
            )
        return found

    def __contains__(self, name: object) -> bool:
        return name in self._registered or name in plugins.installed(plugins.PASSES)

    def __iter__(self) -> Iterator[str]:
        return iter({**self._registered, **plugins.installed(plugins.PASSES)})

    def __len__(self) -> int:
        return len(list(iter(self)))


def is_pass_class(value: object) -> bool:
    """Returns whether `value` is the class of a pass that has a name."""
    return isinstance(value, type) and issubclass(value, ModulePass) and hasattr(value, "name")
