"""How far a tensor is from what it should be, as a fraction of the tolerance."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

Tensors = Mapping[str, torch.Tensor]

RTOL = 2e-4
"""The default tolerance, for a step in fp32."""

_MASKING_SIZE = 1e30
"""An element this large is taken for the lowest float, by which an attention mask hides a key."""


class Deviation(NamedTuple):
    """The element of a tensor that is furthest beyond its tolerance, or nearest to it."""

    name: str
    ratio: float
    """Its error over its tolerance."""
    detail: str
    """The words for an error message, as in "0.5 at [2, 3], where it should be 0.25"."""

    @property
    def is_too_large(self) -> bool:
        return self.ratio > 1


def deviation(
    name: str, actual: torch.Tensor, expected: torch.Tensor, rtol: float, atol: float
) -> Deviation:
    """Returns how far `actual` is from `expected`. Integers must be equal, and NaN equals NaN.

    `rtol` is relative to the largest element, since small ones may come from cancellation.
    """
    if actual.shape != expected.shape:
        detail = f"its shape is {list(actual.shape)}, not {list(expected.shape)}"
        return Deviation(name, torch.inf, detail)
    if not expected.numel():
        return Deviation(name, 0.0, "")

    wide = torch.complex128 if expected.is_complex() else torch.float64
    got = actual.detach().to(wide).flatten()
    wanted = expected.detach().to(wide).flatten()
    equal = (got == wanted) | (got.isnan() & wanted.isnan())
    errors = (got - wanted).abs().nan_to_num(torch.inf, torch.inf)
    is_rounded = expected.is_floating_point() or expected.is_complex()
    allowed = atol + rtol * _scales(wanted) if is_rounded else 0.5
    ratios = (errors / allowed).masked_fill(equal, 0)

    worst = int(ratios.argmax())
    where = _place_of(worst, expected.shape)
    detail = f"{got[worst].item():.6g}{where}, where it should be {wanted[worst].item():.6g}"
    return Deviation(name, float(ratios[worst]), detail)


def compare_updates(
    actual: Tensors, expected: Tensors, start: Tensors, rtol: float, atol: float
) -> Iterator[Deviation]:
    """Yields a deviation for each tensor of the state.

    For floats it is that of the change since `start`, which the weight's own size would hide.
    """
    floats = {
        name: old.detach() for name, old in start.items() if old.is_floating_point() and old.numel()
    }
    sizes = (magnitude(expected[name].detach() - old) for name, old in floats.items())
    largest_update = max(sizes, default=0.0)
    # A gradient that cancels to zero keeps the noise of its terms.
    cancellation = 0.05 * rtol * largest_update
    for name in start:
        if name not in floats:
            yield deviation(repr(name), actual[name], expected[name], rtol, atol)
            continue
        old = floats[name]
        weights_rounding = 2 * torch.finfo(old.dtype).eps * magnitude(old)
        noise = cancellation + weights_rounding
        update = actual[name] - old
        right_update = expected[name].detach() - old
        yield deviation(f"the update of {name!r}", update, right_update, rtol, atol + noise)


def magnitude(tensor: torch.Tensor) -> float:
    """Returns the largest absolute value among the finite elements of a tensor that has some."""
    return float(tensor.nan_to_num(0, 0, 0).abs().max())


def _scales(wanted: torch.Tensor) -> torch.Tensor:
    """Returns what `rtol` is relative to, for each element.

    A mask's lowest float says nothing of the other elements, so it is a scale only for itself.
    """
    sizes = wanted.abs().nan_to_num(0, 0)
    is_masking = sizes > _MASKING_SIZE
    return torch.where(is_masking, sizes, sizes.masked_fill(is_masking, 0).max())


def _place_of(flat_index: int, shape: torch.Size) -> str:
    if not shape:
        return ""
    indices = torch.unravel_index(torch.tensor(flat_index), shape)
    return f" at {[int(index) for index in indices]}"
