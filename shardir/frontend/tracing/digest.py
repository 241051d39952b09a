"""A digest of what a tape computes. Two traces with one digest can share a program."""

import hashlib
from collections.abc import Iterable, Sequence

import torch

from shardir.frontend.tracing.tape import Value, needed, substitute


def digest_of(inputs: Sequence[Value], results: Iterable[Value], about: object) -> str:
    """`about` is whatever else the program depends on, and its `repr` must be the same on every rank."""
    digest, results = hashlib.blake2b(repr(about).encode(), digest_size=12), list(results)
    numbers = {value: number for number, value in enumerate(inputs)}

    def number_of(value: Value) -> tuple[int]:
        if value not in numbers:
            numbers[value] = len(numbers)
            digest.update(b"" if value.data is None else repr(value.meta).encode() + _bytes_of(value.data))
        return (numbers[value],)

    digest.update(repr([(value.meta.shape, value.meta.dtype) for value in inputs]).encode())
    for call in needed(results):
        arguments = substitute([call.args, call.kwargs], Value, number_of)
        made = [value and (number_of(value), value.meta.shape, value.meta.dtype) for value in call.results]
        digest.update(repr((call.op.name(), arguments, made, call.origin and call.origin.module)).encode())
    digest.update(repr(list(map(number_of, results))).encode())
    return digest.hexdigest()


def _bytes_of(tensor: torch.Tensor) -> bytes:
    flat = tensor.resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
