"""Finding the dims of a call's outputs that hold the batch's rows, where sizes cannot tell.

With a global batch of 8, an output of shape [8] may have a number for each row, or for each of 8
experts. One of shape [8, 8] may score 8 classes, or compare each row with every other. So the model
is traced once more with twice the rows, and the dims that grow are those with rows.
"""

from collections.abc import Callable
from typing import Any

import torch

from shardir.frontend.tracing.calls import CallRequest
from shardir.frontend.tracing.variables import Variables
from shardir.interop import trees
from shardir.session.traces.forward_source import Arguments, SourceForward
from shardir.session.traces.source import Mode
from shardir.support.errors import ShardirError

DimsByOutput = dict[trees.Path, list[int]]
"""The dims with rows of each output. An output of which that is not known is missing."""

_Shapes = dict[trees.Path, torch.Size]


class RowDims:
    """Remembers the answer for each trace of one `forward`. It never communicates."""

    def __init__(self, source: SourceForward) -> None:
        self._source = source
        self._by_digest: dict[str, DimsByOutput] = {}

    def of(self, digest: str, result: Any, doubled: Callable[[], Arguments]) -> DimsByOutput:
        """Returns the dims with rows in a trace's `result`, given a batch with twice the rows."""
        if digest not in self._by_digest:
            larger = self._traced_shapes(doubled())
            self._by_digest[digest] = {
                path: [dim for dim, size in enumerate(shape) if larger[path][dim] != size]
                for path, shape in _shapes_in(result).items()
                if path in larger and len(larger[path]) == len(shape)
            }
        return self._by_digest[digest]

    def _traced_shapes(self, batch: Arguments) -> _Shapes:
        mode = Mode(call=CallRequest(with_grad=False))
        try:
            with torch.no_grad():
                call = self._source.trace(batch, mode, lambda _: None, Variables()).trace.call
        except ShardirError:  # the model takes only one size of batch
            return {}
        assert call is not None
        result, _, _ = call.templates.load(call.result, call.templates.computed, (), {})
        return _shapes_in(result)


def _shapes_in(result: Any) -> _Shapes:
    shapes: _Shapes = {}

    def note(path: trees.Path, tensor: torch.Tensor) -> torch.Tensor:
        shapes[path] = tensor.shape
        return tensor

    trees.map_tensors(result, note)
    return shapes
