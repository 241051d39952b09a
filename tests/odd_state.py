"""Odd ways for a loss to read a weight that the loop changes. Each returns `read()` and `write(value)`."""

import array
import builtins
import collections
import contextvars
import ctypes
import dataclasses
import enum
import functools
import importlib
import io
import json
import logging
import mmap
import multiprocessing
import operator
import os
import sqlite3
import sys
import threading
import time
import types
import weakref

import numpy as np
import pandas as pd
import torch

GUARDED = []
"""Guards compare these in full, so the trace is reused."""
UNGUARDED = []
"""These are traced at every step."""
WEIGHT = 1.0


def guarded(case):
    GUARDED.append(case)
    return case


def unguarded(case):
    UNGUARDED.append(case)
    return case


class Box:
    def __init__(self):
        self.weight = 1.0


def setter(owner, name="weight"):
    return functools.partial(setattr, owner, name)


def item_setter(owner, key=0):
    return functools.partial(operator.setitem, owner, key)


def set_global(value):
    globals()["WEIGHT"] = value


@guarded
def thread_local(_):
    local = threading.local()
    return lambda: getattr(local, "weight", 1.0), setter(local)


@guarded
def context_variable(_):
    variable = contextvars.ContextVar("weight", default=1.0)
    return lambda: variable.get(), variable.set


@guarded
def array_of_a_megabyte(_):
    table = np.ones(150_000)
    return lambda: float(table[-1]), item_setter(table, -1)


@guarded
def record_of_an_array(_):
    table = np.ones(2, dtype=[("weight", "f8")])
    row = table[1]
    return lambda: float(row["weight"]), item_setter(table["weight"], 1)


@guarded
def mask_of_an_array(_):
    table = np.ma.array([1.0, 3.0], mask=[False, True])
    return lambda: float(table.sum()), lambda value: item_setter(table.mask, 1)(value == 1)


@guarded
def array_of_the_standard_library(_):
    table = array.array("d", [1.0])
    return lambda: table[0], item_setter(table)


@guarded
def c_double(_):
    number = ctypes.c_double(1.0)
    return lambda: number.value, setter(number, "value")


@guarded
def shared_value(_):
    number = multiprocessing.RawValue("d", 1.0)
    return lambda: number.value, setter(number, "value")


@guarded
def long_list(_):
    table = [1.0] * 5000
    return lambda: table[4999], item_setter(table, 4999)


@guarded
def environment(_):
    return lambda: float(os.environ.get("LOSS_WEIGHT", 1)), lambda value: os.environ.update(
        LOSS_WEIGHT=str(value)
    )


@guarded
def getenv(_):
    return lambda: float(os.getenv("LOSS_WEIGHT", "1")), lambda value: os.environ.update(
        LOSS_WEIGHT=str(value)
    )


@guarded
def computed_name(_):
    owner = types.SimpleNamespace(part0=Box())
    return lambda: getattr(owner, f"part{len(())}").weight, setter(owner.part0)


@guarded
def computed_name_with_a_threshold(_):
    owner = types.SimpleNamespace(level0=1.0)
    return lambda: 1 + (getattr(owner, f"level{len(())}") > 2.5), setter(owner, "level0")


@guarded
def all_attributes(_):
    box = Box()
    return lambda: sum(vars(box).values()), lambda value: setattr(box, f"added{value}", value)


@guarded
def instance_dict(_):
    owner = types.SimpleNamespace(inner=types.SimpleNamespace(w0=1.0))
    return lambda: owner.inner.__dict__[f"w{len(())}"], setter(owner.inner, "w0")


@guarded
def replaced_dict(_):
    box = Box()
    return lambda: box.weight, lambda value: setattr(box, "__dict__", {"weight": value})


@guarded
def replaced_class(_):
    box = Box()
    Box.extra = 1.0
    return lambda: box.extra, lambda value: setattr(
        box, "__class__", type("Other", (Box,), {"extra": value})
    )


@guarded
def dataclass_as_dict(_):
    config = dataclasses.make_dataclass("Config", ["odd_field"])(1.0)
    return lambda: sum(dataclasses.asdict(config).values()), setter(config, "odd_field")


@guarded
def format_field(_):
    box = types.SimpleNamespace(odd_field=1.0)
    return lambda: float("{0.odd_field}".format(box)), setter(box, "odd_field")  # noqa: UP030, UP032


@guarded
def class_attribute_added_later(_):
    class Settings:
        pass

    return lambda: getattr(
        Settings, "late", 1.0
    ), lambda value: value != 1 and setattr(Settings, "late", value)


@guarded
def special_method_with_a_closure(_):
    state = [1.0]

    class Table:
        def __getitem__(self, index):
            return state[index]

    table = Table()
    return lambda: table[0], item_setter(state)


@guarded
def default_argument(_):
    def read(weight=1.0):
        return weight

    return read, lambda value: setattr(read, "__defaults__", (value,))


@guarded
def member_of_an_enum(_):
    member = enum.Enum("Kind", "A").A
    return lambda: member.weight, setter(member)


@guarded
def read_only_view(_):
    table = {"weight": 1.0}
    view, values = types.MappingProxyType(table), table.values()
    return lambda: view["weight"] * sum(values), item_setter(table, "weight")


@guarded
def default_factory(_):
    table = collections.defaultdict(float)
    return lambda: table.default_factory(), lambda value: setattr(
        table, "default_factory", lambda: value
    )


@guarded
def cached_singleton(_):
    settings = functools.cache(lambda: Box())
    return lambda: settings().weight, lambda value: setattr(settings(), "weight", value)


@guarded
def bounded_cache(_):
    settings = functools.lru_cache(maxsize=2)(lambda: Box())
    return lambda: settings().weight, lambda value: setattr(settings(), "weight", value)


@guarded
def cache_that_the_trace_fills(_):
    box, root = Box(), functools.lru_cache(lambda number: {"root": number**0.5})
    return lambda: box.weight * root(4)["root"], setter(box)


@guarded
def cache_that_the_loop_fills_again(_):
    box = Box()
    weight = functools.cache(lambda: box.weight)
    return lambda: weight(), lambda value: (setter(box)(value), weight.cache_clear(), weight())


@guarded
def module_imported_inside(_):
    def read():
        from tests.odd_state import WEIGHT

        return WEIGHT

    return read, set_global


@guarded
def attribute_of_a_library(_):
    return lambda: torch.odd_weight, setter(torch, "odd_weight")


@guarded
def built_in_name(_):
    return lambda: ODD_WEIGHT, setter(builtins, "ODD_WEIGHT")  # noqa: F821


@guarded
def level_of_a_logger(_):
    logger = logging.getLogger("odd.child")
    return lambda: logger.getEffectiveLevel(), lambda value: logging.getLogger("odd").setLevel(
        int(value)
    )


@guarded
def event(_):
    flag = threading.Event()
    return lambda: 1 + flag.is_set(), lambda value: flag.set() if value > 2 else flag.clear()


@guarded
def switch_of_torch(_):
    write = setter(torch.backends.cudnn, "benchmark")
    return lambda: 1 + torch.backends.cudnn.benchmark, lambda value: write(value == 2)


@guarded
def state_behind_a_lock(_):
    box, lock = Box(), threading.RLock()

    def read():
        with lock:
            return box.weight

    return read, setter(box)


@unguarded
def weak_proxy(_):
    box = Box()
    proxy = weakref.proxy(box)
    return lambda: proxy.weight, setter(box)


@unguarded
def weak_dictionary(_):
    box = Box()
    table = weakref.WeakValueDictionary(box=box)
    return lambda: table["box"].weight, setter(box)


@unguarded
def data_frame(_):
    frame = pd.DataFrame({"weight": [1.0]}, index=["main"])
    return lambda: float(frame.loc["main", "weight"]), item_setter(frame.loc, ("main", "weight"))


@unguarded
def huge_array(_):
    table = np.ones(3_000_000)
    return lambda: float(table[-1]), item_setter(table, -1)


@unguarded
def array_of_objects(_):
    table = np.array([Box()])
    return lambda: table[0].weight, setter(table[0])


@unguarded
def long_list_of_objects(_):
    table = [Box() for _ in range(5000)]
    return lambda: table[-1].weight, setter(table[-1])


@unguarded
def path(folder):
    file = folder / "weight"
    return lambda: float(file.read_text()), lambda value: file.write_text(str(value))


@unguarded
def json_file(folder):
    name = str(folder / "weight")

    def read():
        with open(name) as file:
            return json.load(file)

    return read, lambda value: (folder / "weight").write_text(str(value))


@unguarded
def file_that_exists(folder):
    name = str(folder / "3.0")
    return lambda: 1 + os.path.exists(name), lambda value: (folder / str(value)).touch()


@unguarded
def numpy_file(folder):
    name = str(folder / "weight.npy")
    return lambda: float(np.load(name)), lambda value: np.save(name, value)


@unguarded
def open_file(_):
    file = io.StringIO()
    return lambda: float(file.read(1)), lambda value: (
        file.write(str(int(value)) * 9),
        file.seek(file.tell() - 9),
    )


@unguarded
def mapped_memory(_):
    memory = mmap.mmap(-1, 8)
    return lambda: memory[0], lambda value: item_setter(memory)(int(value))


@unguarded
def database(_):
    connection = sqlite3.connect(":memory:")

    def write(value):
        connection.execute(f"pragma user_version = {int(value)}")

    return lambda: connection.execute("pragma user_version").fetchone()[0], write


@unguarded
def clock(_):
    deadline = [0.0]
    return lambda: 1 + (time.time() > deadline[0]), lambda value: item_setter(deadline)(
        1e99 if value < 3 else 0
    )


@unguarded
def all_globals(_):
    return lambda: globals()["weight".upper()], set_global


@unguarded
def evaluated_text(_):
    return lambda: eval("WEIGHT"), set_global


@unguarded
def table_of_modules(_):
    return lambda: sys.modules[__name__].WEIGHT, set_global


@unguarded
def import_by_name(_):
    return lambda: importlib.import_module(__name__).WEIGHT, set_global


@unguarded
def attribute_getter(_):
    owner, get = types.SimpleNamespace(inner=Box()), operator.attrgetter("inner.weight")
    return lambda: get(owner), setter(owner.inner)


@unguarded
def other_thread(_):
    box = Box()

    def read():
        seen = []
        thread = threading.Thread(target=lambda: seen.append(box.weight))
        thread.start()
        thread.join()
        return seen[0]

    return read, setter(box)
