"""A lower bound on a step's memory that takes no compile: the bytes of its state."""

import math

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.blocks.repetition import stack_of_state
from shardir.dialects.blocks.stacks import stacks_of
from shardir.dialects.convention import ADAM_MOMENTS, convention_of
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.state import StateOp
from shardir.dialects.dist.types import ITEM_SIZES, open_layout_of
from shardir.dialects.module import states_of
from shardir.dialects.offload import lies_on_host, offloaded
from shardir.passes.sharding.experts import stacked_experts
from shardir.passes.training.dtypes import LOW_PRECISION

_FP32_BYTES = ITEM_SIZES["f32"]


class StateFootprint:
    """The bytes of a program's parameters and of their optimizer's state, over all ranks.

    It reads a program from before `master-weights`, and counts the masters that this will add.
    """

    def __init__(self, module: ModuleOp) -> None:
        self._states = states_of(module)
        self._offloaded = offloaded(module)
        self._stacks = stacks_of(module)
        self._convention = convention_of(module)
        self._experts = stacked_experts(module)
        self._returned = set(self._convention.gradients)
        self._trained = self._returned.union(*self._convention.groups)
        self._mastered = {state.of for state in self._states.values() if state.role == "master"}

    def least_bytes(self, mesh: Mesh, zero: int) -> float:
        """Returns what the fullest rank holds at least, however the plan splits the parameters."""
        total = 0.0
        for state in self._states.values():
            if state.role in ("parameter", "master", "moment"):
                copies = self._copies_without_zero(state, mesh)
                is_split = zero >= (3 if state.role == "parameter" else 1)
                if not lies_on_host(state.role, self._offloaded):
                    total += self._bytes(state) * (1 if is_split else copies)
                if not lies_on_host("moment", self._offloaded):
                    total += self._undeclared_bytes(state) * (1 if zero else copies)
        return total / mesh.size

    def gradient_bytes(self, *, of_experts: bool) -> int:
        """Returns the bytes of the gradients of the stacks of experts, or else of all the rest."""
        names = self._trained & self._states.keys()
        chosen = (name for name in names if (name in self._experts) == of_experts)
        return sum(self._bytes(self._states[name]) for name in chosen)

    def _copies_without_zero(self, state: StateOp, mesh: Mesh) -> int:
        parameter = self._states.get(state.of or state.symbol, state)
        if parameter.tensor.layout or parameter.hint or open_layout_of(parameter.type):
            return 1  # what the user wrote may split it over the data ranks
        by_expert = mesh.size_for(AxisRole.EXPERT) if parameter.symbol in self._experts else 1
        return mesh.size_for(AxisRole.ZERO) // by_expert

    def _undeclared_bytes(self, state: StateOp) -> int:
        """Returns the bytes of a parameter's master to come, and of its moments outside."""
        name = state.symbol
        is_narrow = state.tensor.dtype in LOW_PRECISION and name not in self._mastered
        masters = 1 if is_narrow and name in self._trained else 0
        moments = ADAM_MOMENTS + self._convention.more_moments if name in self._returned else 0
        return _FP32_BYTES * (masters + moments) * self._elements(state)

    def _bytes(self, state: StateOp) -> int:
        return self._elements(state) * ITEM_SIZES[state.tensor.dtype]

    def _elements(self, state: StateOp) -> int:
        """Returns the elements of a state, in all the layers that it stands for."""
        stack = stack_of_state(self._stacks, state.symbol)
        return math.prod(state.tensor.shape) * (stack.count if stack else 1)
