"""Counts what a model's state takes of a device's memory while it trains."""

from collections.abc import Iterable

from shardir.dialects.offload import lies_on_host
from shardir.passes.cost.outside import OutsideUpdate
from shardir.session.model_session import ModelSession


class StateBytes:
    """The bytes of the weights on the fullest rank, with their gradients and optimizer state."""

    def __init__(self, session: ModelSession, offloaded: tuple[str, ...]) -> None:
        """It counts as if these kinds of state were `offloaded`."""
        state = session.state
        self._weights = {
            variable.name: sum(
                entry.layout.largest_shard * entry.dtype.itemsize
                for entry in variable.entries
                if not lies_on_host(entry.role, offloaded)
            )
            for variable in (*state.weights, *state.constants)
        }
        self._for_training: dict[str, int] = {}
        self.fetched = 0
        """What comes from the host for the update of the largest parameter."""
        for name, tensor in session.live.tensors.items():
            if tensor.requires_grad:
                self._add_trained(session, name, tensor.itemsize, offloaded)
        self.total = self.of(self._weights, self._for_training)

    def of(self, weights: Iterable[str], trained: Iterable[str]) -> int:
        """Returns the bytes of some weights, and of the gradients and moments of `trained`."""
        held = sum(self._weights.get(name, 0) for name in weights)
        return held + sum(self._for_training.get(name, 0) for name in trained)

    def _add_trained(
        self, session: ModelSession, name: str, itemsize: int, offloaded: tuple[str, ...]
    ) -> None:
        state = session.state
        programs = session.programs
        updated = state.update_layout(name).largest_shard
        has_master = f"{name}.master" in state.entries
        moments = programs.held.moments
        update = OutsideUpdate.of_parameter(updated, itemsize, moments, has_master, offloaded)
        self.fetched = max(self.fetched, update.fetched)
        if "optimizer" not in offloaded:
            is_scattered = programs.zero is None or programs.zero >= 2
            gradient = updated if is_scattered else state.entries[name].layout.largest_shard
            self._for_training[name] = gradient * itemsize + update.moments
