"""Hooks that choose the tests to run, and keep the default run short."""

import gc
import os

import pytest

from tests.emulation import is_emulated, start_two
from tests.sampling import mark_unsampled_as_slow

# Tests neither read nor fill the user's cache. The processes that they start inherit this.
os.environ["SHARDIR_CACHE"] = "0"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hides what collecting imports from the garbage collector, which would walk it again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    mark_unsampled_as_slow(items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and is_emulated():
        pytest.skip("the emulated GPU does not model this")


@pytest.fixture
def packed_runs(monkeypatch):
    """Each run of a packed program, as its module and the counts of slots on each rank."""
    from shardir.runtime.executable import Executable

    runs, start = [], Executable._start

    def noting(self, leaves, scalars, binding, cut):
        if binding.rows is not None:
            runs.append((self.module, [given.symbols for given in binding.rows.values()]))
        return start(self, leaves, scalars, binding, cut)

    monkeypatch.setattr(Executable, "_start", noting)
    return runs


@pytest.fixture
def two_workers():
    """Has meshes of two ranks run on this process and a worker."""
    with start_two(automatic=False):
        yield
