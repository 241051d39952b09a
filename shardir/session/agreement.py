"""What the ranks must agree on before they run a batch, under the names that an error shows."""

from collections.abc import Iterator
from typing import Any

import torch

from shardir.interop import trees
from shardir.runtime.anomalies import is_detecting
from shardir.runtime.hyperparameters import Hyperparameters


def batch_details(
    batch: Any, local: bool, hyperparameters: Hyperparameters | None = None, fn: object = None
) -> dict[str, object]:
    """Reads no tensor's values, so it never waits for a GPU. Local batches compare their shapes themselves."""
    details: dict[str, object] = {"local=": bool(local), "detect_anomaly": is_detecting()}
    if fn is not None:
        code = getattr(fn, "__code__", None)
        details["fn="] = (
            f"{code.co_qualname} on line {code.co_firstlineno}" if code else type(fn).__name__
        )
    if not local:
        tensors, tree = trees.flatten(batch)
        details.update(_leaves(tree, iter(tensors), "batch"))
    for group, values in hyperparameters.current().items() if hyperparameters else ():
        details |= {f"{name} of parameter group {group}": value for name, value in values.items()}
    return details


def _leaves(
    tree: trees.Tree, tensors: Iterator[torch.Tensor], path: str
) -> Iterator[tuple[str, str]]:
    if tree["kind"] == "tensor":
        tensor = next(tensors)
        yield path, f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    elif tree["kind"] == "value":
        yield path, repr(tree["value"])
    else:
        for key, item in zip(
            tree.get("keys", range(len(tree["items"]))), tree["items"], strict=True
        ):
            yield from _leaves(item, tensors, f"{path}[{key!r}]")
