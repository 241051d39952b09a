"""`local=True`: a global batch that no rank has, since each brings its own rows."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardir.backend.collectives import shards
from shardir.comm.agreement import gather
from shardir.comm.world import World
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh, grid, position_along
from shardir.interop import trees
from shardir.interop.transfers import copied_to_host
from shardir.runtime.executable import Cutter
from shardir.runtime.signature import ProgramSignature, describe
from shardir.session.local.images import absent_images, examples_first
from shardir.session.local.padding import Fills, Padding, longest, padded
from shardir.support.errors import ShardirError

Path = tuple[str | int, ...]
Shapes = dict[Path, tuple[tuple[int, ...], torch.dtype]]


class _Part(NamedTuple):
    """What the ranks tell each other of their batches."""

    at: int
    """The `dp` coordinate."""
    tree: trees.Tree
    shapes: Shapes
    fills: Fills
    values: dict[Path, torch.Tensor]
    """The tensors that all ranks are expected to need whole, before any padding."""


class SharedRows(NamedTuple):
    """How the ranks share one tensor of the batch."""

    counts: list[int]
    """The number of rows of each `dp` coordinate."""
    shape: tuple[int, ...]
    """The global one."""
    own_shape: tuple[int, ...]
    """As this process passed it, before any padding."""
    fill: float
    is_padded: bool
    """Whether any rank's is."""

    @property
    def own_count(self) -> int:
        return self.own_shape[0]


class LocalBatch:
    """The batches of all `dp` coordinates, end to end, while the rows stay on their ranks.

    Making it is collective: the ranks exchange their shapes, and pad to the same lengths.
    """

    def __init__(
        self,
        batch: Any,
        world: World,
        mesh: Mesh,
        first: ProgramSignature | None,
        padding: Padding,
        needed_whole: set[Path],
    ) -> None:
        """`first` says which dims hold the rows. Without it, each tensor's first dim does.

        `needed_whole` has the tensors that the last call had to join, such as the labels for a row
        plan. They travel with the shapes, which saves a meeting. This call's then replace them.
        """
        self._needed_whole = needed_whole
        self._world = world
        self._mesh = mesh
        self._dp = mesh.axes_for(AxisRole.DATA)
        self._own: dict[int, dict[Path, torch.Tensor]] = {}
        """This process's tensors, by `dp` coordinate."""
        gathered = gather(world.all_gather_object, lambda: self._take(batch, padding))
        parts = sorted((part for own in gathered for part in own), key=lambda part: part.at)
        needed_whole.clear()
        parts = self._with_all_images(parts)
        _, tree, shapes, fills, _ = parts[0]
        self._received = {part.at: part.values for part in parts}
        self._shapes = {part.at: part.shapes for part in parts}
        self._passed = {part.at: dict(part.shapes) for part in parts}
        """The shapes before any padding."""
        self._fills = fills
        self._dims = _row_dims(first, shapes)
        for part in parts:
            self._require_alike(parts[0], part)
        for path, fill in fills.items():
            self._pad(path, fill)

        proxies = {path: self._global_proxy(path) for path in self._shapes[0]}
        self._paths = {id(proxy): path for path, proxy in proxies.items()}
        self.template = trees.unflatten(tree, list(proxies.values()))
        """A batch of the global shapes, which takes no memory."""

    def cutter(self, leaves: Sequence[torch.Tensor], layouts: Sequence[Layout | None]) -> Cutter:
        """Returns what gives a program its shards of these `leaves` of the template.

        Collective if rows must change hands.
        """
        paths = [self._paths.get(id(leaf)) for leaf in leaves]
        placed = (
            (path, layout)
            for path, layout in zip(paths, layouts, strict=True)
            if path is not None and layout
        )
        misplaced = [path for path, layout in placed if not self._in_place(path, layout)]
        wholes = self._joined(misplaced) if misplaced else {}

        def cut(index: int, layout: Layout, rank: int) -> torch.Tensor:
            path = paths[index]
            if path is None:  # it came from elsewhere, and is global already
                return shards.cut(leaves[index], layout, rank)
            if path in wholes:
                return shards.cut(wholes[path], layout, rank)
            at = position_along(self._dp, self._mesh.coords(rank))
            own = self._own[at][path]
            dim = self._dims[path]
            dims = (
                algebra.whole(own.shape[i]) if i == dim else split
                for i, split in enumerate(layout.dims)
            )
            return shards.cut(own, layout.with_dims(dims), rank)

        return cut

    def values_of(self, leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the global tensors that these `leaves` of the template stand for. Collective."""
        paths = [self._paths.get(id(leaf)) for leaf in leaves]
        own = next(iter(self._own.values()))
        split = [path for path in paths if path is not None and self._dims[path] is not None]
        wholes = own | (self._joined(split) if split else {})
        return [
            leaf if path is None else wholes[path] for leaf, path in zip(leaves, paths, strict=True)
        ]

    def stands_for(self, leaf: torch.Tensor) -> bool:
        """Returns whether a tensor is one of the template's, and so has no values of its own."""
        return id(leaf) in self._paths

    def frozen(self) -> "LocalBatch":
        """Returns a copy that keeps today's values, whatever the loop writes to its tensors."""
        frozen = copy.copy(self)
        frozen._needed_whole = set()
        frozen._own = {
            at: {path: tensor.detach().clone() for path, tensor in own.items()}
            for at, own in self._own.items()
        }
        return frozen

    def rows(self) -> dict[Path, SharedRows]:
        """Returns how each tensor is shared whose rows are its dim 0, as a real process sees it."""
        (own,) = self._own
        found = {}
        for proxy in trees.flatten(self.template)[0]:
            path = self._paths[id(proxy)]
            if self._dims[path] == 0:
                passed = {at: shapes[path][0] for at, shapes in self._passed.items()}
                is_padded = any(shape[1:] != proxy.shape[1:] for shape in passed.values())
                fill = self._fills.get(path, 0)
                found[path] = SharedRows(
                    self._counts(path), tuple(proxy.shape), passed[own], fill, is_padded
                )
        # An output that is as long as both the examples and the images is taken to have examples.
        return examples_first(found)

    def whole(self) -> Any:
        """Returns the global batch itself. Collective."""
        tensors, tree = trees.flatten(self.template)
        own = next(iter(self._own.values()))
        paths = [self._paths[id(tensor)] for tensor in tensors]
        joined = self._joined([path for path in paths if self._dims[path] is not None])
        return trees.unflatten(tree, (joined.get(path, own[path]) for path in paths))

    def _global_proxy(self, path: Path) -> torch.Tensor:
        shape, dtype = self._shapes[0][path]
        dim = self._dims[path]
        if dim is not None:
            shape = (*shape[:dim], sum(self._counts(path)), *shape[dim + 1 :])
        return torch.zeros((), dtype=dtype).expand(shape)

    def _take(self, batch: Any, padding: Padding) -> list[_Part]:
        """Keeps this process's tensors, and returns what to tell the other ranks of them."""
        count = self._mesh.size_for(AxisRole.DATA)
        world = self._world
        if not world.runs_all_ranks:
            batches = {position_along(self._dp, self._mesh.coords(world.ranks[0])): batch}
        elif isinstance(batch, list | tuple) and len(batch) == count:
            batches = dict(enumerate(batch))
        else:
            axes = " x ".join(axis.name for axis in self._dp) or "dp"
            raise ShardirError(
                f"in the simulator, local=True takes a list of {count} batches, "
                f"one a {axes} coordinate"
            )
        parts = []
        for at, own in batches.items():
            tensors, tree = trees.flatten(own)
            self._own[at] = dict(zip(trees.paths(tree), tensors, strict=True))
            shapes = _shapes_of(tree, tensors)
            # Copying from a GPU would make the host wait, maybe for nothing.
            ahead = (item for item in self._own[at].items() if item[0] in self._needed_whole)
            values = {path: x.detach().clone() for path, x in ahead if x.is_cpu}
            parts.append(_Part(at, tree, shapes, padding.fills_for(tree), values))
        return parts

    def _with_all_images(self, parts: list[_Part]) -> list[_Part]:
        """Returns the parts, with a tensor of no rows wherever a rank has brought no images."""
        if all(part.tree == parts[0].tree for part in parts):
            return parts
        batches = list(map(_proxy, parts))
        all_fills = {path: fill for part in parts for path, fill in part.fills.items()}
        completed = []
        for part, batch in zip(parts, batches, strict=True):
            if absent := absent_images(batch, batches):
                tensors, tree = trees.flatten({**batch, **absent})
                fills = part.fills | {at: fill for at, fill in all_fills.items() if at[0] in absent}
                part = part._replace(tree=tree, shapes=_shapes_of(tree, tensors), fills=fills)
            if own := self._own.get(part.at):
                device = next(iter(own.values())).device
                own.update(((key,), tensor.to(device)) for key, tensor in absent.items())
            completed.append(part)
        return completed

    def _require_alike(self, first: _Part, other: _Part) -> None:
        """Raises unless two ranks' batches can be joined."""
        at = other.at
        if other.shapes != self._shapes[at]:
            raise ShardirError(
                f"the ranks at dp = {at} pass batches of different shapes, "
                "but must pass the same rows"
            )
        has_same_sizes = self._fixed_sizes(first) == self._fixed_sizes(other)
        if not has_same_sizes or not _have_same_structure(first, other):
            raise ShardirError(
                "with local=True the batches may differ only in their number of rows, but dp = 0 "
                f"passes {describe(_proxy(first))} and dp = {at} passes {describe(_proxy(other))}; "
                "for other lengths, add an attention_mask, or pad all ranks' batches alike. A "
                "step's call can also be told what to pad with, as in pad={'x': 0, 'y': -100}"
            )
        if _text_of(first.fills) != _text_of(other.fills):
            raise ShardirError(
                f"dp = 0 and dp = {at} pad with different values; pass every rank the same pad="
            )

    def _fixed_sizes(self, part: _Part) -> dict[Path, object]:
        """Returns each tensor's dtype and shape, with None for the sizes that may differ."""
        fixed: dict[Path, object] = {}
        for path, (shape, dtype) in part.shapes.items():
            sizes = [None if self._may_differ(path, i) else size for i, size in enumerate(shape)]
            fixed[path] = dtype, sizes
        return fixed

    def _may_differ(self, path: Path, dim: int) -> bool:
        """Returns whether a dim holds the rows, or can be padded in a tensor that has rows."""
        rows = self._dims.get(path)
        return dim == rows or (rows is not None and path in self._fills)

    def _pad(self, path: Path, fill: float) -> None:
        """Brings a tensor to the largest size that any rank has, in every dim but the rows'."""
        sizes = longest([shapes[path][0] for shapes in self._shapes.values()])
        for at, shapes in self._shapes.items():
            shape, dtype = shapes[path]
            wanted = tuple(
                own if dim == self._dims[path] else sizes[dim] for dim, own in enumerate(shape)
            )
            shapes[path] = wanted, dtype
            if wanted != shape and at in self._own:
                self._own[at][path] = padded(self._own[at][path], wanted, fill)
            if wanted != shape and path in self._received[at]:
                self._received[at][path] = padded(self._received[at][path], wanted, fill)

    def _counts(self, path: Path) -> list[int]:
        """Returns the number of rows that each `dp` coordinate has of a tensor."""
        return [shapes[path][0][self._dims[path] or 0] for shapes in self._shapes.values()]

    def _in_place(self, path: Path, layout: Layout) -> bool:
        """Returns whether each rank has brought just the rows that `layout` gives it."""
        dim = self._dims[path]
        if dim is None:
            return True
        split, *factors = layout.dims[dim]
        dp = tuple(axis for axis in self._dp if axis.size > 1)
        if factors or split.axes != dp:
            return False
        return [len(split.span(coords)) for coords in grid(dp)] == self._counts(path)

    def _joined(self, paths: Sequence[Path]) -> dict[Path, torch.Tensor]:
        """Returns these tensors of the global batch, on the CPU. Collective."""
        self._needed_whole.update(paths)
        received = self._received
        if missing := [
            path for path in paths if not all(path in each for each in received.values())
        ]:
            mine = {
                at: copied_to_host([own[path] for path in missing]) for at, own in self._own.items()
            }
            for theirs in self._world.all_gather_object(mine):
                for at, tensors in theirs.items():
                    received[at].update(zip(missing, tensors, strict=True))
        return {
            path: torch.cat([received[at][path] for at in self._shapes], self._dims[path] or 0)
            for path in paths
        }


def _shapes_of(tree: trees.Tree, tensors: Sequence[torch.Tensor]) -> Shapes:
    pairs = zip(trees.paths(tree), tensors, strict=True)
    return {path: (tuple(tensor.shape), tensor.dtype) for path, tensor in pairs}


def _row_dims(first: ProgramSignature | None, shapes: Shapes) -> dict[Path, int | None]:
    """Returns the dim of each input that `dp` splits in `first`, or dim 0 if that lacks it."""
    dims: dict[Path, int | None] = {
        path: 0 if shape else None for path, (shape, _) in shapes.items()
    }
    if first is None:
        return dims
    if first.input_tree:
        paths = trees.paths(first.input_tree)
    else:
        paths = [(index,) for index in range(len(first.inputs))]
    for path, layout in zip(paths, first.inputs, strict=False):
        if layout and path in shapes and len(layout.dims) == len(shapes[path][0]):
            dp = set(layout.mesh.axes_for(AxisRole.DATA))
            split = (i for i, dim in enumerate(layout.dims) if dp & {*algebra.axes_of(dim)})
            dims[path] = next(split, None)
    return dims


def _have_same_structure(first: _Part, other: _Part) -> bool:
    """Returns whether two batches nest alike. Their keys may come in any order."""
    return first.tree == other.tree or trees.match(first.tree, _proxy(other)) is not None


def _text_of(fills: Fills) -> str:
    """Returns a form of the fills in which a NaN equals itself."""
    return repr(sorted(fills.items(), key=repr))


def _proxy(part: _Part) -> Any:
    """Returns a batch like that of `part`, on the meta device."""
    shapes = part.shapes.values()
    tensors = (torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in shapes)
    return trees.unflatten(part.tree, tensors)
