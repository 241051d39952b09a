"""Resharding many tensors at once, by a program whose collectives travel in buckets."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from weakref import WeakKeyDictionary

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

from shardir.comm.world import World
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.state import MeshOp
from shardir.dialects.dist.types import tensor_type
from shardir.frontend.importer.core import dtype_name
from shardir.passes.manager import PassManager
from shardir.passes.order import FOR_RESHARDS
from shardir.runtime.shards import Shards, update_all
from shardir.runtime.stateless import StatelessProgram

MAX_BYTES = 1 << 28
"""The most that one run of a program gives a rank, unless a single tensor is larger."""

Move = tuple[Layout, Layout, torch.dtype]
"""A tensor's old layout, its new layout and its dtype."""

_programs: WeakKeyDictionary[World, dict[ModuleOp, StatelessProgram]] = WeakKeyDictionary()


def reshard_all(
    sources: Iterable[Shards], layouts: Sequence[Layout], about: str
) -> Iterator[Shards]:
    """Yields each source in its new layout, in order. Collective.

    A caller that lets go of each result never holds them all. `about` names the work in errors.
    """
    return chain.from_iterable(_runs(sources, layouts, about))


def copy_all(targets: Sequence[Shards], sources: Iterable[Shards], about: str) -> None:
    """Overwrites each target with its source, which may lie otherwise. Collective."""
    left = iter(targets)
    for values in _runs(sources, [target.layout for target in targets], about):
        update_all("copy_", list(islice(left, len(values))), values)
        del values  # or it would stay alive during the next run


def _runs(
    sources: Iterable[Shards], layouts: Sequence[Layout], about: str
) -> Iterator[list[Shards]]:
    run: list[tuple[Shards, Layout]] = []
    run_bytes = 0
    for source, layout in zip(sources, layouts, strict=True):
        own_bytes = layout.largest_shard * source.dtype.itemsize
        if run and run_bytes + own_bytes > MAX_BYTES:
            yield _run(run, about)
            run = []
            run_bytes = 0
        run.append((source, layout))
        run_bytes += own_bytes
    yield _run(run, about)


def _run(pairs: Sequence[tuple[Shards, Layout]], about: str) -> list[Shards]:
    moving = [(source, layout) for source, layout in pairs if source.layout != layout]
    if not moving:
        return [source for source, _ in pairs]
    world = moving[0][0].world
    module = _program(tuple((source.layout, layout, source.dtype) for source, layout in moving))
    programs = _programs.setdefault(world, {})
    if module not in programs:
        programs[module] = StatelessProgram(module, communicates=True)
    with world.in_step(about, lambda: {"tensors": [source.name for source, _ in moving]}):
        moved = iter(programs[module].run(world, [source for source, _ in moving]))
    return [
        source if source.layout == layout else Shards(world, layout, next(moved), source.name)
        for source, layout in pairs
    ]


@lru_cache(maxsize=256)
def _program(moves: tuple[Move, ...]) -> ModuleOp:
    """Returns a lowered module whose @main reshards each of its arguments."""
    types = [tensor_type(source.shape, dtype_name(dtype), source) for source, _, dtype in moves]
    targets = [target for _, target, _ in moves]
    block = Block(arg_types=types)
    reshards = list(map(ReshardOp.of, block.args, targets))
    returned = ReturnOp(*(op.results[0] for op in reshards))
    block.add_ops([*reshards, returned])
    main = FuncOp("main", (block.arg_types, returned.operand_types), Region(block))
    return PassManager(FOR_RESHARDS).run(ModuleOp([MeshOp.of(moves[0][0].mesh), main]))
