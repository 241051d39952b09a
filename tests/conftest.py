"""Keeps Python's garbage collector from walking the libraries again and again."""

import gc

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports torch and transformers: a million objects that stay alive to the end."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
