"""The built-in passes by name, for the text of a pipeline and for the command line."""

from xdsl.passes import ModulePass

from shardir.passes.added_passes import AddedPasses
from shardir.passes.auto_parallel import AutoParallel
from shardir.passes.dead_code import DeadCode
from shardir.passes.from_xdsl import Cse, Dce
from shardir.passes.fusion.fuse import Fuse
from shardir.passes.localizing.localize import Localize
from shardir.passes.order import WITH_SKIPPING
from shardir.passes.pinning.pin_plan import PinPlan
from shardir.passes.pinning.pin_state import PinState

IN_PIPELINE: tuple[type[ModulePass], ...] = tuple(type(pass_) for pass_ in WITH_SKIPPING)
_OTHERS = (Localize, Fuse, DeadCode, Cse, Dce, PinPlan, PinState, AddedPasses)

PASSES: dict[str, type[ModulePass]] = {
    pass_.name: pass_ for pass_ in (AutoParallel, *IN_PIPELINE, *_OTHERS)
}
