"""The error for a memory limit that no plan meets, with what could lower this program's peak."""

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.module import mesh_of, states_of
from shardir.dialects.settings import options_of
from shardir.options.kinds import AUTO
from shardir.passes.planning.choosing import most_rows
from shardir.passes.planning.search import PlanSearch
from shardir.passes.planning.trials import Trial
from shardir.passes.planning.variables import free_axes
from shardir.support.errors import MemoryLimitError

_LARGE_SHARE = 0.2
"""Tensors from outside the model are worth a mention once they are this share of the peak."""


def refusal(search: PlanSearch, least: Trial) -> MemoryLimitError:
    """Returns the error to raise when even `least`, the smallest candidate, does not fit."""
    limit = options_of(search.module).memory_limit
    return MemoryLimitError(
        f"no plan fits memory_limit={limit:,} bytes: the least possible is "
        f"{int(least.bytes):,} bytes a device, with zero={least.options.zero}. "
        f"What would help: {', '.join(_remedies(search, least))}"
    )


def _remedies(search: PlanSearch, least: Trial) -> list[str]:
    module = search.module
    mesh = mesh_of(module)
    options = options_of(module)
    states = states_of(module).values()
    trains = any(state.role != "parameter" for state in states)
    captured = sum(state.tensor.bytes for state in states if state.role == "captured")
    adopt_teacher = (
        "making a teacher part of the model "
        f"(every device holds {captured:,} bytes from outside it)"
    )
    raise_zero = (
        "leaving zero unset and starting with the largest batch (the first program fixes the stage)"
    )
    applies = {
        adopt_teacher: captured > _LARGE_SHARE * least.bytes,
        "plan='auto'": not search.axes and bool(free_axes(module)),
        raise_zero: options.zero in (0, 1, 2) and mesh.size_for(AxisRole.ZERO) > 1,
        "precision='bf16'": trains and not options.precision,
        "leaving recompute unset": trains and not options.drops_tensors,
        "leaving tiles unset": not options.chooses_tiles,
        "sequence_parallel": mesh.size_for(AxisRole.TENSOR) > 1 and not options.sequence_parallel,
        "microbatches='auto'": trains and options.microbatches != AUTO and most_rows(module) > 1,
        "leaving offload unset on a GPU": options.offload is not None and len(options.offload) < 3,
        "a smaller batch": True,
        "more devices": True,
    }
    return [remedy for remedy, helps in applies.items() if helps]
