"""The one loop that runs passes. `PassManager`, `auto-parallel` and the planner's trial compiles all go through it."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.collector import no_collection
from shardir.dialects.context import make_context

BeforePass = Callable[[ModulePass, ModuleOp], None]
AfterPass = Callable[[ModulePass, ModuleOp, float], None]
"""Also gets the seconds that the pass took."""


class PassGroup(ModulePass):
    """A pass that stands for a list of others. Hooks see each member, and not the group."""

    @abstractmethod
    def expand(self, module: ModuleOp) -> Iterable[ModulePass]:
        """Called when the group's turn has come, so it may read and configure the module."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        run_passes(op, [self])


@no_collection()
def run_passes(
    module: ModuleOp,
    passes: Iterable[ModulePass],
    *,
    before: Sequence[BeforePass] = (),
    after: Sequence[AfterPass] = (),
) -> None:
    """Rewrites `module` in place, and calls the hooks around each pass."""
    context = make_context()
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
