"""The axes of a mesh, and the roles that their names give them."""

from enum import Enum, auto
from functools import cache
from typing import NamedTuple


class AxisRole(Enum):
    """What the compiler does with an axis. Passes ask for a role, and never for a name."""

    DATA = auto()
    """Splits the examples of the batch, which are dim 0 of the inputs."""
    CONTEXT = auto()
    """Splits the sequence, which is dim 1 of the inputs."""
    MICROBATCH = auto()
    """Splits a rank's examples into microbatches. These run one after another, so the axis holds no processes."""
    ZERO = auto()
    """ZeRO shards optimizer state, gradients and parameters over it."""
    EXPERT = auto()
    """Splits stacked expert weights, and tokens travel along it to their experts."""
    TENSOR = auto()
    """Plan styles split weights over it, and sequence parallelism the activations between them."""
    PIPELINE = auto()
    """Holds the pipeline stages."""


MICROBATCH_AXIS = "mb"

AXIS_ROLES: dict[str, frozenset[AxisRole]] = {
    "dp": frozenset({AxisRole.DATA, AxisRole.ZERO}),
    "ep": frozenset({AxisRole.DATA, AxisRole.ZERO, AxisRole.EXPERT}),
    "cp": frozenset({AxisRole.CONTEXT}),
    "tp": frozenset({AxisRole.TENSOR}),
    "pp": frozenset({AxisRole.PIPELINE}),
    MICROBATCH_AXIS: frozenset({AxisRole.MICROBATCH}),
}
"""An axis may have several roles, and a role several axes. Any other name has none, and serves explicit layouts."""

RESERVED_AXES = (MICROBATCH_AXIS,)
"""Names that a user's mesh cannot have."""

_SPLIT_THE_BATCH = frozenset({AxisRole.DATA, AxisRole.CONTEXT, AxisRole.MICROBATCH})


class Axis(NamedTuple):
    """An axis of a mesh, or a part such as `tp.0` of one that was split. A part has the roles of its axis."""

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
        """Whether the axis splits the inputs. Propagation keeps such an axis on activations, and off state."""
        return _splits_batch(self.name)


def axis_name(role: AxisRole) -> str:
    """The usual axis for a role, for messages and hints."""
    return next(name for name, roles in AXIS_ROLES.items() if role in roles)


@cache
def _splits_batch(name: str) -> bool:
    return not _SPLIT_THE_BATCH.isdisjoint(_roles(name))


@cache
def _roles(name: str) -> frozenset[AxisRole]:
    return AXIS_ROLES.get(name.partition(".")[0], frozenset())
