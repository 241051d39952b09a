"""The one loop that runs passes.

`PassManager`, `auto-parallel` and the planner's trial compiles all go through it.
"""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.context import make_context
from shardir.passes.pipeline import Pipeline
from shardir.support.collector import no_collection
from shardir.support.errors import ShardirError

BeforePass = Callable[[ModulePass, ModuleOp], None]
AfterPass = Callable[[ModulePass, ModuleOp, float], None]
"""Also gets the seconds that the pass took."""


class PassGroup(ModulePass):
    """A pass that stands for a list of others. Hooks see each member, and not the group."""

    @abstractmethod
    def expand(self, module: ModuleOp) -> Iterable[ModulePass]:
        """Returns the members.

        It runs when the group's turn comes, so it may configure the module.
        """


@dataclass
class PipelineContext(Context):
    """xDSL's context, which also tells a pass the pipeline that it is part of."""

    pipeline: Pipeline | None = None


def context_for(pipeline: Pipeline | None) -> PipelineContext:
    """Returns a context with shardir's dialects, for passes that run as a part of `pipeline`."""
    return PipelineContext(**vars(make_context()), pipeline=pipeline)


def pipeline_of(context: Context) -> Pipeline:
    """Returns the pipeline that is running, for a pass that compiles copies to compare choices."""
    if not isinstance(context, PipelineContext) or context.pipeline is None:
        raise ShardirError("this pass tries out later ones, so run it with shardir.PassManager")
    return context.pipeline.whole


@no_collection()
def run_passes(
    module: ModuleOp,
    passes: Iterable[ModulePass],
    *,
    pipeline: Pipeline | None = None,
    before: Sequence[BeforePass] = (),
    after: Sequence[AfterPass] = (),
) -> None:
    """Rewrites `module` in place, and calls the hooks around each pass.

    `pipeline` is what `pipeline_of` gives the passes.
    """
    context = context_for(pipeline)
    for pass_ in _expanded(passes, module):
        for hook in before:
            hook(pass_, module)
        start = time.perf_counter()
        pass_.apply(context, module)
        seconds = time.perf_counter() - start
        for hook in after:
            hook(pass_, module, seconds)


def _expanded(passes: Iterable[ModulePass], module: ModuleOp) -> Iterator[ModulePass]:
    for pass_ in passes:
        if isinstance(pass_, PassGroup):
            yield from _expanded(pass_.expand(module), module)
        else:
            yield pass_
