"""Declares a program's states, and builds `@startup`, which gives each its first value.

A first value is one of three things. A tensor made under `lazy_init` has recorded initializers,
which `@startup` repeats. A constant is embedded in the program. Any other is `dist.given`: the
caller supplies it when the program starts.
"""

from collections.abc import Mapping, Sequence

import torch
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from shardir.dialects.annotations import RNG_STATE
from shardir.dialects.dist.origin import Origin, Phase
from shardir.dialects.dist.state import GivenOp, PersistOp, StateOp
from shardir.dialects.dist.types import Tensor, tensor_type
from shardir.dialects.module import STARTUP
from shardir.frontend.importer.core import dtype_name
from shardir.frontend.importer.importer import Importer, origin_attr
from shardir.frontend.tracing.lazy import materialize
from shardir.frontend.tracing.model_tensors import ModelTensor
from shardir.frontend.tracing.recorder import Traced, value_of
from shardir.frontend.tracing.tape import RecordedCall, Value, needed, with_rewinds
from shardir.frontend.tracing.unread import comes_from_files
from shardir.interop.private.tracing import ordinary
from shardir.support.errors import ShardirError

MAX_EMBEDDED_BYTES = 8 << 20
"""Captured tensors up to this total size are embedded, so the program runs without the model."""


class Startup:
    """Collects the `states` of a program, and the ops of its `@startup` function."""

    def __init__(self, has_state: bool = False) -> None:
        """With `has_state`, an earlier program holds the model's tensors, so none is embedded."""
        self._has_state = has_state
        self.block = Block()
        self.b = Importer(self.block, exact=True)
        self.b.decomposes = False  # another formula could round differently from eager construction
        self.states: dict[str, StateOp] = {}
        self._known: dict[Value, SSAValue] = {}
        self._replayed: set[RecordedCall] = set()
        self._latest_draw: RecordedCall | None = None

    def add_model(self, states: Sequence[ModelTensor], precision: torch.dtype | None) -> None:
        """Adds the model's parameters and buffers."""
        for state in states:
            tensor = Tensor(state.shape, dtype_name(state.dtype(precision)))
            aliases = {"aliases": state.aliases} if state.aliases else {}
            self.declare(state.name, state.role, tensor, None, **aliases)
        # In the order of their draws, each can shrink to a shard before the next is begun.
        for state in sorted(states, key=_time_of_last_draw):
            self.b.origin = origin_attr(Origin(Phase.FORWARD, state.module))
            self.persist(self._first_value(state), state.name)

    def add_captured(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Adds the tensors that the trace read and that are neither parameters nor buffers."""
        are_small = sum(tensor.nbytes for tensor in tensors.values()) <= MAX_EMBEDDED_BYTES
        self.b.origin = origin_attr(Origin())
        for name, tensor in tensors.items():
            self.declare(name, "captured", Tensor(tuple(tensor.shape), dtype_name(tensor.dtype)))
            if are_small and not self._has_state:
                self.persist(self.b.constant(ordinary(tensor)), name)
            else:
                self.persist(self._given(name, tensor), name)

    def add_fill(
        self, name: str, role: str, tensor: Tensor, of: str | None, fill: float
    ) -> StateOp:
        """Adds a state that starts full of `fill`. `of` names the parameter that it serves."""
        state = self.declare(name, role, tensor, of)
        self.b.origin = origin_attr(Origin(Phase.UPDATE, (of or "").rpartition(".")[0]))
        self.persist(self.b.full(tensor, fill), name)
        return state

    def declare(
        self, name: str, role: str, tensor: Tensor, of: str | None = None, **args: object
    ) -> StateOp:
        """Adds a state, whose first value must still be given to `persist`."""
        if name in self.states:
            raise ShardirError(
                f"the name {name!r} is needed for the optimizer's state; rename the model's tensor"
            )
        self.states[name] = StateOp.declare(name, role, tensor_type(*tensor), of, **args)
        return self.states[name]

    def persist(self, value: SSAValue, name: str) -> None:
        """Makes `value` the first value of the state `name`."""
        self.b.insert(PersistOp.of(self.b.cast(value, self.states[name].tensor.dtype), name))

    def function(self) -> FuncOp:
        """Ends `@startup`, and returns it."""
        self.block.add_op(ReturnOp())
        return FuncOp(STARTUP, ((), ()), Region(self.block))

    def _first_value(self, state: ModelTensor) -> SSAValue:
        tensor = state.in_shape
        if comes_from_files(tensor):
            if state.role == "constant":  # which no state dict gives
                return self.b.constant(materialize([tensor])[0])
            return self._given(state.name, tensor)
        if isinstance(tensor, Traced):
            return self._replay(value_of(tensor))
        if state.role != "constant" or self._has_state:
            return self._given(state.name, tensor)
        if state.tensor.is_meta:
            raise ShardirError(
                f"{state.name!r} is on the meta device and has no recorded initializer, and no "
                "state dict holds a non-persistent buffer; build the model under "
                "`with shardir.lazy_init():`"
            )
        return self.b.constant(ordinary(tensor))

    def _given(self, name: str, like: torch.Tensor) -> SSAValue:
        type_ = tensor_type(tuple(like.shape), dtype_name(like.dtype))
        return self.b.insert(GivenOp.of(name, type_)).results[0]

    def _replay(self, value: Value) -> SSAValue:
        """Imports the recorded calls that make `value`, and the draws that came before theirs."""
        calls = needed([value], self._replayed, draws=True)
        for call in with_rewinds(calls, self._latest_draw):
            self.b.splice([call], self._known)
            self._replayed.add(call)
            if call.after is not None:
                self._latest_draw = call
            if isinstance(
                call.after, bytes
            ):  # no recorded draw leads to this state of the generator
                RNG_STATE.set(self.b.draws[-1], call.after.hex())
        return self.b.find(value, self._known)


def _time_of_last_draw(state: ModelTensor) -> int:
    return value_of(state.tensor).last_draw if isinstance(state.tensor, Traced) else -1
