"""What transformers must do differently while a model is traced."""

import sys
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from shardir.interop.private.patching import required, wrapping

_MODULE = "transformers.utils.import_utils"
_CAPTURING = "transformers.utils.output_capturing"
_EXPERTS = "transformers.integrations.moe"


def reporting_as_fake(has_no_values: Callable[[Any], bool]) -> AbstractContextManager[None]:
    """Makes transformers' own `is_tracing(x)` true for the tensors that `has_no_values` picks.

    transformers asks that before each shortcut that reads values, such as dropping a mask of ones,
    and its general path gives the same result. Nothing is known of other callers, so they get eager
    PyTorch's answer.

    No public hook serves: `is_tracing` knows a fixed list of tracers. Posing as one, say by
    `torch.compiler.is_compiling()`, would change the answer for those other callers too.
    """

    def is_fake_tensor(original: Callable[[Any], bool], x: Any) -> bool:
        return original(x) or (_caller_package() == "transformers" and has_no_values(x))

    return wrapping(_MODULE, "is_fake_tensor", lambda original: partial(is_fake_tensor, original))


def summing_experts_at_once() -> AbstractContextManager[None]:
    """Has transformers weigh its experts' results for all tokens at once.

    It works in chunks of tokens, to bound one device's memory, and no option reaches their size. A
    trace has the global batch, so that would be hundreds of slices across the split of the tokens,
    in every layer.
    """

    def in_one_chunk(original: Callable[..., Any]) -> Callable[..., Any]:
        return partial(original, chunk_bytes=1 << 62)

    return wrapping(_EXPERTS, "_weighted_sum", in_one_chunk)


def outputs_being_collected() -> tuple[str, ...]:
    """Returns what a model of transformers that is running collects from its layers, by name."""
    collector = _collector()
    return tuple((collector and collector.get()) or ())


@contextmanager
def guarding_collected_outputs(refuse: Callable[[str], Any]) -> Generator[None]:
    """Calls `refuse` with its name if a hook would add an output for a model outside the block.

    Such a model's Python runs around a compiled part. It collects in a variable of the library's,
    where no guard looks, so the hook's work would not be repeated at later calls.
    """

    class Tripwire(dict[str, Any]):
        def __getitem__(self, name: str) -> Any:
            return refuse(name)

    collector = _collector()
    names = outputs_being_collected()
    token = names and collector.set(Tripwire.fromkeys(names))
    try:
        yield
    finally:
        if token:
            collector.reset(token)


def _collector() -> Any:
    module = sys.modules.get(_CAPTURING)
    return module and required(module, "_active_collector")


def without_idle_repeats(hooks: Mapping[Any, Any]) -> dict[Any, Any]:
    """Returns a table of hooks without those that only do again what the one before has done.

    Each `gradient_checkpointing_enable()` adds a hook that makes the embeddings require a gradient,
    and leaves the earlier ones. TRL calls it after every generation, so the table would never be
    the same twice.
    """
    pairs = zip(hooks.items(), [None, *hooks.values()], strict=False)
    return {key: hook for (key, hook), previous in pairs if not _is_idle_repeat(hook, previous)}


def _is_idle_repeat(hook: object, previous: object) -> bool:
    code = getattr(hook, "__code__", None)
    if code is None or code is not getattr(previous, "__code__", None):
        return False
    return code.co_qualname.startswith("PreTrainedModel.enable_input_require_grads.")


def _caller_package() -> str:
    """Returns the package of the code that has asked `is_tracing` or `is_fake_tensor`."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") in (__name__, _MODULE):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0]
