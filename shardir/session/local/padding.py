"""Padding local batches of different lengths to the longest, as a collator on one device would have."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from shardir.frontend.inputs import paths_named_by
from shardir.interop import trees
from shardir.support.errors import ShardirError

Fills = dict[trees.Path, float]

_MASKED = {
    **dict.fromkeys(
        (
            "attention_mask",
            "token_type_ids",
            "position_ids",
            "inputs_embeds",
            "decoder_attention_mask",
        ),
        0,
    ),
    "labels": -100,
}
"""What transformers' collators pad with. Its models ignore such positions, but only if they are given the mask."""
_TOKENS = ("input_ids", "decoder_input_ids")


class Padding(NamedTuple):
    given: Mapping[Any, float] | None = None
    """The user's values, by the batch's keys or positions."""
    token: int | None = None
    """The model's padding token. A classifier looks for it to find each row's last position."""
    names: Sequence[str] = ()
    """The names of the arguments that a call passes by position."""

    def fills_for(self, tree: trees.Tree) -> Fills:
        """The value that each tensor may be padded with."""
        given, paths = {} if self.given is None else self.given, trees.paths(tree)
        if not isinstance(given, Mapping) or not all(
            isinstance(value, Real) for value in given.values()
        ):
            raise ShardirError(
                f"pad must be a dict from the batch's keys or positions to numbers, not {given!r:.100}"
            )
        known: Mapping[Any, float] = _MASKED | dict.fromkeys(_TOKENS, self.token or 0)
        by_position: dict[trees.Path, trees.Path] = {
            (at,): (name,) for at, name in enumerate(self.names)
        }
        named = {by_position.get(path, path): path for path in paths}
        masked = (name for name in named if name and (*name[:-1], "attention_mask") in named)
        fills = {named[name]: known[name[-1]] for name in masked if name[-1] in known}
        return fills | {
            path: value for key, value in given.items() for path in paths_named_by("pad", key, tree)
        }


def longest(shapes: Collection[Sequence[int]]) -> tuple[int, ...]:
    return tuple(map(max, zip(*shapes, strict=True)))


def padded(tensor: torch.Tensor, shape: Sequence[int], fill: float) -> torch.Tensor:
    """With `fill` after the end of each dim."""
    result = tensor.new_full(tuple(shape), fill)
    result[tuple(map(slice, tensor.shape))] = tensor.detach()
    return result
