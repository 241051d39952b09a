"""Building a model with no memory: its initializers are recorded, and become the program's `@startup`."""

import weakref
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from shardir.frontend.tracing.mutation import Functionalizer, write
from shardir.frontend.tracing.raw_memory import watching_raw_memory
from shardir.frontend.tracing.recorder import Recorder, Traced, recorder_of, value_of
from shardir.frontend.tracing.tape import evaluate
from shardir.interop.private import tracing as internals
from shardir.interop.private.tracing import Meta

_recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()
"""Holds at most one. Blocks share it while any of its tensors lives, so that they continue one random sequence."""


@contextmanager
def lazy_init() -> Generator[None]:
    """Tensors made in this block have shapes but no data.

    A step starts from the weights that eager construction on the CPU would have given under the same seed, and
    no rank ever holds more than one of them whole. torch's generator is left in another state than eager
    construction leaves it.
    """
    recorder = next(iter(_recorders), None) or Functionalizer()
    _recorders.add(recorder)
    with internals.replacing_trunc_normal(_record_trunc_normal), watching_raw_memory(recorder), recorder.recording():
        yield


def is_lazy(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Traced)


def materialize(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors, with data of their own for those that `lazy_init` made."""
    data = iter(evaluate([value_of(tensor) for tensor in tensors if isinstance(tensor, Traced)]))
    return [next(data).clone() if is_lazy(tensor) else tensor for tensor in tensors]


@torch.library.custom_op("shardir::trunc_normal", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _trunc_normal(blank: torch.Tensor, mean: float, std: float, a: float, b: float) -> torch.Tensor:
    """Records `trunc_normal_` as one call, since torch's own code loops until every number is in range."""
    return torch.nn.init.trunc_normal_(torch.empty_like(blank), mean, std, a, b)


_trunc_normal.register_fake(lambda blank, *_: torch.empty_like(blank))


def _record_trunc_normal(
    original: Callable[..., torch.Tensor], tensor: torch.Tensor, *limits: float, generator: Any = None
) -> torch.Tensor:
    if not is_lazy(tensor):
        return original(tensor, *limits, generator=generator)
    recorder, op = recorder_of(tensor), torch.ops.shardir.trunc_normal.default
    with internals.untraced():
        drawn = recorder.compute(op, (recorder.blank(Meta.of(tensor)), *map(float, limits)), {}, generator)
        write(recorder, tensor, drawn)
    return tensor
