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
def two_workers():
    """Has meshes of two ranks run on this process and a worker."""
    with start_two(automatic=False):
        yield
