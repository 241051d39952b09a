"""The memory of an optimizer that the user's own loop runs, outside the program."""

from collections.abc import Container
from typing import NamedTuple, Self

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.blocks.repetition import state_counts
from shardir.dialects.convention import ADAM_MOMENTS, convention_of
from shardir.dialects.dist.mesh import Coords
from shardir.dialects.dist.types import ITEM_SIZES
from shardir.dialects.module import states_of
from shardir.dialects.offload import offloaded
from shardir.passes.sharding.zero import zero_axes, zero_layout


class OutsideUpdate(NamedTuple):
    """One rank's bytes. The optimizer is taken to have at least Adam's two moments, in at least fp32."""

    moments: int = 0
    fetched: int = 0
    """What is on the device only while the largest parameter is updated, and else on the host."""

    @classmethod
    def of(cls, module: ModuleOp, coords: Coords) -> Self:
        """Returns the bytes for all the parameters whose gradients a program returns."""
        convention = convention_of(module)
        states = states_of(module)
        counts = state_counts(module)
        masters = {state.of for state in states.values() if state.role == "master"}
        kinds = offloaded(module)
        moments = ADAM_MOMENTS + convention.more_moments
        total = fetched = 0
        for name in filter(states.__contains__, convention.gradients):
            _, dtype, layout = states[name].tensor
            if layout and layout.holds(coords):
                elements = zero_layout(layout, zero_axes(module)).largest_shard
                own = cls.of_parameter(elements, ITEM_SIZES[dtype], moments, name in masters, kinds)
                total += own.moments * counts[name]
                fetched = max(fetched, own.fetched)
        return cls(total, fetched)

    @classmethod
    def of_parameter(
        cls, elements: int, itemsize: int, moments: int, has_master: bool, kinds: Container[str]
    ) -> Self:
        """Returns the bytes for the `elements` that a rank updates, if `kinds` are offloaded."""
        wide = max(itemsize, 4) * elements
        with_gradient = (moments + 1 + has_master) * wide if "optimizer" in kinds else 0
        weight = itemsize * elements if "weights" in kinds else 0
        return cls(moments * wide, with_gradient + weight)
