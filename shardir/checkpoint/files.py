"""Reading and writing inside one folder, with errors that name the file."""

import os
import stat
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from shardir.support.errors import ShardirError


@contextmanager
def named_errors(verb: str, path: Path) -> Generator[None]:
    """Turns an `OSError` in the block into a `ShardirError`: "cannot <verb> <path>: <reason>"."""
    try:
        yield
    except OSError as error:
        raise ShardirError(f"cannot {verb} {path}: {error.strerror or error}") from None


@contextmanager
def created(path: Path) -> Generator[BinaryIO]:
    """Opens a new file, which is on the disk when the block ends, or is gone if the block fails."""
    try:
        with named_errors("write", path), path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        remove(path)
        raise


def append(path: Path, data: bytes | memoryview, sync: bool = False) -> None:
    """Adds to a file, which it creates if need be. With `sync`, it is then on the disk."""
    with named_errors("write", path), path.open("ab") as file:
        file.write(data)
        if sync:
            file.flush()
            os.fsync(file.fileno())


def write_existing(path: Path, data: bytes) -> None:
    """Writes data into an empty file, and to the disk. Raises if the file has been removed."""
    with named_errors("write", path), path.open("r+b") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def publish(temporary: Path, path: Path) -> None:
    """Gives a finished file its name in one atomic step.

    The folder is synced first, so that after a power cut the file is never there without the files
    beside it that it refers to.
    """
    with named_errors("write", path):
        _sync_folder(path.parent)
        os.replace(temporary, path)
    _sync_folder(path.parent)


def make_folder(path: Path) -> None:
    with named_errors("create the folder", path):
        path.mkdir(parents=True, exist_ok=True)


def remove(path: Path) -> None:
    """Removes a file if it can. Callers are cleaning up, and must not fail for that."""
    with suppress(OSError):
        path.unlink()


def _sync_folder(path: Path) -> None:
    with suppress(OSError):  # some network file systems cannot sync a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Folder:
    """A folder to read from, which refuses names and links that lead out of it.

    Files stay open until `close`, so a save that replaces them cannot tear a load.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[str, BinaryIO] = {}

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def size(self, name: str) -> int:
        return os.fstat(self._open(name).fileno()).st_size

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        length = self.size(name) - offset if length is None else length
        with named_errors("read", self.path / name):
            return self._seek(name, offset, length).read(length)

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        with named_errors("read", self.path / name):
            file = self._seek(name, offset, buffer.nbytes)
            file.readinto(buffer)  # pyright: ignore[reportAttributeAccessIssue]

    def require(self, name: str, offset: int, length: int) -> None:
        """Raises unless the file has this range of bytes."""
        end = offset + length
        if min(offset, length) < 0 or end > self.size(name):
            raise self.damaged(name, f"it has {self.size(name)} bytes, but should reach {end}")

    def damaged(self, name: str, why: str) -> ShardirError:
        """Returns the error for a file whose contents are wrong."""
        return ShardirError(f"{self.path / name} is truncated or altered: {why}")

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _seek(self, name: str, offset: int, length: int) -> BinaryIO:
        self.require(name, offset, length)
        self._files[name].seek(offset)
        return self._files[name]

    def _open(self, name: str) -> BinaryIO:
        if name not in self._files:
            with named_errors("read", self.path / name):
                self._files[name] = self._resolve(name).open("rb")
        return self._files[name]

    def _resolve(self, name: str) -> Path:
        """Returns the real path of a regular file. The name may come from an untrusted index."""
        root = Path(os.path.realpath(self.path))
        if "\0" in name or os.path.isabs(name) or ".." in Path(name).parts:
            raise ShardirError(f"{self.path} refers to {name!r}, which is outside the folder")
        target = Path(os.path.realpath(root / name))
        # In Hugging Face's cache, each file of a downloaded folder is a link into the blobs of its
        # repository.
        blobs = [parent.parent / "blobs" for parent in root.parents if parent.name == "snapshots"]
        if not target.is_relative_to(root) and target.parent not in blobs:
            raise ShardirError(
                f"{self.path / name} is a link to {target}, which is outside the folder"
            )
        if not stat.S_ISREG(target.stat().st_mode):
            raise ShardirError(f"{self.path / name} is not a regular file")
        return target
