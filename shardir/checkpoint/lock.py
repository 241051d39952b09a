"""One saver at a time in a folder, whether the others are threads, processes or other machines.

The lock only spares a second saver its work. Some file systems have none, or one for each node, so
saves and exports are safe without it: each has a file or a folder that it needs to finish, and that
the first to finish takes away.
"""

import errno
import fcntl
import os
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from shardir.checkpoint import files
from shardir.support.errors import ShardirError

NAME = ".shardir.lock"

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_held: set[int] = set()
"""The descriptors of the locks that this process holds."""


@contextmanager
def locked(folder: Path) -> Generator[bool]:
    """Creates the folder and holds its lock, or raises if another saver has it.

    It yields False if the file system has no locks. The kernel frees the lock when its holder dies,
    so a lock file that a killed saver left blocks nobody.
    """
    files.make_folder(folder)
    with files.named_errors("write", folder / NAME):
        descriptor, is_locked = _acquire(folder / NAME)
    _held.add(descriptor)
    try:
        yield is_locked
    finally:
        if descriptor in _held:  # a forked child has dropped it, and must leave the file alone
            _held.remove(descriptor)
            # The file goes while it is still locked, or it could be the next holder's by then.
            files.remove(folder / NAME)
            os.close(descriptor)


@contextmanager
def overtaken(claim: Path) -> Generator[None]:
    """Explains an error in the block that came because another saver has taken away `claim`."""
    try:
        yield
    except ShardirError:
        if os.path.lexists(claim):
            raise
        raise ShardirError(
            f"another save was writing to {claim.parent} at the same time and finished first, so "
            "this one is dropped; give each run a folder of its own"
        ) from None


def _drop_inherited_locks() -> None:
    """Closes a forked child's copies of the locks.

    A data loader's worker would otherwise hold a lock after the saver is killed.
    """
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


def _acquire(path: Path) -> tuple[int, bool]:
    """Returns a descriptor of the file that is now at `path`, and whether it is locked."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            is_locked = _lock(descriptor, path.parent)
            if _is_at(descriptor, path):
                return descriptor, is_locked
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)  # the last holder removed this file between our open and our lock


def _lock(descriptor: int, folder: Path) -> bool:
    """Locks a file without waiting. Returns False if the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ShardirError(
            f"another save is writing to {folder}; wait for it, or save to another folder"
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
