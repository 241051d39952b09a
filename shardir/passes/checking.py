"""Verifying a program between passes, and naming the pass that has broken it."""

from collections.abc import Callable, Generator
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.rules.op import RuledOp
from shardir.dialects.verifier import verify, verify_state
from shardir.passes.pipeline import Point
from shardir.passes.snapshot import Snapshot
from shardir.passes.spec import name_of
from shardir.support.errors import ShardirError


class PassChecker:
    """Verifies the result of each pass in one run, unless that pass has changed nothing.

    A pass that was added at a point gets the whole verifier, and that point's own check. So do the
    others for which `in_full` holds, and the rest get the checks on state. Without `in_full`, only
    added passes are checked.
    """

    def __init__(self, in_full: Callable[[ModulePass], bool] | None = None) -> None:
        self._in_full = in_full
        self._is_first = True
        """The input may have been edited in place, so no change proves nothing at first."""

    @contextmanager
    def around(self, pass_: ModulePass, module: ModuleOp, point: Point | None) -> Generator[None]:
        """Checks `module` after the block, in which `pass_` runs."""
        is_thorough = point is not None or (self._in_full is not None and self._in_full(pass_))
        before = Snapshot(module) if is_thorough else None
        yield
        try:
            if before is not None:
                self._check_changes(module, before, point)
            elif self._in_full is not None:
                verify_state(module)
        except ShardirError as error:
            message = f"{error.message} (after the pass {name_of(pass_)})"
            raise ShardirError(message, error.where) from None
        self._is_first = False

    def _check_changes(self, module: ModuleOp, before: Snapshot, point: Point | None) -> None:
        after = Snapshot(module)
        if after.is_same_as(before) and not self._is_first:
            return
        changed = after.changed_since(before)
        # Unlike a collective or a call, an op with a rule is right or wrong whatever its neighbours.
        unchanged = () if self._is_first else after.ops - set(changed)
        verify(module, trusted={op for op in unchanged if isinstance(op, RuledOp)})
        if point is not None and point.check is not None:
            for op in changed:
                point.check(op)
