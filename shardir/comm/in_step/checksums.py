"""Checksums that are exact, equal on every device, and never make the host wait for a GPU."""

import zlib
from functools import cache

import torch

_PLAIN = frozenset(torch.Tensor.__mro__)
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}

_COLUMNS = 10_007
"""A longer tensor is first summed in rows of this length.

It is prime, so that examples which swap places in a batch change the sums.
"""


class Checksum:
    """The checksum of a tensor's dtype, shape and bits, or of any other value's text.

    For a tensor on a GPU it is computed there, and arrives when the GPU has finished the work that
    was queued before.
    """

    def __init__(self, value: object) -> None:
        is_tensor = isinstance(value, torch.Tensor)
        description = (value.dtype, value.shape) if is_tensor else value
        self._of_text = zlib.crc32(repr(description).encode())
        self._of_bits = 0
        self._in_flight: _Download | None = None
        if is_tensor:
            total = _weighted_sum(value)
            if total.is_cuda:
                self._in_flight = _Download(total)
            else:
                self._of_bits = int(total)

    def has_arrived(self, wait: bool = False) -> bool:
        """Returns whether `value` can be read. With `wait`, it waits for the GPU until so."""
        if self._in_flight and (wait or self._in_flight.is_done()):
            self._of_bits = self._in_flight.result()
            self._in_flight = None
        return self._in_flight is None

    @property
    def value(self) -> int:
        """The checksum, once it has arrived. Python hashes integers alike in every process."""
        return hash((self._of_text, self._of_bits))


class _Download:
    """A number on its way from a GPU to pinned memory."""

    def __init__(self, number: torch.Tensor) -> None:
        # "cuda" is the current device, on whose stream the event is recorded.
        self._on_gpu = number.to("cuda")
        self._on_host = self._on_gpu.to("cpu", non_blocking=True)
        self._copied = torch.Event(self._on_gpu.device)
        self._copied.record()

    def is_done(self) -> bool:
        return self._copied.query()

    def result(self) -> int:
        """Returns the number, waiting for the GPU if need be."""
        return int(self._on_host if self.is_done() else self._on_gpu)


def has_own_bits(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values lie in its own memory, unlike those of a live tensor or wrapper."""
    subclasses = (cls for cls in type(tensor).__mro__ if cls not in _PLAIN)
    is_wrapper = any("__torch_dispatch__" in vars(cls) for cls in subclasses)
    return not (is_wrapper or tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _weighted_sum(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the sum of a tensor's words, each weighted by its position.

    Integer sums wrap around, so every device gets the same result in whatever order it adds.
    """
    if tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        return 3 * _weighted_sum(sparse.indices()) + _weighted_sum(sparse.values())
    words = _words_of(tensor)
    if len(words) >= 2 * _COLUMNS:
        end = len(words) // _COLUMNS * _COLUMNS
        column_sums = words[:end].view(-1, _COLUMNS).sum(0, dtype=words.dtype)
        words = torch.cat([column_sums, words[end:]])
    return (words * _weights(words.device)[: len(words)]).sum()


def _words_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's bits as flat integers of at most 4 bytes."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A dim of size 1 may have any stride, which `view` would refuse.
    flat = dense.as_strided([dense.numel()], [1])
    return flat.view(_WORDS[min(tensor.itemsize, 4)])


@cache
def _weights(device: torch.device) -> torch.Tensor:
    """Returns odd numbers that look random, made on the device since a copy to it would wait."""
    weights = torch.arange(1, 2 * _COLUMNS, device=device)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        weights = weights * multiplier
        weights = weights ^ (weights >> 31)
    return weights | 1
