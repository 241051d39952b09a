"""Refusing to run a call op by op under an option that only a compiled program can honour."""

from shardir.options.definitions import OPTIONS, Options
from shardir.options.kinds import CountsByModule
from shardir.support.errors import ShardirError

_MET_OP_BY_OP = frozenset(
    {"plan", "inputs", "precision", "zero", "zero_group", "rng", "dynamic", "cluster", "time_limit"}
)
"""The options that hold op by op too. Any other, and so any new one, needs a program.

The first five are applied, and random numbers are one device's. The rest only guide compiling.
"""


def needing_a_program(options: Options, backend: str) -> str:
    """Returns the options that only a program can honour, as in "tiles= and backend=", or ""."""
    given = [name for name, value in options.given().items() if not _is_off(name, value)]
    names = [name for name in given if name not in _MET_OP_BY_OP]
    if backend != "eager":
        names.append("backend")
    return " and ".join(f"{name}=" for name in names)


def require_no_program(options: Options, backend: str, reason: ShardirError) -> None:
    """Raises if a call that has no program, for this `reason`, would have to drop an option."""
    if names := needing_a_program(options, backend):
        raise ShardirError(
            f"this call would have to run op by op, where {names} cannot be honoured. "
            f"Leave out {names}, or mend what keeps it from being compiled: {reason.message}",
            reason.where,
        )


def _is_off(name: str, value: object) -> bool:
    """Returns whether an option asks for nothing, as `tiles=1` and `recompute=[]` do."""
    if isinstance(OPTIONS[name].kind, CountsByModule) and isinstance(value, dict):
        return all(count == 1 for count in value.values())
    return not value or (name == "microbatches" and value == 1)
