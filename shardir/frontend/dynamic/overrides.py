"""Torch functions that would fix a symbolic number, in forms that keep it."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardir.dialects.sizes import estimate
from shardir.frontend.tracing.recorder import Traced, recorder_of
from shardir.frontend.tracing.tape import aten
from shardir.interop.private import tracing as internals
from shardir.interop.private.sym_nodes import from_torch
from shardir.interop.private.sym_numbers import is_symbolic


class KeepingSymbols(TorchFunctionMode):
    """Sends the functions in `_OVERRIDES` to forms that take a symbolic number.

    Each override returns None for a call that it leaves to torch.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        override = _OVERRIDES.get(func)
        result = override(*args, **kwargs) if override else None
        return func(*args, **kwargs) if result is None else result


def _tensor(data: Any = None, *others: Any, **options: Any) -> Tensor | None:
    """Makes a tensor of a number or a flat list of numbers, if any of them is symbolic."""
    items = data if type(data) in (list, tuple) else [data]
    if not any(map(is_symbolic, items)):
        return None
    are_numbers = all(is_symbolic(item) or type(item) in (int, float) for item in items)
    if not are_numbers or others or options.keys() - {"dtype", "device"}:
        return None
    if not options.get("dtype"):
        is_float = any(isinstance(item, float | torch.SymFloat) for item in items)
        options["dtype"] = torch.get_default_dtype() if is_float else torch.int64
    scalars = [torch.full((), item, **options) for item in items]
    return torch.stack(scalars) if items is data else scalars[0]


def _new_tensor(like: Tensor, *data: Any, **options: Any) -> Tensor | None:
    return _tensor(*data, **{"dtype": like.dtype, **options})


def _bernoulli(x: Tensor, p: Any = None, **options: Any) -> Tensor | None:
    if not is_symbolic(p) or options or not isinstance(x, Traced):
        return None
    with internals.untraced():  # as in any other call that reaches the recorder
        recorder_of(x).dispatch(aten.bernoulli_.float, (x, p), {})
    return x


def _dropout(
    x: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    """Computes dropout as torch does on the CPU, so that it draws the same numbers."""
    if not is_symbolic(p) or not isinstance(x, Traced) or not 0 <= p < 1:
        return None
    if not training or p == 0:
        return x
    noise = torch.empty_like(x)
    _bernoulli(noise, 1 - p)
    noise.div_(1 - p)
    return x.mul_(noise) if inplace else x * noise


def _lerp(start: Any = None, end: Any = None, weight: Any = None, **options: Any) -> Tensor | None:
    if not is_symbolic(weight) or options or start.dtype not in (torch.float32, torch.float64):
        return None
    return start.lerp(end, torch.full((), weight, dtype=start.dtype))


def _multi_dot(tensors: Sequence[Tensor] = (), **options: Any) -> Tensor | None:
    """Multiplies a chain of matrices, the pair with the smallest result at the examples first.

    torch's own choice of an order would fix the sizes.
    """
    has_symbols = any(is_symbolic(size) for x in tensors for size in x.shape)
    if options or len(tensors) < 2 or not has_symbols:
        return None
    chain = list(tensors)
    while len(chain) > 1:
        sizes = [
            estimate(from_torch(math.prod((*a.shape[:-1], *b.shape[1:]))))
            for a, b in pairwise(chain)
        ]
        at = sizes.index(min(sizes))
        chain[at : at + 2] = [chain[at] @ chain[at + 1]]
    return chain[0]


_OVERRIDES: dict[Any, Callable[..., Tensor | None]] = {
    torch.tensor: _tensor,
    torch.as_tensor: _tensor,
    Tensor.new_tensor: _new_tensor,
    Tensor.bernoulli_: _bernoulli,
    torch.nn.functional.dropout: _dropout,
    torch.linalg.multi_dot: _multi_dot,
    torch.lerp: _lerp,
    Tensor.lerp: _lerp,
}
