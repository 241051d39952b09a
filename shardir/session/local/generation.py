"""`generate` under `local=True`: each rank brings its own prompts, and gets their continuations."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from shardir.comm.world import World
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.mesh import Mesh, position_along
from shardir.interop import trees
from shardir.session.local.call import own_arguments
from shardir.session.traces.forward_source import Arguments


class _Prompts(NamedTuple):
    """What one `dp` coordinate has passed."""

    tensors: list[torch.Tensor]
    tree: trees.Tree

    @property
    def rows(self) -> int:
        return next((len(tensor) for tensor in self.tensors if tensor.ndim), 1)

    @property
    def form(self) -> str:
        """Equal for prompts that can share a batch: they differ only in their rows."""
        parts = (x.shape[1:] if self.has_rows(x) else x.tolist() for x in self.tensors)
        return repr([self.tree, *parts])

    def has_rows(self, tensor: torch.Tensor) -> bool:
        return tensor.ndim > 0 and len(tensor) == self.rows


def generate_own_rows(
    generate: Callable[[Arguments], Any], arguments: Arguments, world: World, mesh: Mesh
) -> Any:
    """Returns what `generate` gives for this rank's prompts. Collective.

    Ranks whose prompts have one length share a batch. Others take turns, since padding would change
    what `max_length` and the penalties see.
    """
    own = position_along(mesh.axes_for(AxisRole.DATA), mesh.coords(world.ranks[0]))
    tensors, tree = trees.flatten(own_arguments(arguments))
    mine = _Prompts([tensor.detach().to("cpu", copy=True) for tensor in tensors], tree)
    prompts = dict(sorted(world.all_gather_object((own, mine)), key=lambda item: item[0]))
    found = None
    for form in dict.fromkeys(each.form for each in prompts.values()):
        sharing = {position: each for position, each in prompts.items() if each.form == form}
        result = generate({**arguments, **_joined(list(sharing.values()), world.device)})
        if own in sharing:
            start = sum(each.rows for position, each in sharing.items() if position < own)
            found = _rows_of(result, start, mine.rows, sum(each.rows for each in sharing.values()))
    return found


def _joined(prompts: Sequence[_Prompts], device: torch.device) -> Arguments:
    first = prompts[0]
    columns = zip(*(each.tensors for each in prompts), strict=True)
    tensors = (torch.cat(column) if first.has_rows(column[0]) else column[0] for column in columns)
    return trees.unflatten(first.tree, (tensor.to(device) for tensor in tensors))


def _rows_of(result: Any, start: int, count: int, total: int) -> Any:
    """Returns the part of a result for `count` of `total` prompts, with all beams or samples."""

    def part(_: object, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.ndim or not total or len(tensor) % total:
            return tensor
        each = len(tensor) // total
        return tensor[start * each : (start + count) * each]

    return trees.map_tensors(result, part)
