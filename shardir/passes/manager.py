"""`PassManager`, with which users run the built-in passes and their own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import ClassVar, Protocol, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.compile_stage import is_localized
from shardir.dialects.verifier import verify, verify_state
from shardir.passes.driver import AfterPass, BeforePass, run_passes
from shardir.passes.order import PIPELINE
from shardir.passes.pipeline import Pipeline
from shardir.passes.registry import IN_PIPELINE, PASSES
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
    """

    known: ClassVar[dict[str, type[ModulePass]]] = dict(PASSES)

    def __init__(
        self, passes: Iterable[ModulePass | type[ModulePass] | str], *, verify_each: bool = False
    ) -> None:
        items = [passes] if isinstance(passes, str) or not isinstance(passes, Iterable) else passes
        self.passes = [found for item in items for found in self._resolve(item)]
        self.verify_each = verify_each
        self._pipeline = passes if isinstance(passes, Pipeline) else PIPELINE

    @classmethod
    def parse(cls, text: str) -> PassManager:
        """Reads a pipeline such as `propagate,master-weights{zero=1}`."""
        return cls(parse_passes(text, cls.known))

    @classmethod
    def register(cls, pass_: PassT) -> PassT:
        """A class decorator that lets pipelines name a user's pass."""
        is_pass = isinstance(pass_, type) and issubclass(pass_, ModulePass)
        if not is_pass or not hasattr(pass_, "name"):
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
        run_passes(
            module,
            self._needed(module),
            pipeline=self._pipeline,
            before=[before] if before else [],
            after=[after, self._verify] if after else [self._verify],
        )
        return program

    def __repr__(self) -> str:
        return f"PassManager.parse({','.join(map(str, self.passes))!r})"

    def _needed(self, module: ModuleOp) -> Iterator[ModulePass]:
        """Yields the passes, but none of the pipeline's once the program is one rank's.

        Such a program has been through them all.
        """
        for pass_ in self.passes:
            if not (type(pass_) in IN_PIPELINE and is_localized(module)):
                yield pass_

    def _verify(self, pass_: ModulePass, module: ModuleOp, seconds: float) -> None:
        is_built_in = type(pass_) in PASSES.values()
        check = verify_state if is_built_in and not self.verify_each else verify
        try:
            check(module)
        except ShardirError as error:
            name = getattr(pass_, "name", type(pass_).__name__)
            raise ShardirError(f"{error.message} (after the pass {name})", error.where) from None

    def _resolve(self, item: object) -> list[ModulePass]:
        """Returns the passes that an item of the constructor's list stands for."""
        if isinstance(item, str):
            return parse_passes(item, self.known)
        if isinstance(item, type) and issubclass(item, ModulePass):
            # The parser says so if the class needs an option.
            return parse_passes("pass", {"pass": item})
        if not isinstance(item, ModulePass):
            raise ShardirError(
                f"{item!r} is not a pass; subclass xdsl.passes.ModulePass, or name a built-in one"
            )
        return [item]
