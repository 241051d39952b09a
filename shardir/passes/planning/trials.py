"""Costing one candidate plan, by running the rest of the pipeline on a copy of the program."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.types import set_type, with_layout
from shardir.dialects.module import (
    functions_of,
    mesh_of,
    refresh_signature,
    replace_mesh,
    states_of,
)
from shardir.dialects.settings import update_options
from shardir.passes.budget.fitting import Fitter, passes_after_fitting
from shardir.passes.cost import estimate, room_of
from shardir.passes.driver import run_passes
from shardir.passes.pipeline import Pipeline
from shardir.passes.planning.variables import Variable


class Proposal(NamedTuple):
    """Layouts for some of the free variables, on a mesh whose axes may have been split for them."""

    mesh: Mesh
    layouts: dict[Variable, Layout]
    why: str
    """The reason that the report shows."""

    @property
    def splits(self) -> dict[Variable, Layout]:
        """The layouts that split something. Proposals with equal ones are the same plan."""
        return {name: layout for name, layout in self.layouts.items() if layout.split_axes}

    def apply(self, module: ModuleOp) -> None:
        if self.mesh != mesh_of(module):
            replace_mesh(module, self.mesh)
        states = states_of(module)
        functions = functions_of(module)
        for variable, layout in self.layouts.items():
            if isinstance(variable, str):
                state = states[variable]
                state.type = with_layout(state.type, layout)
                state.why = self.why
            else:
                function_name, position = variable
                argument = functions[function_name].args[position]
                set_type(argument, with_layout(argument, layout))
                refresh_signature(functions[function_name])


class TrialOptions(NamedTuple):
    """The options that are chosen with the layouts. None leaves one as the user gave it."""

    zero: int
    microbatches: int | None = None
    zero_group: int | None = None


@dataclass(frozen=True, eq=False)
class Trial:
    """A candidate that has been compiled, with its step's predicted time and peak memory.

    The plain figures are without the tiles and the recomputation that `fit-memory` would add.
    `seconds` and `bytes` are with them, and are only a quick guess until the trial is `fitted`.
    """

    proposal: Proposal
    options: TrialOptions
    microbatches: int
    """Fewer than the options say, if the rows do not last."""
    plain_seconds: float
    plain_bytes: int
    seconds: float
    bytes: float
    fitter: Fitter | None = None
    """Present for as long as `seconds` and `bytes` are a guess."""

    def score(self, room: float) -> tuple[float, float]:
        """Returns a key by which the least trial is the fastest that fits, or else the smallest."""
        return max(self.bytes, room), self.seconds

    def fitted(self, room: int) -> Trial:
        """Returns the trial with the figures of a real `fit-memory`, which takes some compiles."""
        if self.fitter is None:
            return self
        found = self.fitter.fit(room)
        return replace(self, seconds=found.seconds, bytes=found.bytes, fitter=None)


def compile_trial(
    original: ModuleOp, proposal: Proposal, options: TrialOptions, pipeline: Pipeline
) -> Trial:
    """Compiles a copy of `original` under a candidate plan, and estimates it."""
    module = original.clone()
    proposal.apply(module)
    all_options = update_options(module, **options._asdict())
    run_passes(module, pipeline.after("plan").before("fit-memory"))
    candidate = proposal, options, mesh_of(module).size_for(AxisRole.MICROBATCH)
    if all_options.memory_limit is None and not all_options.drops_tensors:
        run_passes(module, passes_after_fitting(pipeline))
        cost = estimate(module)
        plain = cost.seconds, cost.peak_bytes
        return Trial(*candidate, *plain, *plain)
    room = room_of(module)
    fitter = Fitter(module, pipeline)
    plain = fitter.plain.seconds, fitter.plain.bytes
    if fitter.plain.bytes <= room:
        return Trial(*candidate, *plain, *plain)
    return Trial(*candidate, *plain, *fitter.predict(room), fitter)
