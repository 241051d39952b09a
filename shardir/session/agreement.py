"""What the ranks must agree on before they run a call, under the names that an error shows."""

from collections.abc import Iterator
from typing import Any

import torch

from shardir.interop import trees
from shardir.runtime.anomalies import is_detecting
from shardir.runtime.hyperparameters import Hyperparameters
from shardir.session.captured import captured_details
from shardir.session.request import Details
from shardir.session.traces.cache import Selection

_TRACE = "trace of the model (its attributes, modes, hooks, flags and the order of its sets)"


def batch_details(
    batch: Any, local: bool, hyperparameters: Hyperparameters | None = None, fn: object = None
) -> Details:
    """Returns the batch's shapes and plain values, and the settings of the call.

    It reads no tensor's values, so it never waits for a GPU: `same_batch.py` compares those. Local
    batches compare their shapes themselves.
    """
    details: Details = {"local=": bool(local), "detect_anomaly": is_detecting()}
    if fn is not None:
        details["fn="] = _name_of(fn)
    if not local:
        tensors, tree = trees.flatten(batch)
        _add_leaves(details, tree, iter(tensors), "batch")
    if hyperparameters:
        for group, values in hyperparameters.current().items():
            details |= {f"{name} of parameter group {group}": x for name, x in values.items()}
    return details


def trace_details(selection: Selection) -> Details:
    """Returns a trace's digest, and the numbers and outside tensors that its program will take."""
    guard = selection.guard
    numbers = {name: selection.symbols[symbol] for name, symbol in guard.inputs.taken.items()}
    paths = (str(selection.snapshot.walk.path_of(position)) for position in guard.captured)
    captured = captured_details(dict(zip(paths, selection.captured, strict=True)))
    return {_TRACE: guard.digest, **numbers, **captured}


def _name_of(fn: object) -> str:
    code = getattr(fn, "__code__", None)
    return f"{code.co_qualname} on line {code.co_firstlineno}" if code else type(fn).__name__


def _add_leaves(
    details: Details, tree: trees.Tree, tensors: Iterator[torch.Tensor], path: str
) -> None:
    """Adds the text of each leaf under its path, such as `int64[4, 128]` under `batch['ids']`."""
    if tree["kind"] == "tensor":
        tensor = next(tensors)
        details[path] = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    elif tree["kind"] == "value":
        details[path] = repr(tree["value"])
    else:
        keys = tree.get("keys", range(len(tree["items"])))
        for key, item in zip(keys, tree["items"], strict=True):
            _add_leaves(details, item, tensors, f"{path}[{key!r}]")
