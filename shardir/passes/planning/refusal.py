"""The error for a memory limit that no plan meets, with the changes that could lower this program's peak."""

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.module import mesh_of, states_of
from shardir.dialects.settings import options_of
from shardir.errors import ShardirError
from shardir.option_kinds import AUTO
from shardir.passes.planning.choosing import most_rows
from shardir.passes.planning.search import Search, Trial, free_axes

_LARGE_SHARE = 0.2


def refusal(module: ModuleOp, search: Search, least: Trial) -> ShardirError:
    return ShardirError(
        f"no plan fits memory_limit={options_of(module).memory_limit:,} bytes: the least possible is "
        f"{int(least.bytes):,} bytes a device, with zero={least.settings.zero}. "
        f"What would help: {', '.join(_remedies(module, search, least))}"
    )


def _remedies(module: ModuleOp, search: Search, least: Trial) -> list[str]:
    mesh, options, states = mesh_of(module), options_of(module), states_of(module).values()
    trains = any(state.role != "parameter" for state in states)
    captured = sum(state.tensor.bytes for state in states if state.role == "captured")
    applies = {
        f"making a teacher part of the model (every device holds {captured:,} bytes from outside it)": (
            captured > _LARGE_SHARE * least.bytes
        ),
        "plan='auto'": not search.axes and bool(free_axes(module)),
        "leaving zero unset and starting with the largest batch (the first program fixes the stage)": (
            options.zero in (0, 1, 2) and mesh.size_for(AxisRole.ZERO) > 1
        ),
        "precision='bf16'": trains and not options.precision,
        "leaving recompute unset": trains and not options.drops_tensors,
        "leaving tiles unset": not options.chooses_tiles,
        "sequence_parallel": mesh.size_for(AxisRole.TENSOR) > 1 and not options.sequence_parallel,
        "microbatches='auto'": trains and options.microbatches != AUTO and most_rows(module) > 1,
        "a smaller batch": True,
        "more devices": True,
    }
    return [remedy for remedy, helps in applies.items() if helps]
