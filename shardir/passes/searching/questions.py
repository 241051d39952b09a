"""The key of a decision: a digest of all that its search reads."""

import hashlib
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.fingerprint import fingerprint
from shardir.dialects.module import STARTUP, functions_of
from shardir.dialects.pending import pending_passes
from shardir.dialects.settings import options_of
from shardir.passes.pipeline import Pipeline
from shardir.passes.searching.effort import DEFAULT_TIME_LIMIT
from shardir.passes.spec import text_of

_UNREAD = ("shardir.hyperparameters", "shardir.plan_note")
"""The attributes that no search reads. So a new learning rate needs no new plan."""


class Question(NamedTuple):
    """What a search is asked."""

    name: str
    """What the progress line says, as in "planning"."""
    digest: str
    time_limit: float
    is_lasting: bool
    """Whether the digest covers all that the answer depends on, so that another run may use it."""

    @property
    def key_on_disk(self) -> str:
        """The digest, with the code that would answer."""
        return _digest(self.digest, _own_code())


def question_about(name: str, module: ModuleOp, pipeline: Pipeline, *more: object) -> Question:
    """Returns the question of a search that compiles copies of `module` by `pipeline`.

    The module holds the mesh, the options and the rules of custom ops. `more` is whatever else the
    search reads. @startup does not count, since it changes with the seed and costs a step nothing.
    """
    startup = functions_of(module).get(STARTUP)
    ops = fingerprint(*(op for op in module.ops if op is not startup), with_origins=True)
    attributes = [(key, str(attr)) for key, attr in module.attributes.items() if key not in _UNREAD]
    digest = _digest(name, ops, sorted(attributes), list(map(text_of, pipeline)), more)
    given = options_of(module).time_limit
    time_limit = DEFAULT_TIME_LIMIT if given is None else given
    return Question(name, digest, time_limit, not _runs_foreign_code(module, pipeline))


def _runs_foreign_code(module: ModuleOp, pipeline: Pipeline) -> bool:
    """Returns whether a trial runs a pass or a rule of the user's, which may read anything."""
    passes = [*pipeline, *(pending.found for pending in pending_passes(module))]
    code = [*map(type, passes), *map(_code_of, {type(op) for op in module.walk()})]
    return any(each.__module__.partition(".")[0] not in ("shardir", "xdsl") for each in code)


def _code_of(kind: type[Operation]) -> object:
    """Returns the function or the class that says how an op is split."""
    if issubclass(kind, AtenOp):
        rule = kind.definition.rule
        return rule.func if isinstance(rule, partial) else rule
    return next(base for base in kind.__mro__ if base.__module__ != "abc")  # not a generated one


@cache
def _own_code() -> str:
    """Returns a digest of shardir's sources, which change more often than its version."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return _digest(digest.hexdigest(), version("xdsl"), version("highspy"))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
