"""Freeing the source of a function that torch.fx has generated.

torch.fx keeps each for ever, and has no public way to drop one.
"""

import linecache
import weakref

from torch import fx
from torch.fx.graph_module import _loader


def forget_source_with(module: fx.GraphModule) -> None:
    """Drops the source of a module's present `forward` when the module is freed."""
    weakref.finalize(module, _forget, module.forward.__code__.co_filename).atexit = False


def _forget(file: str) -> None:
    _loader.eval_cache.pop(file, None)
    linecache.cache.pop(file, None)
