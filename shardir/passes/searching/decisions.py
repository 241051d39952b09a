"""Decisions: the results of searches, as data that ranks can share and that a file can hold."""

import json
from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from shardir.passes.searching.effort import Effort, searching
from shardir.passes.searching.questions import Question
from shardir.support.disk_cache import DiskCache

Decision = dict[str, Any]
"""Anything that JSON can hold. `decide` adds `cut_short`: whether a time limit ended the search."""

_known: ContextVar[dict[str, Decision] | None] = ContextVar("decisions", default=None)


@contextmanager
def remembering() -> Generator[dict[str, Decision]]:
    """Has no question searched twice in the block. Gives the decisions so far, by digest.

    So a compile finds what a trial has decided for the same program, and a rank that is handed
    rank 0's decisions searches nothing. A block inside another shares that one's decisions.
    """
    outer = _known.get()
    known = {} if outer is None else outer
    token = _known.set(known)
    try:
        yield known
    finally:
        _known.reset(token)


def decide(question: Question, search: Callable[[Effort], Decision]) -> Decision:
    """Returns the answer that is remembered, or else the one on disk, or else that of `search`."""
    with remembering() as known:
        if question.digest not in known:
            known[question.digest] = _stored_or_searched(question, search)
        return known[question.digest]


def _stored_or_searched(question: Question, search: Callable[[Effort], Decision]) -> Decision:
    cache = DiskCache.of_user() if question.is_lasting else None
    if cache and (stored := cache.get(question.key_on_disk)):
        return stored
    with searching(question.name, question.time_limit) as effort:
        found = search(effort) | {"cut_short": effort.is_cut_short}
    decision = json.loads(json.dumps(found))  # exactly as a later run would read it
    # Inside another search, it may have had less time than its question grants.
    if cache and not (effort.outer and effort.is_cut_short):
        cache.put(question.key_on_disk, decision)
    return decision
