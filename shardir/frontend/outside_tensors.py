"""The tensors that a step reads from outside its model and its batch, such as a teacher's."""

from collections.abc import Iterable, Sequence

import torch

from shardir.frontend.tracing.model_tensors import ModelTensor, memory_of
from shardir.frontend.tracing.tape import Value, needed
from shardir.frontend.tracing.trace import Trace
from shardir.interop.private.tracing import ordinary
from shardir.support.errors import ShardirError


class OutsideTensors:
    """The outside tensors of a trace that the values `kept` depend on.

    `trace_step` refuses those that a program would get wrong, and then settles the rest.
    """

    def __init__(self, trace: Trace, kept: Sequence[Value]) -> None:
        self._trace = trace
        self._calls = needed(kept)
        used = {*kept, *(operand for call in self._calls for operand in call.operands)}
        self._pairs = [(tensor, value) for tensor, value in trace.outside if value in used]
        # Ranks may read them in different orders, but must number them alike.
        self._pairs.sort(key=lambda pair: self._path_of(pair[0]))

    def refuse_views_of(self, states: Sequence[ModelTensor]) -> None:
        """Raises if one shares memory with a tensor of the model.

        Once the model is sharded, such an ordinary tensor would keep the old values.
        """
        if not self._pairs:
            return
        owners = {memory_of(state.tensor): state.name for state in states if state.tensor.numel()}
        for tensor, _ in self._pairs:
            name = owners.get(memory_of(tensor))
            if name and (type(tensor) is torch.Tensor or tensor.requires_grad):
                raise ShardirError(
                    f"{self._path_of(tensor)} is a view of {name!r} that was made before the step, "
                    "so it would not follow the updates; take the view inside the forward pass"
                )

    def refuse_trained(self, parameters: Iterable[torch.Tensor]) -> None:
        """Raises if one is among an optimizer's `parameters`, and is not frozen.

        A parameter that has left the model may stay in the optimizer, but a step cannot train it.
        """
        held = set(map(id, parameters))
        for tensor, _ in self._pairs:
            if tensor.requires_grad and id(tensor) in held:
                raise ShardirError(
                    f"the optimizer holds {self._path_of(tensor)} and the step uses it, but it is "
                    "no parameter of the model; register it in the model, or freeze it"
                )

    def refuse_gradients(self) -> None:
        """Raises if one requires a gradient, which a call in the user's loop could not give it."""
        for tensor, _ in self._pairs:
            if tensor.requires_grad:
                raise ShardirError(
                    f"{self._path_of(tensor)} requires a gradient, but is neither an argument nor "
                    "a parameter of the model"
                )

    def settle(self, *, as_state: bool) -> dict[str, torch.Tensor]:
        """Makes each tensor a state of the trace or a constant, and returns the states by name.

        One whose values Python has read is always a constant: the trace holds only for those.
        """
        states: dict[str, torch.Tensor] = {}
        for tensor, value in self._pairs:
            if as_state and not value.was_read:
                name = f"captured.{len(states)}"
                states[name] = tensor
                self._trace.states[name] = value
                value.data = None
                value.varies = True
            else:
                value.data = ordinary(tensor)
        if states:
            self._spread_varies()
        return states

    def _spread_varies(self) -> None:
        """Marks what is computed from the new states, which was recorded as constant."""
        for call in self._calls:
            if any(operand.varies for operand in call.operands):
                for value in filter(None, call.results):
                    value.varies = True

    def _path_of(self, tensor: torch.Tensor) -> str:
        walk = self._trace.surroundings.snapshot.walk
        return str(walk.path_of(walk.index[id(tensor)]))
