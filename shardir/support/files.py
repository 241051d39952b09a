"""Reading and writing the user's files."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from shardir.support.errors import ShardirError


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Writes a file so that it is either whole and new, or as it was."""
    try:
        is_pipe_or_device = Path(path).exists() and not Path(path).is_file()
        if is_pipe_or_device:  # which must not be replaced
            Path(path).write_text(text, encoding="utf-8")
        else:
            _replace(Path(os.path.realpath(path)), text)
    except OSError as error:
        raise ShardirError(f"cannot write {os.fspath(path)}: {error.strerror}") from None


def read_json(path: str | os.PathLike[str]) -> Any:
    """Returns the contents of a JSON file, or raises a `ShardirError` that names it."""
    try:
        return parse_json(Path(path).read_bytes(), os.fspath(path))
    except OSError as error:
        raise ShardirError(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def parse_json(text: str | bytes, name: str) -> Any:
    """Returns the value of JSON text. An error gives its position in the file `name`."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{name}:{error.lineno}:{error.colno}"
        raise ShardirError(f"bad JSON: {error.msg}", where) from None
    except (ValueError, RecursionError) as error:
        raise ShardirError(f"bad JSON: {error}", f"{name}:1:1") from None


def _replace(target: Path, text: str) -> None:
    temporary = target.with_name(f".shardir-{os.urandom(6).hex()}.tmp")
    try:
        with temporary.open("x", encoding="utf-8", errors="replace", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
