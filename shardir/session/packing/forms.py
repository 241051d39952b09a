"""A program has two forms: the dense one, and the packed one that `skip-rows` makes of it.

Each batch's row plan says how much work the packed form would save, and that decides which runs.
The plan depends only on the global batch, so all ranks choose alike. The packed form is compiled
when a batch first needs it, so a run on full batches never pays for that.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.rows.planner import Indices, Planning
from shardir.comm.groups import PeerError
from shardir.dialects.compile_stage import record_of
from shardir.dialects.module import row_plan_of
from shardir.interop.transfers import copied_to_host
from shardir.passes.driver import run_passes
from shardir.passes.skipping.skip_rows import SkipRows
from shardir.runtime.executable import Executable, Form
from shardir.runtime.shards import ShardedTensor
from shardir.runtime.signature import Binding
from shardir.session.compiler import on_every_rank
from shardir.session.packing.deferral import Deferral
from shardir.session.packing.packed import Packed
from shardir.session.packing.savings import Savings, repays_packing
from shardir.session.spread_batch import SpreadBatch
from shardir.support.errors import ShardirError, ShardirWarning

T = TypeVar("T")


class Forms:
    """The packed forms of one program: without its wide outputs, and with them."""

    def __init__(self, dense: Executable, planned: ModuleOp | None) -> None:
        """`planned` is what `compile_program` gave. It is None if `dense` is packed itself."""
        self.reasons: Sequence[str] = ()
        """What keeps the rows that are not skipped."""
        self.deferral = Deferral(dense, planned)
        self._planned = planned
        self._packed: dict[bool, Packed | None] = {}
        if planned is None:
            self._packed[False] = Packed(dense.module, is_compiled=True)
            self.reasons = record_of(dense.module).rows_kept or ()

    def choose(
        self,
        dense: Executable,
        leaves: Sequence[Any],
        binding: Binding,
        rows: SpreadBatch | None,
        savings: Savings,
    ) -> Form:
        """Returns the form that suits a batch, and adds to `savings`. Collective."""
        defers = self.deferral.is_on
        form = None
        if packed := self._packed_form(dense, defers):
            leaves, planning = _plan(dense, packed, leaves, binding, rows)
            if indices := self._indices_if_worthwhile(planning):
                form = self._attempt(defers, lambda: packed.form(dense, leaves, binding, indices))
            savings.add(planning.work, is_packed=form is not None)
        self.deferral.count_call(is_packed=form is not None)
        savings.reasons = self.reasons
        executable, binding = form or (dense, binding)
        return _form(executable, leaves, binding, rows)

    def share_skipped(self, dense: Executable, leaves: Sequence[Any], binding: Binding) -> float:
        """Returns the share of the work that a batch would skip. Collective."""
        packed = self._packed_form(dense, defers=False)
        if packed is None or any(leaves[index].is_meta for index in packed.planner.reads):
            return 0
        tensors = _on_host([leaves[index] for index in packed.planner.reads], None)
        work = packed.planner.start(tensors, binding.symbols).work
        return max(1 - work.packed / work.dense, 0) if repays_packing(work) else 0

    def _indices_if_worthwhile(self, planning: Planning) -> Indices | None:
        has_dense_form = self._planned is not None
        if has_dense_form and not repays_packing(planning.work):
            return None
        indices = planning.finish()
        if indices.lacks_examples and not has_dense_form:
            raise ShardirError(
                "this packed program needs an example that counts for each data rank and "
                "microbatch, and the batch has too few; compile it without skip_rows=true"
            )
        return None if indices.lacks_examples else indices

    def _packed_form(self, dense: Executable, defers: bool) -> Packed | None:
        if defers not in self._packed:
            skip_rows = partial(self._skip_rows, dense, defers)
            self._packed[defers] = self._attempt(defers, skip_rows, may_refuse=False)
        return self._packed[defers]

    def _skip_rows(self, dense: Executable, defers: bool) -> Packed | None:
        assert self._planned is not None
        if dense.replays:
            self.reasons = ["a CUDA graph would have to be recorded for each count of rows"]
            return None
        # Only a call's outputs can turn out to be read, so any other program is packed just once.
        module = self._planned.clone() if defers else self._planned
        on_every_rank(dense.world, lambda: run_passes(module, [SkipRows(defer=defers)]))
        self.reasons = record_of(module).rows_kept or ()
        return Packed(module) if row_plan_of(module) else None

    def _attempt(self, defers: bool, make: Callable[[], T], may_refuse: bool = True) -> T | None:
        """Returns what `make` does. If that fails, as it then does on all ranks, rows stay.

        With `may_refuse` a `ShardirError` is a reason for the report, such as a memory limit. Any
        other failure is a fault of ours, which gets a warning.
        """
        try:
            return make()
        except (PeerError, Warning):
            raise
        except Exception as error:
            if may_refuse and isinstance(error, ShardirError):
                reason = error.message
            else:
                reason = f"packing them failed ({error!r})"
                message = f"every row will be computed, since {reason}; results are not affected"
                warnings.warn(message, ShardirWarning, stacklevel=2)
        self._packed[defers] = None
        self.reasons = [reason]
        return None


_forms: WeakKeyDictionary[Executable, Forms] = WeakKeyDictionary()


def offer_packing(executable: Executable, planned: ModuleOp | None) -> None:
    """Lets `form_for` pack a program's batches. `planned` is what `compile_program` gave."""
    if planned is not None or row_plan_of(executable.module):
        _forms[executable] = Forms(executable, planned)


def forms_of(executable: Executable) -> Forms | None:
    return _forms.get(executable)


def form_for(
    executable: Executable,
    leaves: Sequence[Any],
    binding: Binding,
    rows: SpreadBatch | None,
    savings: Savings | None = None,
) -> Form:
    """Returns the form of a program that should run on a batch. Collective."""
    forms = _forms.get(executable)
    if forms is None:
        return _form(executable, leaves, binding, rows)
    return forms.choose(executable, leaves, binding, rows, savings or Savings())


def _form(
    executable: Executable, leaves: Sequence[Any], binding: Binding, rows: SpreadBatch | None
) -> Form:
    cut = rows.cutter(leaves, binding.inputs[: len(leaves)]) if rows else None
    return Form(executable, leaves, binding, cut)


def _plan(
    dense: Executable,
    packed: Packed,
    leaves: Sequence[Any],
    binding: Binding,
    rows: SpreadBatch | None,
) -> tuple[list[Any], Planning]:
    """Starts a batch's plan. Also returns the leaves, with the host's copies of those that it read.

    The program then gets those from the host, so it need not wait for the GPU again to know a mask.
    """
    reads = packed.planner.reads
    tensors = _on_host([leaves[index] for index in reads], rows)
    planning = packed.planner.start(tensors, binding.symbols)
    on_gpu = (leaves[index] for index in reads if leaves[index].is_cuda)
    if not all(isinstance(leaf, ShardedTensor) for leaf in on_gpu):
        # The ranks compare a batch on the GPU only a step late, and must not part ways before that.
        with dense.world.in_step("the batch's rows", lambda: {"work of the batch": planning.work}):
            pass
    leaves = list(leaves)
    for index, tensor in zip(reads, tensors, strict=True):
        leaves[index] = tensor
    return leaves, planning


def _on_host(leaves: Sequence[torch.Tensor], rows: SpreadBatch | None) -> list[torch.Tensor]:
    """Returns the global values of some of a batch's tensors. Collective unless they are plain."""
    leaves = rows.values_of(leaves) if rows else leaves
    tensors = [x.full_tensor() if isinstance(x, ShardedTensor) else x.detach() for x in leaves]
    return tensors if all(tensor.is_cpu for tensor in tensors) else copied_to_host(tensors)
