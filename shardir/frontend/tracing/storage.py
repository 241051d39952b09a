"""Views and in-place writes, turned into functional calls."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardir.frontend.tracing.builder import TapeBuilder
from shardir.frontend.tracing.tape import Value, aten, named
from shardir.interop.private.tracing import Meta, OpOverload, schema_of
from shardir.support.errors import ShardirError

_RESHAPES = frozenset({"view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach"})
_SCATTERS = {
    "slice": aten.slice_scatter,
    "select": aten.select_scatter,
    "diagonal": aten.diagonal_scatter,
}


class View(NamedTuple):
    """Result `which` of `op(parent, *args, **kwargs)`."""

    parent: Meta
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    which: int
    results: list[Meta]


class Storage:
    """The contents of one storage. A view is known by its geometry, so `.data` and `Parameter` need no care."""

    __slots__ = ("arrays", "borrowed", "builder", "root", "values", "views")

    def __init__(
        self, builder: TapeBuilder, root: Meta, value: Value, *, borrowed: bool = False
    ) -> None:
        self.builder, self.root, self.borrowed = builder, root, borrowed
        self.values = {root: value}
        """What has been read since the last write."""
        self.views: dict[Meta, View] = {}
        self.arrays: tuple[weakref.ref[Any], ...] = ()
        """The NumPy arrays that were made of it. They are copies, so a write would not reach them."""

    def add_view(self, view: View) -> None:
        if (meta := view.results[view.which]) != self.root and self.views.setdefault(
            meta, view
        ) is view:
            self.read(meta)

    def read(self, meta: Meta) -> Value:
        if (value := self.values.get(meta)) is None:
            view = self.views[meta]
            source = self.root if view.op is aten.as_strided.default else view.parent
            value = self.values[meta] = self._apply(view, self.read(source))
        return value

    def write(self, meta: Meta, value: Value) -> None:
        written = {meta: value}
        while meta != self.root:
            view = self.views[meta]
            meta = self.root if view.op is aten.as_strided.default else view.parent
            value = written[meta] = self._scatter(view, self.read(meta), value)
        self.values = written

    def _apply(self, view: View, source: Value) -> Value:
        if view.op is aten.as_strided.default:
            return self._strided(source, view.results[0])
        call = self.builder.record(view.op, (source, *view.args), view.kwargs, view.results)
        return call.results[view.which] or source

    def _scatter(self, view: View, parent: Value, part: Value) -> Value:
        """`parent`, with `part` in the place that `view` shows."""
        emit, name, shape = self.builder.emit, schema_of(view.op).name, list(parent.meta.shape)
        if view.op is aten.view.dtype:
            return emit(view.op, part, parent.meta.dtype)
        if name in ("view_as_real", "view_as_complex"):
            return emit(
                (aten.view_as_complex if name == "view_as_real" else aten.view_as_real).default,
                part,
            )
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
        places = self._apply(view, self._reshaped(self._arange(math.prod(shape)), shape))
        return self._reshaped(
            emit(aten.index_put.default, self._reshaped(parent, [-1]), [places], part), shape
        )

    def _strided(self, root: Value, meta: Meta) -> Value:
        """`as_strided`, which speaks of addresses, as an index into the root's elements in their storage order."""
        if not _is_dense(self.root):
            raise ShardirError(
                "as_strided reads a tensor that has gaps in memory; call .contiguous() on it first"
            )
        if self._is_all(meta):
            return self._rearranged(root, self.root, meta)
        emit = self.builder.emit
        places = emit(aten.full.default, [], meta.offset - self.root.offset, dtype=torch.int64)
        for size, step in zip(meta.shape, meta.stride, strict=True):
            places = emit(
                aten.add.Tensor,
                emit(aten.unsqueeze.default, places, -1),
                self._arange(size),
                alpha=step,
            )
        stored = self._reshaped(emit(aten.permute.default, root, self.root.order), [-1])
        return emit(aten.index.Tensor, stored, [places])

    def _is_all(self, meta: Meta) -> bool:
        """Whether a view shows each of the root's elements once."""
        return _is_dense(meta) and (meta.offset, math.prod(meta.shape)) == (
            self.root.offset,
            math.prod(self.root.shape),
        )

    def _rearranged(self, value: Value, source: Meta, target: Meta) -> Value:
        """The same memory in another geometry. Unlike an index, permutations and reshapes keep a dim splittable."""
        emit, order = self.builder.emit, target.order
        stored = emit(aten.permute.default, value, source.order)
        return emit(
            aten.permute.default,
            self._reshaped(stored, [target.shape[d] for d in order]),
            _inverse(order),
        )

    def _arange(self, size: int) -> Value:
        return self.builder.emit(aten.arange.default, size)

    def _reshaped(self, value: Value, shape: list[int]) -> Value:
        return self.builder.emit(aten.reshape.default, value, shape)


def _is_dense(meta: Meta) -> bool:
    packed = meta.resized(meta.shape)
    return all(
        size in (0, 1) or a == b
        for size, a, b in zip(meta.shape, meta.stride, packed.stride, strict=True)
    )


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=lambda place: order[place] % len(order))
