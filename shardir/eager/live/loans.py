"""Lending a live tensor's whole value to code that works through an address.

A Triton kernel and safetensors are such code. A loan is a gathered copy, and what the borrower
changes in it is found by comparing it with a second copy.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from shardir.eager.live.storage import Storage, Write
from shardir.interop.private.tracing import untraced
from shardir.runtime.shards import ByRank, Shards, dense

_loans: WeakKeyDictionary[Storage, _Loan] = WeakKeyDictionary()


def lend(storage: Storage) -> torch.Tensor:
    """Returns the whole value on the storage's device, at an address that holds until `end_loans`.

    Collective. What the borrower writes there reaches the shards when the storage is next used.
    """
    with untraced(), torch.inference_mode(False):
        loan = _loans.get(storage)
        if loan is None:
            loan = _loans[storage] = _Loan(storage)
        elif storage.unsettled != loan.collect:
            loan.refresh()
    storage.unsettled = loan.collect
    return loan.memory


def end_loans() -> None:
    """Writes back what the borrowers have changed, and frees the lent copies."""
    while _loans:
        _loans.popitem()[1].collect()


class _Loan:
    """A storage's lent value, with a copy of it that shows what the borrower has changed."""

    def __init__(self, storage: Storage) -> None:
        self._storage = ref(storage)
        self.memory = storage.read().whole().clone(memory_format=torch.contiguous_format)
        self._as_lent = self.memory.clone()

    def refresh(self) -> None:
        """Brings the lent value up to date with the storage, at the same address. Collective."""
        self.collect()
        if storage := self._storage():
            self.memory.copy_(self._as_lent.copy_(storage.read().whole()))

    def collect(self) -> None:
        """Writes the elements that the borrower has changed.

        The others keep the digits of a master weight.
        """
        if (storage := self._storage()) is None:
            return
        if storage.unsettled == self.collect:
            storage.unsettled = None
        with untraced():
            is_changed = (_bytes_of(self.memory) != _bytes_of(self._as_lent)).any(-1)
            if is_changed.any():
                merged = self._merged(storage.best, is_changed)
                storage.write(merged, Write("a write through data_ptr()", ()))
                self._as_lent.copy_(self.memory)

    def _merged(self, old: Shards, is_changed: torch.Tensor) -> Shards:
        masks = Shards.cut_from(is_changed, old.world, old.layout).tensors
        new = Shards.cut_from(self.memory, old.world, old.layout).tensors
        (merged,) = old.world.map(partial(_where, masks, new, old.tensors))
        return Shards(old.world, old.layout, merged)


def _where(masks: ByRank, new: ByRank, old: ByRank, rank: int) -> list[torch.Tensor]:
    return dense([new[rank].where(masks[rank], old[rank])])


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns each element as a row of bytes, so that NaN compares equal to itself."""
    return tensor.view(-1).view(torch.uint8).view(*tensor.shape, tensor.itemsize)


@dataclass(frozen=True)
class StorageHandle:
    """What a live tensor's `untyped_storage()` returns.

    Libraries compare the storages of all weights to find ties, and with this class that gathers
    none. Any other use goes to the lent value.
    """

    _storage: Storage

    @property
    def device(self) -> torch.device:
        return self._storage.world.device

    def data_ptr(self) -> Address:
        return Address(self._storage)

    def nbytes(self) -> int:
        return math.prod(self._storage.shape) * self._storage.dtype.itemsize

    size = nbytes

    def __getattr__(self, name: str) -> Any:
        return getattr(lend(self._storage).untyped_storage(), name)


@dataclass(frozen=True, eq=False)
class Address:
    """Where a storage's lent value is.

    The loan is made only when the address is turned into a number.
    """

    _storage: Storage
    _offset: int = 0

    def __index__(self) -> int:
        return lend(self._storage).data_ptr() + self._offset

    def __add__(self, offset: int) -> Address:
        return Address(self._storage, self._offset + offset)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Address):
            return (self._storage, self._offset) == (other._storage, other._offset)
        loan = _loans.get(self._storage)
        return loan is not None and loan.memory.data_ptr() + self._offset == other

    def __hash__(self) -> int:
        return hash((self._storage, self._offset))
