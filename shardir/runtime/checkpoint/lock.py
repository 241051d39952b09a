"""One saver at a time in a folder, whether the others are threads, processes or other machines."""

import errno
import fcntl
import logging
import os
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from shardir.errors import ShardirError
from shardir.runtime.checkpoint import files

NAME = ".shardir.lock"

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

logger = logging.getLogger("shardir")

_held: set[int] = set()
"""The descriptors of the locks that this process holds."""


@contextmanager
def locked(folder: Path) -> Generator[None]:
    """Creates the folder and holds its lock, or raises if another saver has it.

    The kernel frees the lock when its holder dies, so a lock file that a killed saver left blocks nobody.
    """
    files.make_folder(folder)
    with files.named_errors("write", folder / NAME):
        descriptor = _acquire(folder / NAME)
    _held.add(descriptor)
    try:
        yield
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            files.remove(folder / NAME)
            os.close(descriptor)


def _drop_inherited_locks() -> None:
    """Runs in a forked child. A data loader's worker would otherwise hold the lock after the saver is killed."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


def _acquire(path: Path) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            _lock(descriptor, path.parent)
            if _is_at(descriptor, path):
                return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)  # the last holder removed this file between our open and our lock


def _lock(descriptor: int, folder: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ShardirError(f"another save is writing to {folder}; wait for it, or save to another folder") from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        logger.warning("shardir: the file system of %s has no locks, so let only one run save there at a time", folder)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
