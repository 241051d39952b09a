"""Views and in-place writes, turned into functional calls."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardir.frontend.tracing.builder import TapeBuilder
from shardir.frontend.tracing.sources import error_here
from shardir.frontend.tracing.tape import Value, aten, named, now
from shardir.interop.private.op_schemas import OpOverload, schema_of
from shardir.interop.private.tensor_meta import Meta
from shardir.support.errors import ShardirError

_RESHAPES = frozenset({"view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach"})
_SCATTERS = {
    "slice": aten.slice_scatter,
    "select": aten.select_scatter,
    "diagonal": aten.diagonal_scatter,
}


class TracedView(NamedTuple):
    """How a view was made: it is result `which` of `op(parent, *args, **kwargs)`."""

    parent: Meta
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    which: int
    results: list[Meta]


class TracedStorage:
    """The contents of one storage during a trace, which all its views read and write.

    A read of a view records the view's op on its parent's value. A write scatters the new value
    into each parent up to `root`, the tensor that the storage was made for. A view is known by its
    geometry and not by its tensor, so `.data` and `Parameter` need no care.
    """

    __slots__ = (
        "arrays",
        "born",
        "borrowed",
        "builder",
        "is_stale",
        "root",
        "twins",
        "values",
        "views",
    )

    def __init__(
        self, builder: TapeBuilder, root: Meta, value: Value, *, borrowed: bool = False
    ) -> None:
        self.builder = builder
        self.root = root
        self.borrowed = borrowed
        """Whether it stands for memory from outside the trace, which must not be written."""
        self.values = {root: value}
        """The value of each view that has been read since the last write."""
        self.views: dict[Meta, TracedView] = {}
        self.arrays: tuple[weakref.ref[Any], ...] = ()
        """The NumPy arrays made of it. They are copies, so a write would not reach them."""
        self.born = now()
        self.twins: list[TracedStorage] | None = None
        """The storages that are one on one device, this included, if there are several."""
        self.is_stale = False
        """Whether a twin has been written, which on one device would have changed this too."""

    def join(self, other: "TracedStorage") -> None:
        """Notes that `other` would be this storage on one device, as a constrained tensor's is."""
        twins = list(dict.fromkeys([*(self.twins or [self]), *(other.twins or [other])]))
        for twin in twins:
            twin.twins = twins

    def add_view(self, view: TracedView) -> None:
        """Notes a view whose geometry is new, and records its op at once."""
        meta = view.results[view.which]
        if meta != self.root and self.views.setdefault(meta, view) is view:
            self.read(meta)

    def read(self, meta: Meta) -> Value:
        """Returns the present value of the view with this geometry."""
        if self.is_stale:
            raise error_here(
                "this tensor went through shardir.constrain or shardir.manual, and then one side was "
                "changed in place, which the other would not see; change a clone of it"
            )
        if (value := self.values.get(meta)) is None:
            view = self.views[meta]
            source = self.root if view.op is aten.as_strided.default else view.parent
            value = self.values[meta] = self._apply(view, self.read(source))
        return value

    def write(self, meta: Meta, value: Value) -> None:
        """Gives the view with this geometry a new value, which all other views then see."""
        if self.born < self.builder.frozen_before:
            raise error_here(
                "a branch of torch.cond changes a tensor from outside it; clone it first"
            )
        for twin in self.twins or ():
            twin.is_stale |= twin is not self
        written = {meta: value}
        while meta != self.root:
            view = self.views[meta]
            meta = self.root if view.op is aten.as_strided.default else view.parent
            value = written[meta] = self._scatter(view, self.read(meta), value)
        self.values = written

    def _apply(self, view: TracedView, source: Value) -> Value:
        if view.op is aten.as_strided.default:
            return self._strided(source, view.results[0])
        call = self.builder.record(view.op, (source, *view.args), view.kwargs, view.results)
        return call.results[view.which] or source

    def _scatter(self, view: TracedView, parent: Value, part: Value) -> Value:
        """Returns `parent`, with `part` in the place that `view` shows."""
        emit = self.builder.emit
        name = schema_of(view.op).name
        shape = list(parent.meta.shape)
        if view.op is aten.view.dtype:
            return emit(view.op, part, parent.meta.dtype)
        if name == "view_as_real":
            return emit(aten.view_as_complex.default, part)
        if name == "view_as_complex":
            return emit(aten.view_as_real.default, part)
        if name in ("t", "transpose"):
            return emit(view.op, part, *view.args)
        if name == "permute":
            return emit(view.op, part, _inverse(view.args[0]))
        if name == "as_strided" and self._is_all(view.results[0]):
            return self._rearranged(part, view.results[0], self.root)
        if name in _RESHAPES or (
            name in ("slice", "expand") and math.prod(part.meta.shape) == math.prod(shape)
        ):
            return self._reshaped(part, shape)
        if name in _SCATTERS:
            _, *rest = named(view.op, (parent, *view.args), view.kwargs).values()
            return emit(_SCATTERS[name].default, parent, part, *rest)
        # Any other view is applied to the numbers of the elements, which tells where to write.
        numbers = self._reshaped(self._arange(math.prod(shape)), shape)
        places = self._apply(view, numbers)
        written = emit(aten.index_put.default, self._reshaped(parent, [-1]), [places], part)
        return self._reshaped(written, shape)

    def _strided(self, root: Value, meta: Meta) -> Value:
        """Records `as_strided` as an index into the root's elements, in their order in memory."""
        if not _is_dense(self.root):
            raise ShardirError(
                "as_strided reads a tensor that has gaps in memory; call .contiguous() on it first"
            )
        if self._is_all(meta):
            return self._rearranged(root, self.root, meta)
        emit = self.builder.emit
        places = emit(aten.full.default, [], meta.offset - self.root.offset, dtype=torch.int64)
        for size, step in zip(meta.shape, meta.stride, strict=True):
            places = emit(aten.unsqueeze.default, places, -1)
            places = emit(aten.add.Tensor, places, self._arange(size), alpha=step)
        stored = self._reshaped(emit(aten.permute.default, root, self.root.order), [-1])
        return emit(aten.index.Tensor, stored, [places])

    def _is_all(self, meta: Meta) -> bool:
        """Returns whether a view shows each of the root's elements once."""
        return (
            _is_dense(meta)
            and meta.offset == self.root.offset
            and math.prod(meta.shape) == math.prod(self.root.shape)
        )

    def _rearranged(self, value: Value, source: Meta, target: Meta) -> Value:
        """Returns the same memory in another geometry.

        It uses permutations and a reshape since, unlike an index, those keep a dim splittable.
        """
        order = target.order
        stored = self.builder.emit(aten.permute.default, value, source.order)
        reshaped = self._reshaped(stored, [target.shape[dim] for dim in order])
        return self.builder.emit(aten.permute.default, reshaped, _inverse(order))

    def _arange(self, size: int) -> Value:
        return self.builder.emit(aten.arange.default, size)

    def _reshaped(self, value: Value, shape: list[int]) -> Value:
        return self.builder.emit(aten.reshape.default, value, shape)


def _is_dense(meta: Meta) -> bool:
    """Returns whether a tensor's elements fill their memory, with no gaps and no repeats."""
    packed = meta.resized(meta.shape)
    return all(
        size in (0, 1) or a == b
        for size, a, b in zip(meta.shape, meta.stride, packed.stride, strict=True)
    )


def _inverse(order: Sequence[int]) -> list[int]:
    """Returns the permutation that undoes `order`, whose dims may be negative."""
    return sorted(range(len(order)), key=lambda place: order[place] % len(order))
