"""Remembering which calls could not be traced, so that those go op by op without another try."""

from collections import Counter, deque
from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.snapshot import Snapshot
from shardir.interop import trees
from shardir.session.traces.cache import Selection, TraceCache
from shardir.session.traces.source import Mode, SourceModel
from shardir.support.errors import ShardirError

MAX_FAILURES = 64
"""The oldest one is forgotten first."""
PATIENCE = 32
"""Once this many calls of a kind have failed in a row, only one in `RETRY_EVERY` is tried."""
SHORT_PATIENCE = 2
"""The same for a model's many parts, and for a call that loses little without a trace."""
RETRY_EVERY = 16


class _Failure(NamedTuple):
    """What a failed trace depended on. While all of it is the same, a new one would fail too."""

    call: object
    scope: Scope
    state: tuple[Any, ...]
    error: ShardirError


class Untraceable:
    """The failed traces of one `forward`.

    A call with other arguments, or after a change to the Python state that the trace read, is tried
    anew. A model that can never be traced may change that state at every call, as by drawing a
    random number, so the tries thin out. They go by a count of calls, which all ranks share.
    """

    def __init__(self, source: SourceModel) -> None:
        self.patience = PATIENCE
        self._source = source
        self._failures: deque[_Failure] = deque(maxlen=MAX_FAILURES)
        self._in_a_row: Counter[Hashable] = Counter()
        self._last_errors: dict[Hashable, ShardirError] = {}

    def select(self, traces: TraceCache, batch: Any, mode: Mode) -> Selection | ShardirError:
        """Returns the trace for a call, or else why there is none."""
        kind = self._kind_of(batch) if self._failures else None
        count = self._in_a_row[kind]
        if count >= self.patience and count % RETRY_EVERY:
            found = self._last_errors[kind]
        else:
            found = self._known_error(batch, mode) or self._try(traces, batch, mode)
        if isinstance(found, ShardirError):
            self._last_errors[kind] = found
            self._in_a_row[kind] += 1
        else:
            del self._in_a_row[kind]
        return found

    def _try(self, traces: TraceCache, batch: Any, mode: Mode) -> Selection | ShardirError:
        try:
            return traces.select(batch, mode)
        except ShardirError as error:
            # A new one, since a traceback would keep the batch alive.
            reason = ShardirError(error.message, error.where)
        scope = traces.last_scope or Scope()
        failure = _Failure(self._describe(batch, mode), scope, self._state(mode, scope), reason)
        self._failures.appendleft(failure)
        return reason

    def _known_error(self, batch: Any, mode: Mode) -> ShardirError | None:
        """Returns the error of an earlier trace that saw just what a new one would."""
        if not self._failures:
            return None
        call = self._describe(batch, mode)
        state = cache(lambda scope: self._state(mode, scope))
        for failure in self._failures:
            if failure.call == call and failure.state == state(failure.scope):
                return failure.error
        return None

    def _state(self, mode: Mode, scope: Scope) -> tuple[Any, ...]:
        return Snapshot(self._source.roots(mode), scope).key

    def _describe(self, batch: Any, mode: Mode) -> object:
        """Returns all that a trace can see of a call. That leaves out the tensors' values."""
        return self._source.settings(mode), _outline(batch, exact=True)

    def _kind_of(self, batch: Any) -> Hashable:
        """Returns what failures in a row are counted by, which leaves out shapes and numbers."""
        return self._source.model.training, torch.is_grad_enabled(), _outline(batch, exact=False)


def _outline(value: Any, exact: bool) -> Hashable:
    """Returns the nesting and flags of arguments. `exact` adds shapes, numbers and strings."""
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape) if exact else None
    if isinstance(value, list | tuple):
        return tuple(_outline(item, exact) for item in value)
    if isinstance(value, Mapping) or trees.is_dataclass_instance(value):
        items = (value if isinstance(value, Mapping) else trees.fields_of(value) or {}).items()
        return tuple((key, _outline(item, exact)) for key, item in items)
    is_kept = isinstance(value, bool) or (exact and isinstance(value, int | float | str))
    return repr(value) if is_kept else type(value)
