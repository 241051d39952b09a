"""Conversions of tensors that are not read yet give what they give on the tensors themselves."""

import random
from functools import partial

import pytest
import torch

from shardir import ShardirError
from shardir.checkpoint.chunks import Chunk, Stored, read_whole, tiles
from shardir.checkpoint.deferred import DeferredRead


def by_rows(tensor, name):
    rows = [
        Chunk((i, 0), (1, tensor.shape[1]), partial(tensor.narrow, 0, i, 1), bool)
        for i in range(len(tensor))
    ]
    return DeferredRead.of(Stored(tuple(tensor.shape), tensor.dtype, rows, (name,)))


def random_op(rng, ndim):
    dim, other, part = rng.randrange(-ndim, ndim), rng.randrange(-ndim, ndim), rng.choice([0, -1])
    return rng.choice(
        [
            lambda x: torch.cat([x, x.flip(other)], dim=dim),
            lambda x: torch.stack([x, x * 2], dim),
            lambda x: torch.chunk(x, 3, dim=dim)[part],
            lambda x: torch.split(x, 2, dim)[part].contiguous(),
            lambda x: torch.transpose(x, dim0=dim, dim1=other),
            lambda x: x.reshape(x.shape[0], -1).unbind(0)[part].unsqueeze(0),
        ]
    )


def test_random_conversions():
    rng = random.Random(0)
    for _ in range(100):
        first, second = torch.randn(3, 4), torch.randn(2, 4)
        expected, deferred = (
            torch.cat([first, second]),
            torch.cat([by_rows(first, "a"), by_rows(second, "b")]),
        )
        for _ in range(3):
            op = random_op(rng, expected.ndim)
            expected, deferred = op(expected), op(deferred)
        stored = deferred.stored
        assert torch.equal(read_whole(stored), expected) and stored.sources == ("a", "b")
        assert tiles(stored.shape, [(chunk.offsets, chunk.sizes) for chunk in stored.chunks])


def test_a_write_is_refused():
    with pytest.raises(ShardirError, match="writes in place"):
        by_rows(torch.ones(2, 2), "a").mul_(2)
