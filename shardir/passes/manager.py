"""`PassManager`, with which users run the built-in passes and their own."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import ClassVar, Protocol, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.compile_stage import is_localized
from shardir.passes.adding import passes_of
from shardir.passes.checking import PassChecker
from shardir.passes.driver import AfterPass, BeforePass, run_passes
from shardir.passes.known import KnownPasses, is_pass_class
from shardir.passes.order import PIPELINE
from shardir.passes.pipeline import Entry, Pipeline
from shardir.passes.registry import IN_PIPELINE, PASSES
from shardir.passes.reproducer import Reproducer
from shardir.passes.spec import parse_passes
from shardir.support.errors import ShardirError


class HasModule(Protocol):
    """A `Program`, which this layer cannot import."""

    module: ModuleOp


ProgramT = TypeVar("ProgramT", bound=HasModule | ModuleOp)
PassT = TypeVar("PassT", bound=type[ModulePass])


class PassManager:
    """A list of passes: `PassManager([MyPass(), "auto-parallel{zero=1}"]).run(program)`.

    A pass is an xDSL `ModulePass`, or the text of some. The rules for state are checked after every
    pass, and the whole verifier runs after a user's own. `verify_each` runs it after all of them.
    It is skipped after a pass that has changed nothing.

    If a pass fails, its input is written to the file `reproducer`, or to `SHARDIR_REPRODUCER`.
    """

    known: ClassVar[dict[str, type[ModulePass]]] = dict(PASSES)

    def __init__(
        self,
        passes: Iterable[ModulePass | type[ModulePass] | str],
        *,
        verify_each: bool = False,
        reproducer: str | os.PathLike[str] | None = None,
    ) -> None:
        items = [passes] if isinstance(passes, str) or not isinstance(passes, Iterable) else passes
        self.passes = [found for item in items for found in passes_of(item, self.nameable())]
        self.verify_each = verify_each
        self.reproducer = reproducer or os.environ.get("SHARDIR_REPRODUCER")
        self._pipeline = passes if isinstance(passes, Pipeline) else None

    @classmethod
    def nameable(cls) -> KnownPasses:
        """Returns the passes that text can name: the `known` ones, and installed packages'."""
        return KnownPasses(cls.known)

    @classmethod
    def parse(cls, text: str) -> PassManager:
        """Reads a pipeline such as `propagate,master-weights{zero=1}`."""
        return cls(parse_passes(text, cls.nameable()))

    @classmethod
    def register(cls, pass_: PassT) -> PassT:
        """A class decorator that lets pipelines name a user's pass."""
        if not is_pass_class(pass_):
            raise ShardirError(f"{pass_!r} is not a subclass of xdsl.passes.ModulePass with a name")
        if PASSES.get(pass_.name, pass_) is not pass_:
            raise ShardirError(
                f"the name {pass_.name!r} belongs to a built-in pass; choose another"
            )
        cls.known[pass_.name] = pass_
        return pass_

    def run(
        self, program: ProgramT, after: AfterPass | None = None, *, before: BeforePass | None = None
    ) -> ProgramT:
        """Rewrites a program in place, and returns it.

        `before` and `after` are called around each pass.
        """
        module = program if isinstance(program, ModuleOp) else getattr(program, "module", None)
        if not isinstance(module, ModuleOp):
            raise ShardirError(
                f"expected a Program, but got a {type(program).__name__}; see Program.parse"
            )
        reproducer = Reproducer(self.reproducer) if self.reproducer else None
        try:
            run_passes(
                module,
                self._needed(module),
                pipeline=self._pipeline or PIPELINE,
                before=[hook for hook in (before, reproducer and reproducer.before) if hook],
                after=[hook for hook in (reproducer and reproducer.after, after) if hook],
                checker=PassChecker(self._is_verified),
                known=self.nameable(),
            )
        except Exception as error:
            if reproducer:
                reproducer.write(error)
            raise
        return program

    def __repr__(self) -> str:
        return f"PassManager.parse({','.join(map(str, self.passes))!r})"

    def _needed(self, module: ModuleOp) -> Iterator[Entry]:
        """Yields the passes, but none of the pipeline's once the program is one rank's.

        Such a program has been through them all.
        """
        for pass_ in self._pipeline.entries if self._pipeline else self.passes:
            if not (type(pass_) in IN_PIPELINE and is_localized(module)):
                yield pass_

    def _is_verified(self, pass_: ModulePass) -> bool:
        return self.verify_each or type(pass_) not in PASSES.values()
