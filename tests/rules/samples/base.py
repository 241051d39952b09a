"""The registry of samples, and makers of their tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

from shardir.testing.oracle import Sample

aten = torch.ops.aten
call = Sample.of
SAMPLES: dict[str, list[Callable[[], Iterator[Sample]]]] = defaultdict(list)
"""By op. A function of several ops is called with the op."""


def samples(*names):
    def register(function):
        for name in names:
            SAMPLES[name].append(
                lambda name=name: function(
                    *[getattr(aten, name, name)][: function.__code__.co_argcount]
                )
            )
        return function

    return register


def real(*shape):
    return torch.randn(shape, dtype=torch.float64)


def unit(*shape):
    return torch.rand(shape, dtype=torch.float64) * 0.8 + 0.1


def ints(high, *shape, low=0):
    return torch.randint(low, high, shape)


def bools(*shape):
    return torch.rand(shape) < 0.5


def own(name, inputs, *expected, **args):
    return Sample(name, inputs, expected, args)


def names_in(text):
    return [name.partition(".")[0] for name in text.split()]
