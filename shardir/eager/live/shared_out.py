"""Sharing out an optimizer's matrix work, such as Muon's orthogonalisation, among the ranks.

A matrix product on shards would communicate at every iteration, and round differently from one device. So the first
product sends its whole operands to one rank, and what follows from it is only noted down. Once every rank has work,
they all do theirs at the same time, with torch's own kernels, and the results go back to the shards.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from shardir.comm.world import World
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.eager.live.call import LiveCall, Operand
from shardir.eager.live.storage import Ref, Storage
from shardir.frontend.tracing.shapes import infer
from shardir.frontend.tracing.tape import Value, flat, substitute
from shardir.interop.private import tracing as internals
from shardir.interop.private.tracing import Meta, schema_of
from shardir.runtime.shards import Shards

MATRICES_PER_RANK = 4
"""About how many a rank holds whole at a time."""

_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})


class SharedOut:
    """Whatever else touches a tensor with work outstanding first has all the work done, so the order cannot show."""

    def __init__(self, world: World, execute: Callable[[LiveCall], Any]) -> None:
        self._world, self._execute = world, execute
        self._owners: dict[Storage, int] = {}
        """The results that are still to be computed, each with its rank."""
        self._work: deque[Callable[[], None]] = deque()
        self._writes: list[LiveCall] = []
        self._read_by_writes: set[Storage] = set()
        self._waiting: list[Storage] = []
        self._sent: dict[tuple[Storage, int, int], Shards] = {}
        self._loads: dict[int, int] = {}
        self._matrices = 0

    def defer(self, call: LiveCall) -> Any:
        """The results of a call that is put off, or else `NotImplemented`."""
        schema = schema_of(call.op)
        if schema.name not in _PRODUCTS and self._owners.keys().isdisjoint(call.storages):
            return NotImplemented
        if not self._can_wait(call):
            return NotImplemented
        for storage in call.storages:
            if storage not in self._owners or (
                storage in call.written_storages and storage in self._read_by_writes
            ):
                storage.settle()
        owners = {self._owners[storage] for storage in call.storages if storage in self._owners}
        if len(owners) > 1 or not (owners or schema.name in _PRODUCTS):
            return NotImplemented
        if any(storage not in self._owners for storage in call.written_storages):
            return self._defer_write(call) if owners else NotImplemented
        if (metas := _result_metas(call)) is None:
            return NotImplemented
        return self._defer_work(call, metas, owners.pop() if owners else self._choose_rank(call))

    def finish(self) -> None:
        """Collective."""
        work, writes = self._work, self._writes
        for storage in self._waiting:
            storage.unsettled = None
        self._owners, self._work, self._writes, self._waiting = {}, deque(), [], []
        self._read_by_writes, self._sent, self._loads, self._matrices = set(), {}, {}, 0
        while work:
            work.popleft()()  # which frees each intermediate after its last use
        for call in writes:
            self._execute(call)

    def _can_wait(self, call: LiveCall) -> bool:
        schema = schema_of(call.op)
        writes_only_refs = all(isinstance(target, Ref) for target in call.written)
        is_simple = not schema.is_random and (
            not call.written or len(schema.returns) <= len(call.written)
        )
        return (
            is_simple
            and writes_only_refs
            and all(storage.world is self._world for storage in call.storages)
        )

    def _choose_rank(self, call: LiveCall) -> int:
        """The one with the least work, among those of the operand's stage."""
        layout = call.anchor.layout
        ranks = [rank for rank in layout.mesh.ranks if layout.holds(layout.mesh.coords(rank))]
        if self._matrices >= MATRICES_PER_RANK * layout.mesh.size:
            self.finish()
        rank = min(ranks, key=lambda rank: self._loads.get(rank, 0))
        self._loads[rank] = self._loads.get(rank, 0) + math.prod(layout.shape) * min(
            layout.shape, default=1
        )
        self._matrices += 1
        return rank

    def _defer_work(self, call: LiveCall, metas: Any, rank: int) -> Any:
        inputs = {storage: self._on_rank(storage, rank) for storage in call.storages}
        call, mesh = _with_copies(call), next(iter(inputs.values())).layout.mesh
        results = substitute(metas, Meta, lambda meta: self._reserve(meta, mesh, rank))

        def operand(item: Operand) -> torch.Tensor:
            return (
                item.view_of(inputs[item.storage].tensors[rank]) if isinstance(item, Ref) else item
            )

        def work() -> None:
            values = call.run(operand)
            for ref, value in zip(
                [results] if isinstance(results, Ref) else results, flat(values), strict=False
            ):
                ref.storage.unsettled_copy.tensors[rank] = value.contiguous()  # pyright: ignore[reportIndexIssue]

        if rank in self._world.ranks:
            self._work.append(work)
        return results

    def _defer_write(self, call: LiveCall) -> None:
        self._writes.append(_with_copies(call))
        self._read_by_writes.update(call.storages)
        for storage in call.storages:
            self._wait_for_work(storage)

    def _on_rank(self, storage: Storage, rank: int) -> Shards:
        if storage in self._owners:
            return storage.unsettled_copy
        if (key := (storage, storage.version, rank)) not in self._sent:
            shards = storage.read()
            self._sent[key] = shards.resharded(
                _on(rank, Layout.replicated(shards.layout.mesh, storage.shape))
            ).clone()
        return self._sent[key]

    def _reserve(self, meta: Meta, mesh: Mesh, rank: int) -> Ref:
        layout = _on(rank, Layout.replicated(mesh, meta.shape))
        nothing = torch.empty(0, dtype=meta.dtype, device=self._world.device)
        storage = Storage([Shards(self._world, layout, dict.fromkeys(self._world.ranks, nothing))])
        self._owners[storage] = rank
        self._wait_for_work(storage)
        return Ref.to_all_of(storage)

    def _wait_for_work(self, storage: Storage) -> None:
        storage.unsettled = self.finish
        self._waiting.append(storage)


def _on(rank: int, layout: Layout) -> Layout:
    coords = layout.mesh.coords(rank)
    return layout.on((axis, coords[axis.name]) for axis in layout.mesh.axes if axis.size > 1)


def _with_copies(call: LiveCall) -> LiveCall:
    """The optimizer may change an ordinary tensor before the call runs."""
    return LiveCall(
        call.op, *substitute([call.args, call.kwargs], torch.Tensor, torch.Tensor.clone)
    )


def _result_metas(call: LiveCall) -> Any:
    """None unless the call gives only tensors, of shapes that do not depend on values. A write has no results."""
    if call.written:
        return []
    try:
        metas = infer(
            call.op, *substitute([call.args, call.kwargs], Ref, lambda ref: Value(ref.meta))
        )
    except (*internals.VALUE_DEPENDENT, *internals.UNSUPPORTED):
        return None
    stays = call.kwargs.get("device") is None and not schema_of(call.op).name.startswith("_foreach")
    return metas if stays and all(isinstance(meta, Meta) for meta in flat(metas)) else None
