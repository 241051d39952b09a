"""The folder in which an export writes its files before it moves them into place."""

import os
import secrets
import shutil
from collections.abc import Generator, Iterable
from contextlib import contextmanager, suppress
from pathlib import Path

from shardir.checkpoint import files
from shardir.checkpoint.lock import locked, overtaken

_PATTERN = ".shardir-export*.tmp"


class Staging:
    """One export's own folder, inside the destination.

    The export changes the destination only by renames out of this folder or into it, and those fail
    once the folder is gone. So an export that has taken away all the others' folders is alone, even
    where the file system has no locks.
    """

    def __init__(self, destination: Path) -> None:
        self._destination = destination
        self.path = destination / _PATTERN.replace("*", f"-{secrets.token_hex(8)}")

    @contextmanager
    def opened(self, names: Iterable[str]) -> Generator[None]:
        """Holds the destination's lock, and makes room for files of these names."""
        with locked(self._destination) as is_alone:
            try:
                for folder in {self.path, *((self.path / name).parent for name in names)}:
                    files.make_folder(folder)
                # Under the lock, any others have been killed, and their disk space may be needed.
                if is_alone:
                    self.stop_the_others()
                yield
            finally:
                shutil.rmtree(self.path, ignore_errors=True)

    def append(self, name: str, data: bytes | memoryview, sync: bool = False) -> None:
        """Adds to a staged file."""
        with overtaken(self.path):
            files.append(self.path / name, data, sync)

    def stop_the_others(self) -> None:
        """Removes the other exports' folders, by moving them into this one.

        Of two exports that try at once, only one can succeed.
        """
        for other in set(self._destination.glob(_PATTERN)) - {self.path}:
            self.remove(other.name)
            shutil.rmtree(self._discarded(other.name), ignore_errors=True)

    def publish(self, name: str, final_name: str) -> None:
        """Moves a staged file into the destination."""
        files.make_folder((self._destination / final_name).parent)
        with overtaken(self.path):
            files.publish(self.path / name, self._destination / final_name)

    def remove(self, name: str) -> None:
        """Removes a file from the destination, if it is there, by moving it into this folder."""
        with files.named_errors("remove", self._destination / name), suppress(FileNotFoundError):
            os.rename(self._destination / name, self._discarded(name))

    def _discarded(self, name: str) -> Path:
        return self.path / f"{name}.discarded"
