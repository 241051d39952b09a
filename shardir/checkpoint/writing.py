"""Writing the chunks of a save: each process has a file of its own, and so has each worker."""

import math
import operator
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from shardir.checkpoint import files
from shardir.checkpoint.chunks import row_ranges
from shardir.checkpoint.metadata import ByteRange
from shardir.comm.world import World
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.mesh import position_along
from shardir.interop.host_tensor import on_device
from shardir.runtime.sharded_state import ShardedState, Variable, window

_POLL_SECONDS = 0.02


class PendingChunk(NamedTuple):
    """A chunk that this process has yet to write."""

    name: str
    offsets: Shape
    data: Any
    """A tensor, or the record."""


class Written(NamedTuple):
    """A chunk that is on the disk, as its writer reports it to rank 0."""

    name: str
    place: ByteRange
    checksum: int


class Writers:
    """The chunks that this process and its workers are to write, each where it lies."""

    def __init__(self, state: ShardedState, world: World, snapshot: bool) -> None:
        """With `snapshot` the chunks are copies, so that training may go on."""
        self._world = world
        local = [rank for rank in world.ranks if rank not in world.remote]
        parts = {
            rank: state.part_of([rank] if rank in world.remote else []) for rank in world.ranks
        }
        self._of_workers = (
            world.map(partial(_chunks_on, world.scatter(parts), snapshot))[0]
            if world.remote
            else None
        )
        self._rank = local[0]
        self.own = _chunks_of(state.part_of(local), snapshot)

    def write(self, folder: Path, save_id: str) -> list[Written]:
        """Writes all the files at once, and frees the chunks. No file is still open afterwards."""
        own, self.own = self.own, []
        theirs, self._of_workers = self._of_workers, None
        if theirs is None:
            return _write(own, folder, save_id, self._rank)
        (futures,) = self._world.map(partial(_start_writing, theirs, folder, save_id))
        try:
            written = _write(own, folder, save_id, self._rank)
        finally:
            # Between these questions the workers are free for the steps of another thread.
            while not all(self._world.run(partial(_is_done, futures))):
                time.sleep(_POLL_SECONDS)
        return sum(self._world.run(partial(_result, futures)), written)


def _chunks_of(state: ShardedState, snapshot: bool) -> list[PendingChunk]:
    pieces = _own_pieces(state, [*state.weights, *state.slots])
    if not snapshot:
        return list(pieces)
    return [piece._replace(data=_packed(piece.data, copy=True)) for piece in pieces]


def _chunks_on(
    parts: Mapping[int, ShardedState], snapshot: bool, rank: int
) -> list[list[PendingChunk]]:
    return [_chunks_of(parts[rank], snapshot)]


def _write(chunks: Sequence[PendingChunk], folder: Path, save_id: str, rank: int) -> list[Written]:
    if not chunks:
        return []
    name = f"{save_id}.{rank}.distcp"
    files.make_folder(folder)
    with files.created(folder / name) as file:
        return [_append(file, name, chunk) for chunk in chunks]


def _start_writing(
    chunks: Mapping[int, Sequence[PendingChunk]], folder: Path, save_id: str, rank: int
) -> list[Future[list[Written]]]:
    executor = ThreadPoolExecutor(1, "shardir-write")
    future = executor.submit(_write, chunks[rank], folder, save_id, rank)
    executor.shutdown(wait=False)
    return [future]


def _is_done(futures: Mapping[int, Future[Any]], rank: int) -> bool:
    return futures[rank].done()


def _result(futures: Mapping[int, Future[list[Written]]], rank: int) -> list[Written]:
    return futures[rank].result()


def _own_pieces(state: ShardedState, values: Sequence[Variable]) -> Iterator[PendingChunk]:
    """Yields the chunks that this process writes.

    Of a variable's replicas, the one that has the fewest bytes so far writes it. All ranks work
    that out alike from the layouts, so they need not communicate.
    """
    loads: dict[object, list[int]] = {}
    for value in values:
        layout = value.best.layout
        replicas = tuple(axis for axis in layout.replica_axes if axis in layout.mesh.process_axes)
        count = math.prod(axis.size for axis in replicas)
        load = loads.setdefault((replicas, layout.at), [0] * count)
        writer = load.index(min(load))
        load[writer] += layout.largest_shard * value.best.dtype.itemsize
        for rank, box, block in state.blocks(value.best):
            if position_along(replicas, layout.mesh.coords(rank)) != writer:
                continue
            for in_block, sizes in row_ranges(box.sizes, block.itemsize):
                offsets = tuple(map(operator.add, box.offsets, in_block))
                yield PendingChunk(value.name, offsets, window(block, in_block, sizes))


def _packed(data: Any, copy: bool = False) -> Any:
    """Returns a CPU tensor that fills its storage, since `torch.save` writes all of a view's."""
    if not isinstance(data, torch.Tensor):
        return data
    data = on_device(data)
    copy = copy or data.untyped_storage().nbytes() != data.nbytes
    return data.to("cpu", memory_format=torch.contiguous_format, copy=copy)


class _Sink:
    """A stream for `torch.save` that checksums what passes through it.

    It holds back an `OSError`, which `torch.save` would garble.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.checksum = 0
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        try:
            self.file.write(data)
        except OSError as error:
            self.error = self.error or error
        return len(data)

    def flush(self) -> None:
        pass


def _append(file: BinaryIO, file_name: str, piece: PendingChunk) -> Written:
    start = file.tell()
    sink = _Sink(file)
    torch.save(_packed(piece.data), sink)  # pyright: ignore[reportArgumentType]
    if sink.error:
        raise sink.error
    sizes = tuple(piece.data.shape) if isinstance(piece.data, torch.Tensor) else ()
    place = ByteRange(piece.offsets, sizes, file_name, start, file.tell() - start)
    return Written(piece.name, place, sink.checksum)
