"""Proving at each call that the ranks have been given the same batch."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from shardir.comm.world import World
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.mesh import Mesh, position_along

_GLOBAL = (
    "every rank must pass the same global batch, so give all the same seed and a loader that does "
    "not shard. To pass each rank its own rows, add local=True"
)
_LOCAL = (
    "with local=True, ranks with the same dp coordinate must pass the same rows, so shard the data "
    "over dp alone"
)
_LOCAL_SCALAR = (
    "with local=True, a scalar still belongs to the global batch, so pass every rank the same one"
)


def expect_same_batch(world: World, mesh: Mesh, batch: Any, local: bool) -> None:
    """Notes the checksum of each value in a batch, for the ranks to compare when they next meet.

    Call it from a block's details. With `local`, a rank's rows are compared only with those of the
    ranks at the same `dp` coordinate.
    """
    team = None
    if local:
        team = position_along(mesh.axes_for(AxisRole.DATA), mesh.coords(world.ranks[0]))
    has_teammates = local and mesh.size > mesh.size_for(AxisRole.DATA)
    for name, value in sorted(_leaves(batch, "batch", set()), key=lambda leaf: leaf[0]):
        if not local:
            world.expect_equal(name, value, _GLOBAL)
        elif isinstance(value, torch.Tensor) and value.ndim == 0:
            world.expect_equal(name, value, _LOCAL_SCALAR)
        elif has_teammates:
            world.expect_equal(name, value, _LOCAL, team)


def _leaves(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, object]]:
    """Yields the data in a batch, by name. It refuses no object, since op by op any may come."""
    if isinstance(value, torch.Tensor | bool | int | float | str | np.generic):
        yield name, value
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield name, (value.shape, zlib.crc32(value.tobytes()))
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{name}[{key!r}]", seen)
    elif _is_record(value) and id(value) not in seen:
        seen.add(id(value))
        for key, item in vars(value).items():
            # Only tensors count: any other attribute may rightly differ, as a rank or a path does.
            leaves = _leaves(item, f"{name}.{key}", seen)
            yield from (leaf for leaf in leaves if isinstance(leaf[1], torch.Tensor))


def _is_record(value: object) -> bool:
    """Returns whether an object's attributes may hold data to compare."""
    # A KV cache holds the model's own results, which are large and agree already.
    is_cache = type(value).__name__.endswith("Cache")
    return hasattr(value, "__dict__") and not callable(value) and not is_cache
