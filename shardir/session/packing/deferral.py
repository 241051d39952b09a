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


class Deferral:
    """Counts a program's runs that left outputs out, and how often the loop has read those."""

    def __init__(self, dense: Executable, planned: ModuleOp | None) -> None:
        positions = deferrable_outputs(planned, entry_of(planned)) if planned else []
        self._is_possible = bool(positions) and _can_compute_later(dense, positions)
        self.runs = 0
        self.reads = 0

    @property
    def is_on(self) -> bool:
        """False once the loop has turned out to read them often. A first read does not count."""
        return self._is_possible and (self.reads - 1) * _RUNS_FOR_EACH_READ <= self.runs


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
