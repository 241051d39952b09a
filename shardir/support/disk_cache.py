"""A folder of small JSON values by key, which any number of processes may use at once.

It only saves time, so nothing here raises: what cannot be read is missing, and what cannot be
written is dropped. A file appears whole, by a rename, and has a checksum of its key and its value.
"""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardir.support.errors import ShardirError
from shardir.support.files import write_atomically

MAX_BYTES = 64 << 20
MAX_ENTRIES = 1024
"""Past either bound, the least recently used entries go."""

_OUR_FILES = re.compile(r"decision-[0-9a-f]{64}\.json|\.shardir-[0-9a-f]{12}\.tmp")
"""Entries, and what a writer that was killed leaves. No other file in the folder is touched."""


class DiskCache:
    """The entries in one folder. A key is a SHA-256 digest in hex."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @staticmethod
    def of_user() -> "DiskCache | None":
        """Returns the cache that `SHARDIR_CACHE` names, or None if that is 0."""
        given = os.environ.get("SHARDIR_CACHE")
        if given == "0":
            return None
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        try:
            return DiskCache(Path(given or Path(home, "shardir")).expanduser())
        except RuntimeError:  # the user has no home folder
            return None

    def get(self, key: str) -> Any:
        """Returns the value under `key`, or None if there is none that is intact."""
        path = self._path(key)
        try:
            entry = json.loads(path.read_bytes()) if path.is_file() else {}
            value = entry["value"]
            if entry["checksum"] != _checksum(key, value):
                return None
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return None
        with suppress(OSError):
            os.utime(path)
        return value

    def put(self, key: str, value: Any) -> None:
        """Stores a value that JSON can hold, and keeps the folder within its bounds."""
        text = json.dumps({"checksum": _checksum(key, value), "value": value})
        with suppress(OSError, ShardirError):
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path(key), text)
            self._evict()

    def _path(self, key: str) -> Path:
        return self._folder / f"decision-{key}.json"

    def _evict(self) -> None:
        files: list[tuple[float, int, Path]] = []
        for path in self._folder.iterdir():
            with suppress(OSError):  # another process may have just removed it
                if _OUR_FILES.fullmatch(path.name):
                    status = path.stat()
                    files.append((status.st_mtime, status.st_size, path))
        total = 0
        for count, (_, size, path) in enumerate(sorted(files, reverse=True), start=1):
            total += size
            if count > MAX_ENTRIES or total > MAX_BYTES:
                path.unlink(missing_ok=True)


def _checksum(key: str, value: Any) -> str:
    return hashlib.sha256(json.dumps([key, value]).encode()).hexdigest()
