"""Costing one candidate plan, by running the rest of the pipeline on a copy of the program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.axes import Axis, AxisRole
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.notation import parse_layout
from shardir.dialects.dist.types import set_type, tensor_of, with_layout
from shardir.dialects.module import (
    functions_of,
    mesh_of,
    refresh_signature,
    replace_mesh,
    states_of,
)
from shardir.dialects.settings import update_options
from shardir.options.definitions import Options
from shardir.passes.budget.fit_memory import decide_fit
from shardir.passes.budget.fitting import Fitter, passes_after_fitting
from shardir.passes.cost import estimate, room_of
from shardir.passes.driver import run_passes
from shardir.passes.pipeline import Pipeline
from shardir.passes.planning.variables import Variable

_MARGIN = 1.02
"""Figures that are within this factor of each other count as equal."""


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

    def as_data(self) -> dict[str, Any]:
        """Returns the proposal as JSON can hold it."""
        layouts = [(variable, str(layout)) for variable, layout in self.layouts.items()]
        return {"axes": self.mesh.axes, "layouts": layouts, "why": self.why}

    @staticmethod
    def from_data(data: Mapping[str, Any], module: ModuleOp) -> Proposal:
        """Returns the proposal for `module` that `as_data` has given."""
        mesh = mesh_of(module).with_axes(Axis(*axis) for axis in data["axes"])
        states = states_of(module)
        functions = functions_of(module)
        parse = cache(parse_layout)
        layouts: dict[Variable, Layout] = {}
        for variable, text in data["layouts"]:
            if isinstance(variable, str):
                layouts[variable] = parse(text, mesh, states[variable].tensor.shape)
            else:
                name, position = variable
                shape = tensor_of(functions[name].args[position]).shape
                layouts[name, position] = parse(text, mesh, shape)
        return Proposal(mesh, layouts, data["why"])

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

    def apply(self, module: ModuleOp) -> Options:
        """Stores the options in `module`, and returns all of its options."""
        return update_options(module, **self._asdict() | {"zero": self.zero or None})

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items() if value)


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
    """Present under a limit, until the trial is `fitted`."""

    def score(self, room: float) -> tuple[float, float]:
        """Returns a key by which the least trial is the fastest that fits, or else the smallest."""
        return max(self.bytes, room), self.seconds

    def beats(self, other: Trial) -> bool:
        """Returns whether this is clearly faster than `other`, with savings too, and about as small."""
        is_faster = _MARGIN * self.plain_seconds < other.plain_seconds
        is_as_small = self.plain_bytes <= _MARGIN * other.plain_bytes
        return is_faster and is_as_small and self.seconds < other.seconds

    def fitted(self, pipeline: Pipeline) -> Trial:
        """Returns the trial with the figures of a real `fit-memory`, which takes some compiles."""
        if self.fitter is None:
            return self
        found = decide_fit(self.fitter, pipeline)
        return replace(self, seconds=found["seconds"], bytes=found["bytes"], fitter=None)


def compile_trial(
    original: ModuleOp, proposal: Proposal, options: TrialOptions, pipeline: Pipeline
) -> Trial:
    """Compiles a copy of `original` under a candidate plan, and estimates it."""
    module = original.clone()
    proposal.apply(module)
    all_options = options.apply(module)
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
    predicted = plain if fitter.plain.bytes <= room else fitter.predict(room)
    return Trial(*candidate, *plain, *predicted, fitter)
