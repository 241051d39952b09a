"""The memory that a rank needs to read its half of a safetensors file, with our reader and the library's. Linux only.

python -m benchmarks.safetensors_readers
"""

import re
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks.race import print_table
from benchmarks.startup import MB, resident, settled
from shardir.checkpoint import chunks, files, safetensors

NAMES, ROWS, COLUMNS = "abc", 32768, 2048
CHUNK_ROWS = chunks.CHUNK_BYTES // (4 * COLUMNS)
SLICES = [
    (name, slice(row, row + CHUNK_ROWS))
    for name in NAMES
    for row in range(0, ROWS // 2, CHUNK_ROWS)
]


def ours(path, shard):
    with closing(files.Folder(path.parent)) as folder:
        for stored in safetensors.read_file(folder, path.name).values():
            chunks.fill([((0, 0), shard)], stored)


def library(path, shard, backend="mmap", slices=SLICES):
    with safe_open(path, "pt", backend=backend) as file:
        for name, rows in slices:
            shard[rows] = file.get_slice(name)[rows]


def reopening(path, shard):
    for one in SLICES:
        library(path, shard, slices=[one])


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def measure(reader, path, shard):
    memory, read = settled(), bytes_read()
    Path("/proc/self/clear_refs").write_text("5")
    reader(path, shard)
    return f"{(resident('VmHWM') - memory) / MB:.0f} MB", f"{(bytes_read() - read) / MB:.0f} MB"


def main():
    readers = {
        "shardir": ours,
        "safe_open": library,
        "pread": partial(library, backend="pread"),
        "anew": reopening,
    }
    with tempfile.TemporaryDirectory() as folder:
        path, shard = Path(folder, safetensors.FILE), torch.zeros(ROWS // 2, COLUMNS)
        save_file({name: torch.ones(ROWS, COLUMNS) for name in NAMES}, path)
        rows = [(name, *measure(reader, path, shard)) for name, reader in readers.items()]
    print_table(("reader", "peak resident memory", "read through system calls"), rows)


if __name__ == "__main__":
    main()
