"""Local batches in which only some ranks have images, or another modality beside the text."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

from shardir.interop import trees

T = TypeVar("T")

_PREFIXES = ("pixel_", "image_", "video_", "input_features", "second_per_grid", "batch_num_images")
"""How transformers' processors name the tensors that have a row for each image, video or sound."""


def is_by_image(path: trees.Path) -> bool:
    """Returns whether the rows of the tensor at `path` are images, and not the batch's examples."""
    return len(path) == 1 and isinstance(path[0], str) and path[0].startswith(_PREFIXES)


def examples_first(by_path: Mapping[trees.Path, T]) -> dict[trees.Path, T]:
    """Returns the entries with those of the images last."""
    return dict(sorted(by_path.items(), key=lambda item: is_by_image(item[0])))


def absent_images(batch: Any, all_batches: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Returns a tensor without rows for each such key that `batch` lacks, and another batch has."""
    if not all(isinstance(each, dict) for each in all_batches):
        return {}
    items = (item for each in all_batches for item in each.items())
    return {
        key: torch.empty((0, *value.shape[1:]), dtype=value.dtype)
        for key, value in items
        if is_by_image((key,)) and isinstance(value, torch.Tensor) and value.ndim
        if batch.get(key) is None
    }
