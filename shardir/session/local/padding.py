"""Padding local batches of different lengths to the longest, as a collator on one device would."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from shardir.frontend.inputs import paths_named_by
from shardir.interop import trees
from shardir.session.local.images import is_by_image
from shardir.support.errors import ShardirError

Fills = dict[trees.Path, float]

_MASKED = {
    "attention_mask": 0,
    "token_type_ids": 0,
    "mm_token_type_ids": 0,
    "position_ids": 0,
    "inputs_embeds": 0,
    "decoder_attention_mask": 0,
    "labels": -100,
}
"""What transformers' collators pad with. Its models ignore such positions only given the mask."""
_PIXELS = dict.fromkeys(("pixel_values", "pixel_attention_mask"), 0)
"""What its processors pad images with, if one of `_EXTENTS` tells the model where each ends."""
_EXTENTS = ("image_sizes", "pixel_attention_mask")
_TOKENS = ("input_ids", "decoder_input_ids")


class Padding(NamedTuple):
    """All that is known about what a batch's tensors may be padded with."""

    given: Mapping[Any, float] | None = None
    """The user's values, by the batch's keys or positions."""
    token: int | None = None
    """The model's padding token. A classifier looks for it to find each row's last position."""
    names: Sequence[str] = ()
    """The names of the arguments that a call passes by position."""

    def fills_for(self, tree: trees.Tree) -> Fills:
        """Returns the value to pad each tensor with. One that has none must not be padded."""
        given = {} if self.given is None else self.given
        is_valid = isinstance(given, Mapping) and all(isinstance(x, Real) for x in given.values())
        if not is_valid:
            raise ShardirError(
                "pad must be a dict from the batch's keys or positions to numbers, "
                f"not {given!r:.100}"
            )
        fills = self._fills_beside_masks(tree)
        for key, value in given.items():
            is_absent = is_by_image((key,)) and all(at[:1] != (key,) for at in trees.paths(tree))
            if not is_absent:
                fills |= dict.fromkeys(paths_named_by("pad", key, tree), value)
        return fills

    def _fills_beside_masks(self, tree: trees.Tree) -> Fills:
        """Returns transformers' values, for the tensors that have a mask or sizes by them."""
        of_text = _MASKED | dict.fromkeys(_TOKENS, self.token or 0)
        by_mask: dict[str, Mapping[Any, float]] = {"attention_mask": of_text}
        by_mask |= dict.fromkeys(_EXTENTS, _PIXELS)
        by_position: dict[trees.Path, trees.Path] = {
            (at,): (name,) for at, name in enumerate(self.names)
        }
        named = {by_position.get(path, path): path for path in trees.paths(tree)}
        return {
            path: known[name[-1]]
            for mask, known in by_mask.items()
            for name, path in named.items()
            if name and name[-1] in known and (*name[:-1], mask) in named
        }


def longest(shapes: Collection[Sequence[int]]) -> tuple[int, ...]:
    """Returns the largest size in each dim."""
    return tuple(map(max, zip(*shapes, strict=True)))


def padded(tensor: torch.Tensor, shape: Sequence[int], fill: float) -> torch.Tensor:
    """Returns a copy of `tensor` in `shape`, with `fill` after the end of each dim."""
    result = tensor.new_full(tuple(shape), fill)
    result[tuple(map(slice, tensor.shape))] = tensor.detach()
    return result
