"""Keeps the number of a tensor's rows symbolic through `torch.cat(list(tensor))`.

transformers passes the features of a batch's images around as such a list. Python's own `list`
would fix their number, and each count of images would need a program. No public hook serves, so
its modules get another `list` while a trace with symbols runs: see `builtin_lookups.py`.
"""

# `UserList` keeps its items in an attribute, which is a property here.
# pyright: reportIncompatibleVariableOverride=false

from collections import UserList
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from shardir.interop.private.sym_numbers import is_symbolic


class _AllRows:
    """The one item that torch's C++ finds in a `RowList`, which makes it ask what to do."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        whole = args[0].whole if args and isinstance(args[0], RowList) else None
        is_along_rows = (*args[1:], *kwargs.values()) in ((), (0,))
        if func is torch.cat and whole is not None and is_along_rows:
            return torch.cat([whole.flatten(0, 1)])
        return func(*map(_plain, args), **{key: _plain(each) for key, each in kwargs.items()})


def _plain(value: Any) -> Any:
    return value.data if isinstance(value, RowList) else value


class RowList(UserList[torch.Tensor], list[Any]):  # pyright: ignore
    """Stands for `list(tensor)`. Any use of its items or its length makes that list after all."""

    def __init__(self, rows: Any) -> None:
        list.__init__(self, [_AllRows()])
        self._whole: torch.Tensor | None = rows
        if not isinstance(rows, torch.Tensor):  # `UserList` makes its slices and sums in this way
            self._whole = None
            self.data = list(rows)

    @cached_property
    def data(self) -> list[torch.Tensor]:
        assert self._whole is not None
        return list(self._whole)

    @property
    def whole(self) -> torch.Tensor | None:
        """The tensor, as long as nothing can have changed the list."""
        return None if "data" in vars(self) else self._whole

    def __reduce_ex__(self, protocol: object) -> Any:
        """Has a call that returns it give an ordinary list, of that call's length."""
        return list, (self.data if self.whole is None else self.whole,)


class JoinedList(RowList):
    """Stands for pieces of unknown sizes. Its tensor has one row, in which they lie end to end.

    Only `torch.cat` can take it.
    """

    @cached_property
    def data(self) -> list[torch.Tensor]:
        raise TypeError("the features of single images are read, whose sizes are values")

    def __reduce_ex__(self, protocol: object) -> Any:
        return list, (self.data,)


class _ActingAsList(type):
    """The metaclass that makes calls, checks and subscripts of `_List` act as those of `list`."""

    def __call__(cls, items: Any = ()) -> Any:
        has_open_rows = isinstance(items, torch.Tensor) and items.ndim > 1
        return RowList(items) if has_open_rows and is_symbolic(items.shape[0]) else list(items)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, list)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, list)

    def __getitem__(cls, argument: Any) -> Any:
        return list[argument]


class _List(metaclass=_ActingAsList):
    """Like `list`, except that it makes a `RowList` of a tensor whose first dim is symbolic."""


def list_for(module: str) -> type | None:
    """Returns what stands for `list` in the module with this name, or None for Python's own."""
    return _List if module.startswith("transformers.models.") else None
