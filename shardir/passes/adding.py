"""Turning what a user gives as passes into pass objects, and adding those to a program's compile."""

from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.pending import PendingPass, pending_passes, set_pending_passes
from shardir.options.added_passes import PassItem, check_item
from shardir.passes.spec import NO_TEXT, name_of, parse_passes, text_of
from shardir.support.errors import ShardirError

Known = Mapping[str, type[ModulePass]]

_AT_NO_POINT = ("auto-parallel", "added-passes", "localize")
"""Passes after which the rest of the pipeline could not go on."""


def passes_of(item: object, known: Known) -> list[ModulePass]:
    """Returns the passes that a pass, its class or the text of a pipeline stands for."""
    item = check_item(item)
    if isinstance(item, str):
        return parse_passes(item, known)
    if isinstance(item, type):
        # The parser says so if the class needs an option.
        return parse_passes("pass", {"pass": item})
    return [item]


def add_passes(module: ModuleOp, by_point: Mapping[str, Sequence[PassItem]] | None) -> None:
    """Has `module` compiled with more passes, which run after any that it has at their points."""
    set_pending_passes(module, [*pending_passes(module), *as_pending(by_point)])


def as_pending(by_point: Mapping[str, Sequence[PassItem]] | None) -> list[PendingPass]:
    """Returns the value of `passes=` as a module holds it. Text is not looked up yet."""
    pending = []
    for point, items in (by_point or {}).items():
        for item in items:
            if isinstance(item, str):
                pending.append(PendingPass(point, item))
            else:
                pending += [_found(point, pass_) for pass_ in passes_of(item, {})]
    return pending


def looked_up(passes: Sequence[PendingPass], known: Known) -> list[PendingPass]:
    """Returns the passes with each one that is only text replaced by those that it names."""
    complete = []
    for pending in passes:
        if pending.found is not None:
            complete.append(pending)
        elif pending.text.endswith(NO_TEXT):
            raise ShardirError(
                f"the program is to be compiled with the pass {pending.text}, whose options no "
                "text can hold; save the program once it is compiled"
            )
        else:
            complete += [_found(pending.point, each) for each in parse_passes(pending.text, known)]
    return complete


def _found(point: str, pass_: ModulePass) -> PendingPass:
    if name_of(pass_) in _AT_NO_POINT:
        raise ShardirError(
            f"the pass {name_of(pass_)} cannot run inside the pipeline, at {point!r}"
        )
    return PendingPass(point, text_of(pass_), pass_)
