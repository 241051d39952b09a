"""Refusing to run a call op by op under an option that only a compiled program can honour."""

from fnmatch import fnmatchcase

from shardir.options.definitions import OPTIONS, Options
from shardir.options.kinds import CountsByModule
from shardir.support.errors import ShardirError

_MET_OP_BY_OP = frozenset(
    {"plan", "inputs", "precision", "zero", "zero_group", "rng", "dynamic", "cluster", "time_limit"}
)
"""The options that hold op by op too. Any other, and so any new one, needs a program.

The first five are applied, and random numbers are one device's. The rest only guide compiling.
"""


_MET_BY_PARTS = frozenset(
    {
        *("sequence_parallel", "context_parallel", "master_grad", "recompute", "tiles"),
        *("offload", "memory_limit", "passes", "backend"),
    }
)
"""The options that hold in a call whose parts are compiled. The others need the whole model's."""


def needing_a_program(options: Options, backend: str, has_parts: bool = False) -> str:
    """Returns the options that only a program can honour, as in "tiles= and backend=", or ""."""
    given = [name for name, value in options.given().items() if not _is_off(name, value)]
    names = [name for name in given if name not in _MET_OP_BY_OP]
    if backend != "eager":
        names.append("backend")
    return " and ".join(f"{name}=" for name in names if not (has_parts and name in _MET_BY_PARTS))


def require_no_program(
    options: Options, backend: str, reason: ShardirError, has_parts: bool = False
) -> None:
    """Raises if a call that has no program, for this `reason`, would have to drop an option."""
    if names := needing_a_program(options, backend, has_parts):
        raise ShardirError(
            f"this call would have to run op by op, where {names} cannot be honoured. "
            f"Leave out {names}, or mend what keeps it from being compiled: {reason.message}",
            reason.where,
        )


def require_not_named(options: Options, module: str, reason: ShardirError) -> None:
    """Raises if `recompute` or `tiles` names a module that runs as Python, for this `reason`."""
    tiled = (glob for glob, count in (options.tiles or {}).items() if count > 1 and glob != "*")
    for name, globs in (("recompute", options.recomputed_modules), ("tiles", tiled)):
        if module and any(fnmatchcase(module, glob) for glob in globs):
            raise ShardirError(
                f"{module} would have to run op by op, where {name}= cannot be honoured. Name its "
                f"submodules instead, or mend what keeps it from being compiled: {reason.message}",
                reason.where,
            )


def _is_off(name: str, value: object) -> bool:
    """Returns whether an option asks for nothing, as `tiles=1` and `recompute=[]` do."""
    if isinstance(OPTIONS[name].kind, CountsByModule) and isinstance(value, dict):
        return all(count == 1 for count in value.values())
    return not value or (name == "microbatches" and value == 1)
