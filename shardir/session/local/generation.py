"""`generate` under `local=True`: each rank brings its own prompts, and gets their continuations."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from shardir.comm.world import World
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.mesh import Mesh, position_along
from shardir.interop import trees
from shardir.session.local.call import own_arguments
from shardir.session.local.images import examples_first, is_by_image
from shardir.session.traces.forward_source import Arguments


class _Prompts(NamedTuple):
    """What one `dp` coordinate has passed."""

    tensors: list[torch.Tensor]
    tree: trees.Tree

    @property
    def rows(self) -> int:
        """The length of the first tensor, and of the images only if there is no other."""
        tensors = examples_first(dict(zip(trees.paths(self.tree), self.tensors, strict=True)))
        return next((len(tensor) for tensor in tensors.values() if tensor.ndim), 1)

    @property
    def have_rows(self) -> list[bool]:
        """Whether each tensor has a row for every prompt, or for every image."""
        pairs = zip(trees.paths(self.tree), self.tensors, strict=True)
        return [x.ndim > 0 and (len(x) == self.rows or is_by_image(path)) for path, x in pairs]

    @property
    def form(self) -> str:
        """Equal for prompts that can share a batch: they differ only in their rows."""
        pairs = zip(self.tensors, self.have_rows, strict=True)
        return repr(
            [self.tree, *(x.shape[1:] if has_rows else x.tolist() for x, has_rows in pairs)]
        )


def generate_own_rows(
    generate: Callable[[Arguments], Any], arguments: Arguments, world: World, mesh: Mesh
) -> Any:
    """Returns what `generate` gives for this rank's prompts. Collective.

    Ranks whose prompts have one length share a batch. Others take turns, since padding would change
    what `max_length` and the penalties see.
    """
    own = position_along(mesh.axes_for(AxisRole.DATA), mesh.coords(world.ranks[0]))
    local = own_arguments(arguments)
    shared = {key: value for key, value in arguments.items() if key not in local}
    tensors, tree = trees.flatten(local)
    mine = _Prompts([tensor.detach().to("cpu", copy=True) for tensor in tensors], tree)
    prompts = dict(sorted(world.all_gather_object((own, mine)), key=lambda item: item[0]))
    found = None
    for form in dict.fromkeys(each.form for each in prompts.values()):
        sharing = {position: each for position, each in prompts.items() if each.form == form}
        result = generate({**shared, **_joined(list(sharing.values()), world.device)})
        if own in sharing:
            start = sum(each.rows for position, each in sharing.items() if position < own)
            found = _rows_of(result, start, mine.rows, sum(each.rows for each in sharing.values()))
    return found


def _joined(prompts: Sequence[_Prompts], device: torch.device) -> Arguments:
    first = prompts[0]
    columns = zip(*(each.tensors for each in prompts), strict=True)
    pairs = zip(columns, first.have_rows, strict=True)
    tensors = (torch.cat(column) if has_rows else column[0] for column, has_rows in pairs)
    return trees.unflatten(first.tree, (tensor.to(device) for tensor in tensors))


def _rows_of(result: Any, start: int, count: int, total: int) -> Any:
    """Returns the part of a result for `count` of `total` prompts, with all beams or samples."""

    def part(_: object, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.ndim or not total or len(tensor) % total:
            return tensor
        each = len(tensor) // total
        return tensor[start * each : (start + count) * each]

    return trees.map_tensors(result, part)
