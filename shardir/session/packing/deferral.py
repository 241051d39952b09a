"""Whether a call should leave out its logits, and compute them only if the loop reads them."""

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.calls import yield_of
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.types import layout_of, tensor_of
from shardir.dialects.module import entry_of, mesh_of, return_of, states_of
from shardir.dialects.settings import options_of
from shardir.passes.skipping.deferring import deferrable_outputs
from shardir.runtime.executable import Executable

_SMALL_COPY = 256 << 20
_COPIES_OF_LOGITS = 4
"""A dense run holds about this many tensors of the logits' size, which a packed one saves."""
_RUNS_FOR_EACH_READ = 4
"""A read costs a dense forward pass, which this many packed runs have paid for."""
_FIRST_PAUSE = 16


class Deferral:
    """Leaves outputs out as long as the loop seldom reads them.

    Reads that come too close together start a pause. Nothing tells whether the loop still reads
    during a pause, so it ends, and the next one is longer.
    """

    def __init__(self, dense: Executable, planned: ModuleOp | None) -> None:
        positions = deferrable_outputs(planned, entry_of(planned)) if planned else []
        self._is_possible = bool(positions) and _can_compute_later(dense, positions)
        self._runs = 0
        self._reads = 0
        self._calls_to_wait = 0
        self._next_pause = _FIRST_PAUSE

    @property
    def is_on(self) -> bool:
        return self._is_possible and not self._calls_to_wait

    def count_call(self, is_packed: bool) -> None:
        if self._calls_to_wait:
            self._calls_to_wait -= 1
        else:
            self._runs += is_packed

    def count_read(self) -> None:
        """Counts a read of outputs that were left out. The first one is free."""
        self._reads += 1
        if self.is_on and (self._reads - 1) * _RUNS_FOR_EACH_READ > self._runs:
            self._calls_to_wait = self._next_pause
            self._next_pause *= 2
            self._runs, self._reads = 0, 0


def _can_compute_later(dense: Executable, positions: list[int]) -> bool:
    """Returns whether these outputs can be had after an update, at a fair price in memory.

    That takes a copy of the weights that the update changes, and the help of all ranks.
    """
    module = dense.module
    step = entry_of(module)
    outputs = [(yield_of(step) or return_of(step)).operands[position] for position in positions]
    is_shared_out = all(layout_of(output).split_axes for output in outputs)
    may_be_read_alone = not is_shared_out and len(dense.world.ranks) < mesh_of(module).size
    if dense.captured or may_be_read_alone:
        return False
    states = states_of(module)
    copied = sum(states[name].tensor.bytes for name in convention_of(module).gradients)
    saved = sum(tensor_of(output).bytes for output in outputs)
    if options_of(module).memory_limit is not None:
        return copied <= saved
    return copied <= max(_COPIES_OF_LOGITS * saved, _SMALL_COPY)
