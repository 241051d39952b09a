"""What we add to torch's format: a version and checksums, in a JSON file named after the save."""

import json
import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from shardir.checkpoint import metadata
from shardir.checkpoint.files import Folder, named_errors
from shardir.support.errors import ShardirError

VERSION = 1
PREFIX = "shardir-"
"""Begins the id of each save, and so the name of each of its files."""

ID = PREFIX + "[0-9a-f]{16}"

RECORD = "shardir.record"
"""The one entry that is no tensor: hyperparameters, the random state and the caller's extras."""


class Manifest(NamedTuple):
    """The lengths and checksums by which a load finds a damaged file."""

    metadata: int
    """The CRC-32 of `.metadata`."""
    sizes: dict[str, int]
    """The length of each data file."""
    checksums: dict[str, dict[str, int]]
    """The CRC-32 of each chunk, by its file and its position there."""

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **self._asdict()}).encode()


def name_of(save_id: str) -> str:
    return f"{save_id}.json"


def export_marker(save_id: str) -> str:
    """Returns the name of an empty file that says that `save_pretrained` came after this save.

    The next save removes it.
    """
    return f"{save_id}.exported"


def current_id(folder: Path) -> str | None:
    """Returns the id of the save that the folder's `.metadata` comes from, if we wrote it.

    It searches the bytes, and decodes nothing.
    """
    if not os.path.isfile(folder / metadata.NAME):
        return None
    with named_errors("read", folder / metadata.NAME):
        found = re.search(ID.encode(), (folder / metadata.NAME).read_bytes())
    return found[0].decode() if found else None


def read_manifest(folder: Folder, save_id: str, metadata_bytes: bytes) -> Manifest:
    """Reads the manifest, and checks `.metadata` and the length of every data file against it."""
    name = name_of(save_id)
    try:
        fields = json.loads(folder.read(name))
        version = fields.pop("version")
        if version > VERSION:
            raise ShardirError(
                f"{folder.path / name} has format version {version}, but this shardir reads up to "
                f"{VERSION}; upgrade it"
            )
        manifest = Manifest(**fields)
        sizes = dict(manifest.sizes)
        if version < 1 or any(not isinstance(manifest.checksums[file], dict) for file in sizes):
            raise ValueError("it is no manifest")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise folder.damaged(name, f"{type(error).__name__}: {error}") from None
    if zlib.crc32(metadata_bytes) != manifest.metadata:
        raise folder.damaged(metadata.NAME, f"its checksum is not the one in {name}")
    for file, size in sizes.items():
        if folder.size(file) != size:
            raise folder.damaged(file, f"it has {folder.size(file)} bytes, but {name} says {size}")
    return manifest
