"""Hooks that keep the default run short."""

import gc

import pytest

from tests.sampling import mark_unsampled_as_slow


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
