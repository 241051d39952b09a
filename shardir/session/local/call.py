"""One call under `local=True`, which takes and returns a rank's own rows of the global batch."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.mesh import position_along
from shardir.eager.live.tensor import LiveTensor, ref_of
from shardir.interop import trees
from shardir.session.autograd.inner_gradients import watch_copies
from shardir.session.local.batch import LocalBatch, SharedRows
from shardir.session.local.images import is_by_image
from shardir.session.local.own_rows import (
    JoinedRows,
    OwnRows,
    SharedOutput,
    stop_watching_outside_parameters,
)
from shardir.session.local.padding import Padding
from shardir.session.local.row_dims import DimsByOutput
from shardir.session.local.row_shares import RowShares
from shardir.session.model_session import ModelSession
from shardir.session.traces.forward_source import Arguments
from shardir.support.errors import ShardirError


class _DataSplit(NamedTuple):
    """Where the data axes split a tensor."""

    dim: int
    outer: int
    """The size of the factors that come before the split one in that dim."""


class LocalCall:
    """Turns a rank's arguments into the global batch's, and the result back into the rank's.

    Making it is collective.
    """

    def __init__(
        self, arguments: Arguments, session: ModelSession, module: torch.nn.Module
    ) -> None:
        stop_watching_outside_parameters()
        self._arguments = arguments
        self._world = session.world
        self._mesh = session.state.mesh
        self._libraries = session.libraries
        self._own = own_arguments(arguments)
        token = self._libraries.pad_token_of(module)
        padding = Padding(token=token, names=_positional_names(type(module)))
        needed = session.needed_whole
        self.batch = LocalBatch(self._own, self._world, self._mesh, None, padding, needed)
        self._rows = self.batch.rows()
        self._refuse_padding_beside_objects()
        self._joined = self._join_differentiable_inputs()
        self.template = self._completed(self.batch.template)
        """The arguments in their global shapes. The rows stay in place, for `batch` to cut."""

    def whole(self) -> Arguments:
        """Returns the arguments of the global batch. Collective."""
        return self._completed(self.batch.whole())

    def doubled(self) -> Arguments:
        """Returns arguments with twice the global batch's rows, which take no memory."""

        def double(path: trees.Path, tensor: torch.Tensor) -> torch.Tensor:
            if path not in self._rows:
                return tensor
            shape = 2 * len(tensor), *tensor.shape[1:]
            return torch.zeros((), dtype=tensor.dtype).expand(shape)

        return trees.map_tensors(dict(self.template), double)

    def own_rows(self, result: Any, row_dims: Callable[[], DimsByOutput] = dict) -> Any:
        """Returns the result with this rank's rows in place of the global batch's. Collective.

        `row_dims` is asked about any output whose sizes and layout leave a doubt.
        """
        if self._mesh.size_for(AxisRole.DATA) == 1 or not self._first_rows:
            return result
        copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def own(path: trees.Path, output: torch.Tensor) -> torch.Tensor:
            if id(output) not in copies:
                dims = row_dims().get(path) if self._is_in_doubt(output) else None
                copies[id(output)] = output, self._own_output(output, dims)
            return copies[id(output)][1]

        result = trees.map_tensors(result, own)
        watch_copies(list(copies.values()))
        return result

    @property
    def _first_rows(self) -> SharedRows | None:
        """The rows of the first input, whose shares weigh the ranks' losses."""
        return next((rows for rows in self._rows.values() if sum(rows.counts)), None)

    @property
    def _weight(self) -> float:
        """This rank's share of the global batch's rows."""
        rows = self._first_rows
        return rows.own_count / sum(rows.counts) if rows else 1.0

    def _completed(self, batch: Arguments) -> Arguments:
        """Returns `batch` with its differentiable inputs joined, and the arguments it lacks."""
        joined = trees.map_tensors(dict(batch), lambda path, tensor: self._joined.get(path, tensor))
        return {**self._arguments, **joined}

    def _join_differentiable_inputs(self) -> dict[trees.Path, torch.Tensor]:
        """Returns the global tensor for each input that needs a gradient. Collective."""
        if not torch.is_grad_enabled():
            return {}
        tensors, tree = trees.flatten(self._own)
        inputs = zip(trees.paths(tree), tensors, strict=True)
        return {path: self._join(path, tensor) for path, tensor in inputs if tensor.requires_grad}

    def _join(self, path: trees.Path, own: torch.Tensor) -> Any:
        rows = self._rows.get(path)
        if rows is None:
            return own
        lengths = dict(enumerate(own.shape[1:], start=1))
        shares = RowShares(self._world, self._mesh, rows.counts, rows.shape, 0, 1, lengths)
        return JoinedRows.apply(own, shares, self._weight or 1.0, rows.fill)

    def _counts_for(self, size: int) -> list[int] | None:
        """Returns the ranks' shares of an input that has `size` rows in all, if there is one."""
        shares = (rows.counts for rows in self._rows.values())
        return next((counts for counts in shares if size and sum(counts) == size), None)

    def _is_in_doubt(self, output: torch.Tensor) -> bool:
        """Returns whether a dim is as long as the batch, although the data axes do not split it."""
        split = _split_by_data(output)
        others = (size for dim, size in enumerate(output.shape) if not split or dim != split.dim)
        return any(map(self._counts_for, others))

    def _own_output(self, output: torch.Tensor, dims: Sequence[int] | None) -> Any:
        """Returns this rank's part of an output whose rows are in `dims`, if those are known."""
        has_rows = output.ndim and dims != [] and not _is_state(output)
        if has_rows and (shares := self._shares_of(output, dims)):
            own: Any = OwnRows.apply(output, shares, self._weight)
            for dim in set(dims or ()) - {shares.dim}:
                own = self._narrowed(own, dim)
            return own
        if output.ndim == 0 and output.is_floating_point() and self._first_rows:
            self._libraries.note_global_loss(sum(self._first_rows.counts))
        if output.requires_grad and not isinstance(output, LiveTensor):
            return SharedOutput.apply(output, self._world, self._mesh, self._weight)
        return output

    def _shares_of(self, output: torch.Tensor, dims: Sequence[int] | None) -> RowShares | None:
        """Returns where an output has the ranks' rows, or None if it has none.

        They are in a dim as long as they are many, or else flattened into the first dim.
        """
        split = _split_by_data(output)
        shares = partial(RowShares, self._world, self._mesh, shape=output.shape)
        for dim in (split.dim if split else 0, *(dims or [0])):
            counts = self._counts_for(output.shape[dim])
            if counts and (dims is None or dim in dims):
                lengths = {} if dim else self._own_lengths(output.shape)
                lengths = {at: size for at, size in lengths.items() if at not in (dims or ())}
                return shares(counts, dim=dim, outer=1, lengths=lengths)
        if split is None or split.dim:
            return None
        for rows in self._rows.values():
            if sum(rows.counts) and len(output) % (split.outer * sum(rows.counts)) == 0:
                return shares(rows.counts, dim=0, outer=split.outer, lengths={})
        return None

    def _narrowed(self, own: torch.Tensor, dim: int) -> torch.Tensor:
        """Cuts a second dim of rows, as a similarity matrix has, to those of this rank."""
        counts = self._counts_for(own.shape[dim])
        if counts is None:
            return own
        coords = self._mesh.coords(self._world.ranks[0])
        position = position_along(self._mesh.axes_for(AxisRole.DATA), coords)
        return own.narrow(dim, sum(counts[:position]), counts[position]).contiguous()

    def _own_lengths(self, shape: Sequence[int]) -> dict[int, int]:
        """Returns this rank's size in each dim of an output that is as long as a padded input."""
        # The labels come last, so that they decide where inputs differ.
        inputs = sorted(self._rows.items(), key=lambda item: item[0][-1] == "labels")
        lengths = {}
        for path, rows in inputs:
            if is_by_image(path):  # an output is as wide as those only by chance
                continue
            sizes = zip(rows.own_shape, rows.shape, shape, strict=False)
            for dim, (own, longest, size) in enumerate(sizes):
                if rows.is_padded and dim > 0 and size == longest:
                    lengths[dim] = own
        return lengths

    def _refuse_padding_beside_objects(self) -> None:
        objects = [self._arguments[key] for key in self._arguments if key not in self._own]
        if objects and any(rows.is_padded for rows in self._rows.values()):
            raise ShardirError(
                "with local=True the ranks pass different lengths, but a "
                f"{type(objects[0]).__name__} among the arguments cannot be padded to match; "
                "pad all ranks' batches to one length"
            )


def own_arguments(arguments: Arguments) -> Arguments:
    """Returns the arguments that hold a rank's own rows.

    A live tensor, and an object such as a KV cache, belongs to the global batch already.
    """
    return {key: value for key, value in arguments.items() if _is_ordinary_data(value)}


@cache
def _positional_names(kind: type[torch.nn.Module]) -> list[str]:
    _, *parameters = inspect.signature(kind.forward).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def _is_ordinary_data(value: object) -> bool:
    try:
        return not any(isinstance(tensor, LiveTensor) for tensor in trees.flatten(value)[0])
    except ShardirError:
        return False


def _is_state(output: torch.Tensor) -> bool:
    """Returns whether an output is a parameter or buffer. It has no rows, even under ZeRO."""
    return isinstance(output, LiveTensor) and ref_of(output).storage.on_write is not None


def _split_by_data(output: torch.Tensor) -> _DataSplit | None:
    """Returns where the data axes split an output, if they do."""
    if not isinstance(output, LiveTensor):
        return None
    ref = ref_of(output)
    for dim, factors in enumerate(ref.storage.best.layout.dims):
        for index, factor in enumerate(factors):
            if any(axis.has_role(AxisRole.DATA) for axis in factor.axes):
                if ref.views:  # a view is taken to keep the rows first
                    return _DataSplit(0, 1)
                return _DataSplit(dim, math.prod(each.size for each in factors[:index]))
    return None
