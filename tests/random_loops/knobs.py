"""Odd places from which a forward pass can read a number. Each function makes one, and returns how to use it."""

import array
import collections
import contextvars
import functools
import io
import threading
import types
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch


class Knob(NamedTuple):
    read: Callable[[], float]
    write: Callable[[float], None]


class Box:
    value = 1.0


class Slotted:
    __slots__ = ("value",)


def _attribute_of(holder, read=None):
    holder.value = 1.0
    return Knob(read or (lambda: holder.value), functools.partial(setattr, holder, "value"))


def _item_of(holder, key, read=None):
    holder[key] = 1.0
    return Knob(read or (lambda: float(holder[key])), functools.partial(holder.__setitem__, key))


def attribute():
    return _attribute_of(Box())


def slot():
    return _attribute_of(Slotted())


def class_attribute():
    kind = type("Settings", (), {})
    instance = kind()
    return _attribute_of(kind, lambda: instance.value)


def computed_name():
    holder = types.SimpleNamespace()
    return _attribute_of(holder, lambda: getattr(holder, "eulav"[::-1]))


def weak_proxy():
    proxy = weakref.proxy(box := Box())
    return _attribute_of(box, lambda: proxy.value)


def thread_local():
    return _attribute_of(threading.local())


def context_variable():
    variable = contextvars.ContextVar("knob", default=1.0)
    return Knob(lambda: variable.get(), variable.set)


def mapping_proxy():
    view = types.MappingProxyType(items := {})
    return _item_of(items, "key", lambda: view["key"])


def bound_method():
    items = {}
    return _item_of(items, "key", functools.partial(items.get, "key"))


def deque():
    return _item_of(collections.deque([0.0] * 3), 1)


def long_list():
    return _item_of([0.0] * 5000, 4500)


def c_array():
    return _item_of(array.array("d", [0.0]), 0)


def large_numpy_array():
    return _item_of(np.zeros(160_000), 150_000)


def tensor_through_numpy():
    tensor = torch.zeros(2)
    return _item_of(tensor, 1, lambda: float(tensor.numpy().sum()))


def outside_tensor():
    tensor = torch.zeros(())
    return _item_of(tensor, (), lambda: tensor)


def text_buffer():
    buffer = io.StringIO("1.00")
    return Knob(
        lambda: float(buffer.getvalue()),
        lambda value: (buffer.seek(0), buffer.write(f"{value:.2f}")),
    )


KNOBS = [
    attribute,
    slot,
    class_attribute,
    computed_name,
    weak_proxy,
    thread_local,
    context_variable,
    mapping_proxy,
    bound_method,
    deque,
    long_list,
    c_array,
    large_numpy_array,
    tensor_through_numpy,
    outside_tensor,
    text_buffer,
]
FIXED_UNTIL_BACKWARD = [outside_tensor, tensor_through_numpy, weak_proxy, long_list, text_buffer]
"""A change to one of these between a call and its backward pass may be refused. Autograd itself refuses the first."""
