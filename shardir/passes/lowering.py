"""The passes that turn a program with its reshards into the one that runs. `fit-memory` runs them to check a choice."""

from xdsl.passes import ModulePass

from shardir.passes.overlapping.overlap import Overlap
from shardir.passes.pipelining.pipeline import Pipeline
from shardir.passes.resharding.lower_reshard import LowerReshard
from shardir.passes.resharding.startup_reshard import StartupReshard
from shardir.passes.training.keep_unreduced import KeepUnreduced

LOWERING: tuple[type[ModulePass], ...] = (
    Pipeline,  # needs the reshards between stages, to cut there
    KeepUnreduced,  # after pipeline, which has summed over the microbatches
    StartupReshard,  # once no pass changes a state's layout any more
    LowerReshard,
    Overlap,
)
