"""The axes of a mesh, and the roles that their names give them."""

from functools import cache
from typing import NamedTuple

from shardir.options.axis_role import AxisRole as AxisRole

MICROBATCH_AXIS = "mb"
"""The name of the axis that counts microbatches, and holds no processes."""

AXIS_ROLES: dict[str, frozenset[AxisRole]] = {
    "dp": frozenset({AxisRole.DATA, AxisRole.ZERO}),
    "ep": frozenset({AxisRole.DATA, AxisRole.ZERO, AxisRole.EXPERT}),
    "cp": frozenset({AxisRole.CONTEXT, AxisRole.ZERO}),
    "tp": frozenset({AxisRole.TENSOR}),
    "pp": frozenset({AxisRole.PIPELINE}),
    MICROBATCH_AXIS: frozenset({AxisRole.MICROBATCH}),
}
"""The roles of each axis, by its name.

An axis may have several roles, and a role several axes. Any other name has no role, and serves only
layouts that are written out.
"""

RESERVED_AXES = (MICROBATCH_AXIS,)
"""Names that a user's mesh cannot have."""

_SPLIT_THE_BATCH = frozenset({AxisRole.DATA, AxisRole.CONTEXT, AxisRole.MICROBATCH})


class Axis(NamedTuple):
    """An axis of a mesh, or a part such as `tp.0` of one that was split.

    A part has the roles of its axis.
    """

    name: str
    size: int

    @property
    def base_name(self) -> str:
        """`tp` for both `tp` and `tp.0`."""
        return self.name.partition(".")[0]

    def has_role(self, role: AxisRole) -> bool:
        return role in _roles(self.name)

    @property
    def is_microbatch(self) -> bool:
        return self.name == MICROBATCH_AXIS

    @property
    def splits_batch(self) -> bool:
        """Whether the axis splits the inputs.

        Propagation keeps it on activations, and off state.
        """
        return _splits_batch(self.name)


def axis_name(role: AxisRole) -> str:
    """Returns the usual axis for a role, for messages and hints."""
    return next(name for name, roles in AXIS_ROLES.items() if role in roles)


@cache
def _splits_batch(name: str) -> bool:
    return not _SPLIT_THE_BATCH.isdisjoint(_roles(name))


@cache
def _roles(name: str) -> frozenset[AxisRole]:
    return AXIS_ROLES.get(name.partition(".")[0], frozenset())
