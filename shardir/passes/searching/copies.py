"""The copy of a program that a search compiles its candidates from."""

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.module import STARTUP, functions_of
from shardir.dialects.pending import pending_passes
from shardir.passes.pipeline import Pipeline, Point


def copy_for_trials(module: ModuleOp, pipeline: Pipeline) -> ModuleOp:
    """Returns a copy without @startup, which the cost of a step does not depend on.

    If passes have been added, the copy is whole, since the verifier runs after each of those.
    """
    points = (entry for entry in pipeline.entries if isinstance(entry, Point))
    if pending_passes(module) or any(point.passes for point in points):
        return module.clone()
    startup = functions_of(module).get(STARTUP)
    return ModuleOp([op.clone() for op in module.ops if op is not startup], dict(module.attributes))
