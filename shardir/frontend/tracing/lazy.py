"""Builds a model with no memory. Its initializers are recorded, and later become `@startup`."""

import weakref
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from shardir.frontend.tracing.devices import HOST
from shardir.frontend.tracing.mutation import Functionalizer, write
from shardir.frontend.tracing.raw_memory import watching_raw_memory
from shardir.frontend.tracing.recorder import Traced, recorder_of, value_of
from shardir.frontend.tracing.sources import error_here
from shardir.frontend.tracing.tape import Value, aten, evaluate
from shardir.frontend.tracing.unread import Unread, comes_from_files
from shardir.interop.private import tracing as internals
from shardir.interop.private.op_schemas import OpOverload
from shardir.interop.private.tensor_meta import Meta
from shardir.support.errors import ShardirError

_FIRST_LAYERS = (aten.embedding.default, aten.convolution.default, aten.addmm.default)
"""The ops which show that a model is running, and no longer being built.

Recording a run would read all its weights from their files again for each result.
"""
_WAY_OUT = (
    "give the model to shardir.distribute, parallelize or distribute_trainer first, "
    "or make it outside the block"
)


class Initializers(Functionalizer):
    """Records how the tensors of `lazy_init` get their first values.

    It goes on recording any op on those tensors after the block has ended.
    """

    open_blocks = 0
    """The number of `lazy_init` blocks that are running."""

    def unread(self, tensor: Unread) -> Traced:
        """Returns a lazy tensor with the values that `tensor` can read."""
        return self.wrap(Value(Meta.dense(tuple(tensor.shape), tensor.dtype), data=tensor), HOST)

    def dispatch(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":  # a data loader's
            return op(*args, **kwargs)
        if op is aten.empty_like.default and args[0].is_meta:  # a model leaves the meta device
            return self.blank(Meta.like(args[0], kwargs.get("dtype") or args[0].dtype))
        if op is aten.copy_.default and not is_lazy(args[0]) and not self.open_blocks:
            return op(*materialize(args[:2]))  # as when embeddings are resized after the block
        if op is aten.copy.default and comes_from_files(args[1]) and args[0].shape == args[1].shape:
            # Unlike a copy, a cast can be read from the file in slices.
            return self.compute(aten._to_copy.default, (args[1],), {"dtype": args[0].dtype})
        if op in _FIRST_LAYERS and not self.open_blocks and any(map(comes_from_files, args)):
            raise error_here(
                f"these weights were loaded under lazy_init, and are not read yet; {_WAY_OUT}"
            )
        return super().dispatch(op, args, kwargs)

    def assign_data(self, tensor: Traced, value: torch.Tensor) -> None:
        """Does `tensor.data = value`. A lazy tensor that is given real data becomes a real one."""
        if is_lazy(value):
            return super().assign_data(tensor, value)
        with internals.untraced():
            real = value.detach().requires_grad_(tensor.requires_grad)
            if isinstance(tensor, torch.nn.Parameter):
                real = torch.nn.Parameter(real, real.requires_grad)
        vars(real).update(vars(tensor))
        torch.utils.swap_tensors(tensor, real)

    def refuse(self, error: ShardirError) -> NoReturn:
        """Raises that a lazy tensor has no address, which is all that can be refused here."""
        raise error_here(f"a tensor that lazy_init made has no memory; {_WAY_OUT}")


_recorders: weakref.WeakSet[Initializers] = weakref.WeakSet()
"""The one recorder, while any of its tensors lives. Blocks thus continue one random sequence."""


@contextmanager
def recording_initializers() -> Generator[Initializers]:
    """Tensors made in this block have shapes but no data."""
    recorder = next(iter(_recorders), None) or Initializers()
    _recorders.add(recorder)
    with (
        internals.replacing_trunc_normal(_record_trunc_normal),
        watching_raw_memory(recorder),
        recorder.recording(),
    ):
        recorder.open_blocks += 1
        try:
            yield recorder
        finally:
            recorder.open_blocks -= 1


def is_lazy(tensor: object) -> bool:
    return isinstance(tensor, Traced)


def materialize(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the tensors, with each lazy one replaced by a real one that has its data."""
    data = iter(evaluate([value_of(tensor) for tensor in tensors if isinstance(tensor, Traced)]))
    return [next(data).clone() if is_lazy(tensor) else tensor for tensor in tensors]


@torch.library.custom_op(
    "shardir::trunc_normal", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def _trunc_normal(blank: torch.Tensor, mean: float, std: float, a: float, b: float) -> torch.Tensor:
    """Is `trunc_normal_` as one op, since torch's own code loops until all numbers are in range."""
    return torch.nn.init.trunc_normal_(torch.empty_like(blank), mean, std, a, b)


_trunc_normal.register_fake(lambda blank, *_: torch.empty_like(blank))


def _record_trunc_normal(
    original: Callable[..., torch.Tensor],
    tensor: torch.Tensor,
    *limits: float,
    generator: Any = None,
) -> torch.Tensor:
    """Takes the place of torch's `trunc_normal_`, which is `original`."""
    if not is_lazy(tensor):
        return original(tensor, *limits, generator=generator)
    recorder = recorder_of(tensor)
    with internals.untraced():
        args = (recorder.blank(Meta.of(tensor)), *map(float, limits))
        drawn = recorder.compute(torch.ops.shardir.trunc_normal.default, args, {}, generator)
        write(recorder, tensor, drawn)
    return tensor
