"""Sharing out an optimizer's matrix work, such as Muon's orthogonalisation, among the ranks.

A matrix product on shards would communicate at every iteration, and round differently from one
device. So the first product sends its whole operands to one rank, and what follows from it is only
noted down. Once every rank has work, they all do theirs at the same time, with torch's own kernels,
and the results go back to the shards.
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
from shardir.eager.live.op_call import OpCall, Operand
from shardir.eager.live.storage import Ref, Storage
from shardir.frontend.tracing.shapes import infer
from shardir.frontend.tracing.tape import Value, flat, substitute
from shardir.interop.private import fake_tensors
from shardir.interop.private.op_schemas import schema_of
from shardir.interop.private.tensor_meta import Meta
from shardir.runtime.shards import Shards

MATRICES_PER_RANK = 4
"""About how many matrices a rank holds whole at a time."""

_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})


class SharedOut:
    """The ops that one optimizer step has put off, each assigned to a rank.

    Whatever else touches a tensor with work outstanding first has all the work done, so the order
    cannot show.
    """

    def __init__(self, world: World, execute: Callable[[OpCall], Any]) -> None:
        self._world = world
        self._execute = execute
        self._owners: dict[Storage, int] = {}
        """The results that are still to be computed, each with its rank."""
        self._work: deque[Callable[[], None]] = deque()
        """The ops that this process's ranks are to run on whole tensors."""
        self._writes: list[OpCall] = []
        """The calls that write such results to sharded tensors.

        All ranks run them, after the work.
        """
        self._read_by_writes: set[Storage] = set()
        self._waiting: list[Storage] = []
        self._sent: dict[tuple[Storage, int, int], Shards] = {}
        """The operands that a rank has whole, by storage, version and rank."""
        self._loads: dict[int, int] = {}
        self._matrices = 0

    def defer(self, call: OpCall) -> Any:
        """Puts a call off and returns refs to its results, or else returns `NotImplemented`."""
        schema = schema_of(call.op)
        if schema.name not in _PRODUCTS and self._owners.keys().isdisjoint(call.storages):
            return NotImplemented
        if not self._can_wait(call):
            return NotImplemented
        for storage in call.storages:
            spoils_a_write = storage in call.written_storages and storage in self._read_by_writes
            if storage not in self._owners or spoils_a_write:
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
        """Does all the work, and then the writes that wait for it. Collective."""
        work = self._work
        writes = self._writes
        for storage in self._waiting:
            storage.unsettled = None
        self._owners = {}
        self._work = deque()
        self._writes = []
        self._waiting = []
        self._read_by_writes = set()
        self._sent = {}
        self._loads = {}
        self._matrices = 0
        while work:
            work.popleft()()  # which frees each intermediate after its last use
        for call in writes:
            self._execute(call)

    def _can_wait(self, call: OpCall) -> bool:
        schema = schema_of(call.op)
        writes_and_returns = bool(call.written) and len(schema.returns) > len(call.written)
        if schema.is_random or writes_and_returns:
            return False
        writes_only_refs = all(isinstance(target, Ref) for target in call.written)
        return writes_only_refs and all(storage.world is self._world for storage in call.storages)

    def _choose_rank(self, call: OpCall) -> int:
        """Returns the rank with the least work in the operand's stage, and adds to its load."""
        layout = call.anchor.layout
        ranks = [rank for rank in layout.mesh.ranks if layout.holds(layout.mesh.coords(rank))]
        if self._matrices >= MATRICES_PER_RANK * layout.mesh.size:
            self.finish()
        rank = min(ranks, key=lambda rank: self._loads.get(rank, 0))
        cost = math.prod(layout.shape) * min(layout.shape, default=1)  # as that of `x @ x.T`
        self._loads[rank] = self._loads.get(rank, 0) + cost
        self._matrices += 1
        return rank

    def _defer_work(self, call: OpCall, metas: Any, rank: int) -> Any:
        """Queues a call for `rank`, and returns refs to the results that it will fill in."""
        inputs = {storage: self._on_rank(storage, rank) for storage in call.storages}
        call = _with_copies(call)
        mesh = next(iter(inputs.values())).layout.mesh
        results = substitute(metas, Meta, lambda meta: self._reserve(meta, mesh, rank))

        def operand(item: Operand) -> torch.Tensor:
            if isinstance(item, Ref):
                return item.view_of(inputs[item.storage].tensors[rank])
            return item

        def work() -> None:
            refs = [results] if isinstance(results, Ref) else results
            for ref, value in zip(refs, flat(call.run(operand)), strict=False):
                ref.storage.unsettled_copy.tensors[rank] = value.contiguous()  # pyright: ignore[reportIndexIssue]

        if rank in self._world.ranks:
            self._work.append(work)
        return results

    def _defer_write(self, call: OpCall) -> None:
        self._writes.append(_with_copies(call))
        self._read_by_writes.update(call.storages)
        for storage in call.storages:
            self._wait_for_work(storage)

    def _on_rank(self, storage: Storage, rank: int) -> Shards:
        """Returns a storage's value, whole on `rank`. It is sent only once. Collective."""
        if storage in self._owners:
            return storage.unsettled_copy
        key = (storage, storage.version, rank)
        if key not in self._sent:
            shards = storage.read()
            layout = _only_on(rank, Layout.replicated(shards.layout.mesh, storage.shape))
            self._sent[key] = shards.resharded(layout).clone()
        return self._sent[key]

    def _reserve(self, meta: Meta, mesh: Mesh, rank: int) -> Ref:
        """Returns a ref to a result that `rank` has yet to compute."""
        layout = _only_on(rank, Layout.replicated(mesh, meta.shape))
        storage = Storage([Shards.empty(self._world, layout, meta.dtype)])
        self._owners[storage] = rank
        self._wait_for_work(storage)
        return Ref.to_all_of(storage)

    def _wait_for_work(self, storage: Storage) -> None:
        storage.unsettled = self.finish
        self._waiting.append(storage)


def _only_on(rank: int, layout: Layout) -> Layout:
    coords = layout.mesh.coords(rank)
    return layout.on((axis, coords[axis.name]) for axis in layout.mesh.axes if axis.size > 1)


def _with_copies(call: OpCall) -> OpCall:
    """Returns the call with its ordinary tensors cloned, since the optimizer may change them."""
    args, kwargs = substitute([call.args, call.kwargs], torch.Tensor, torch.Tensor.clone)
    return OpCall(call.op, args, kwargs)


def _result_metas(call: OpCall) -> Any:
    """Returns the shapes and dtypes of a call's results, of which a write has none.

    Returns None unless all are tensors on the same device, whose shapes do not depend on values.
    """
    if call.written:
        return []
    args, kwargs = substitute([call.args, call.kwargs], Ref, lambda ref: Value(ref.meta))
    try:
        metas = infer(call.op, args, kwargs)
    except (*fake_tensors.VALUE_DEPENDENT, *fake_tensors.UNSUPPORTED):
        return None
    if call.kwargs.get("device") is not None or schema_of(call.op).name.startswith("_foreach"):
        return None
    return metas if all(isinstance(meta, Meta) for meta in flat(metas)) else None
