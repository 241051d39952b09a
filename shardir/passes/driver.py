"""The one loop that runs passes.

`PassManager`, `auto-parallel` and the planner's trial compiles all go through it.
"""

import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.context import make_context
from shardir.dialects.pending import pending_passes, require_none_pending, set_pending_passes
from shardir.passes.adding import Known, looked_up
from shardir.passes.checking import PassChecker
from shardir.passes.inlining.calls import inline_blocks
from shardir.passes.pipeline import Entry, Pipeline, Point
from shardir.passes.searching.decisions import remembering
from shardir.passes.searching.effort import give_up_if_late
from shardir.passes.spec import name_of
from shardir.support.collector import no_collection
from shardir.support.errors import ShardirError

BeforePass = Callable[[ModulePass, ModuleOp], None]
AfterPass = Callable[[ModulePass, ModuleOp, float], None]
"""Also gets the seconds that the pass took."""

_NOTE = "raised in the pass "

_TAKE_BLOCK_FUNCTIONS = (
    "inline",
    "outline-blocks",
    "pin-plan",
    "fold-stacks",
    "cse",
    "dce",
    "dead-code",
)
"""The passes that see a layer's function as it is. For any other, the calls are inlined first."""


class PassGroup(ModulePass):
    """A pass that stands for a list of others. Hooks see each member, and not the group."""

    @abstractmethod
    def expand(self, module: ModuleOp) -> Iterable[Entry]:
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
@remembering()
def run_passes(
    module: ModuleOp,
    passes: Iterable[Entry],
    *,
    pipeline: Pipeline | None = None,
    before: Sequence[BeforePass] = (),
    after: Sequence[AfterPass] = (),
    checker: PassChecker | None = None,
    known: Known | None = None,
) -> None:
    """Rewrites `module` in place, and calls the hooks around each pass.

    `pipeline` is what `pipeline_of` gives the passes. `known` has the passes that the module may
    name for its points.
    """
    context = context_for(pipeline)
    checker = checker or PassChecker()
    for pass_, point, is_pending in _expanded(passes, module, known or {}):
        give_up_if_late()
        if not is_users(pass_):
            prepare_for(pass_.name, module)
        for hook in before:
            hook(pass_, module)
        if is_pending:
            set_pending_passes(module, pending_passes(module)[1:])
        with checker.around(pass_, module, point), _named_on_failure(pass_):
            start = time.perf_counter()
            pass_.apply(context, module)
            seconds = time.perf_counter() - start
        for hook in after:
            hook(pass_, module, seconds)


def prepare_for(name: str, module: ModuleOp) -> None:
    """Inlines the block functions if the built-in pass of this name needs the step in one piece.

    In the whole pipeline, `fold-stacks` has done so by then.
    """
    if name not in _TAKE_BLOCK_FUNCTIONS:
        inline_blocks(module)


def failed_passes(error: BaseException) -> list[str]:
    """Returns the names of the passes that `error` has come out of, the innermost first."""
    notes = getattr(error, "__notes__", ())
    return [note.removeprefix(_NOTE) for note in notes if note.startswith(_NOTE)]


def other_notes(error: BaseException) -> list[str]:
    """Returns the notes on `error`, without those that name a pass."""
    return [note for note in getattr(error, "__notes__", ()) if not note.startswith(_NOTE)]


def is_users(pass_: ModulePass) -> bool:
    """Returns whether a pass is defined outside shardir."""
    return not type(pass_).__module__.startswith("shardir.")


class _Turn(NamedTuple):
    """The next pass to run, with the point that it was added at, if any."""

    pass_: ModulePass
    point: Point | None = None
    is_pending: bool = False
    """Whether it is the first of the module's own pending passes."""


def _expanded(passes: Iterable[Entry], module: ModuleOp, known: Known) -> Iterator[_Turn]:
    for entry in passes.entries if isinstance(passes, Pipeline) else passes:
        if pending := pending_passes(module):  # before a pass can make copies to try them on
            set_pending_passes(module, looked_up(pending, known))
        if isinstance(entry, PassGroup):
            yield from _expanded(entry.expand(module), module, known)
        elif isinstance(entry, Point):
            yield from _added_at(entry, module)
        else:
            yield _Turn(entry)


def _added_at(point: Point, module: ModuleOp) -> Iterator[_Turn]:
    require_none_pending(module, before=point.name)
    for pass_ in point.passes:
        yield _Turn(pass_, point)
    for pending in pending_passes(module):
        if pending.point == point.name and pending.found is not None:
            yield _Turn(pending.found, point, is_pending=True)


@contextmanager
def _named_on_failure(pass_: ModulePass) -> Generator[None]:
    """Has an exception name the pass that raised it. It keeps its type and its traceback."""
    try:
        yield
    except ShardirError as error:
        if is_users(pass_):  # a built-in pass says what is wrong with the program
            error.extend(f" (in the pass {name_of(pass_)})")
        raise
    except Exception as error:
        error.add_note(_NOTE + name_of(pass_))
        raise
