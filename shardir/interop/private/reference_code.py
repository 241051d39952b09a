"""Making libraries pass over their GPU kernels for shardir's tensors, and run PyTorch code.

A kernel needs whole tensors with addresses, while the PyTorch code can be traced and sharded. No
public hook serves: the libraries choose by the device alone, and their environment variables hold
for the whole process. Here their choice stays as it is for ordinary tensors.
"""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch.nn import Module

from shardir.interop.private.patching import replacing, required, wrapping
from shardir.interop.private.tracing import is_recording
from shardir.passes.remarks import remark_at

_patches: dict[str, object] = {}
"""The lasting patches, by the name of their module. A patch would be undone if it were freed."""
_passed_over: set[str] = set()
"""The functions of installed packages that were not called, for a remark."""


def prefer_reference_code() -> None:
    """Patches the libraries that have been imported.

    The patches last, since live tensors also meet these libraries in a loss or a backward pass.
    """
    if "kernels" in sys.modules:
        for cls in _subclasses(Module):
            if "kernel_layer_name" in vars(cls) and "_call_impl" not in vars(cls):
                cls._call_impl = _call_layer
    _wrap_for_good(
        "transformers.integrations.hub_kernels", "is_torchdynamo_exporting", _passing_over_packages
    )
    _wrap_for_good("trl.trainer.utils", "_supports_trl_loss_kernel", _only_for_ordinary_tensors)


@contextmanager
def without_kernels() -> Generator[None]:
    """Turns off, for a trace, the choices of kernels that no look at a tensor can steer.

    - `eval()` would download the Hub's kernels. The variable `DISABLE_KERNEL_MAPPING` is read only
      on import, and a model's `KernelConfig` overrides an empty `use_kernel_mapping`.
    - TRL asks only whether Triton is installed.
    - transformers' `set_experts_implementation` would change the config of the user's model.
    """
    with (
        wrapping(_hub_module(), "_DISABLE_KERNEL_MAPPING", lambda _: True),
        wrapping("trl.kernels.chunked_logprob", "_TRITON_AVAILABLE", lambda _: False),
        wrapping(
            "transformers.integrations.moe", "get_best_experts_implementation", lambda _: _grouped
        ),
    ):
        yield
    for name in sorted(_passed_over):
        _remark_on(name)


def _grouped(*_: object) -> str:
    """Returns the name of transformers' implementation of experts that can be sharded.

    On a GPU it would otherwise copy an expert for each of a few tokens, which gathers experts that
    are split.
    """
    return "grouped_mm"


@cache
def _remark_on(name: str) -> None:
    """Tells the user, once, that an installed kernel is not used."""
    remark_at(
        None,
        f"{name} runs as transformers' PyTorch code, since the installed kernel cannot be sharded",
    )


def _wants_reference(items: Iterable[object]) -> bool:
    """Returns whether a call with these arguments is being traced, or has a live tensor."""
    if torch.compiler.is_dynamo_compiling():  # some other model, whose graph must not break here
        return False
    return is_recording() or any(map(_is_live, items))


def _is_live(item: object) -> bool:
    """Returns whether shardir handles the ops of `item`, which may be of a class of the user's."""
    handler = getattr(type(item), "__torch_dispatch__", None)
    return (getattr(handler, "__module__", None) or "").startswith("shardir.")


def _subclasses(cls: type) -> Iterator[Any]:
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _subclasses(subclass)


def _hub_module() -> str:
    """Returns the name of the module of `kernels` that swaps layers. It varies by release."""
    repository = getattr(sys.modules.get("kernels"), "LayerRepository", None)
    return repository.__module__ if repository else ""


def _call_layer(layer: Module, *args: Any, **kwargs: Any) -> Any:
    """Calls a layer with its class's `forward`, if `kernels` has replaced that and it matters.

    This cannot be settled once, since each `train()` or `eval()` replaces `forward` anew.
    """
    name = None if torch.compiler.is_dynamo_compiling() else _holder_of_kernel(layer)
    if name is None or not _wants_reference([*args, *kwargs.values(), *layer.parameters()]):
        return Module._call_impl(layer, *args, **kwargs)
    with replacing(layer, name, MethodType(type(layer).forward, layer)):
        return Module._call_impl(layer, *args, **kwargs)


def _holder_of_kernel(layer: Module) -> str | None:
    """Returns the name of the layer's attribute that has the Hub's kernel, if any has.

    accelerate's hooks move it, and a user may have replaced it.
    """
    attributes = vars(layer)
    name = "_old_forward" if "_hf_hook" in attributes else "forward"
    forward = attributes.get(name)
    if "_kernel_repo" not in attributes or not isinstance(forward, MethodType):
        return None
    kernel = required(sys.modules[_hub_module()], "_CACHED_LAYER").get(attributes["_kernel_repo"])
    return name if kernel is None or forward.__func__ is kernel.forward else None


def _wrap_for_good(module_name: str, name: str, wrap: Callable[[Any], Any]) -> None:
    if module_name in sys.modules and module_name not in _patches:
        patch = wrapping(module_name, name, wrap)
        patch.__enter__()
        _patches[module_name] = patch


def _passing_over_packages(is_exporting: Callable[[], bool]) -> Callable[[], bool]:
    """Returns an `is_torchdynamo_exporting` that is also true for calls on shardir's tensors.

    transformers calls its own code in place of `mamba_ssm`, `causal_conv1d` and `fla` while a model
    is exported. Its question has no arguments, so those of the call are read from the caller's
    frame.
    """

    def takes_reference() -> bool:
        if torch.compiler.is_dynamo_compiling():
            return is_exporting()
        caller = sys._getframe(1).f_locals
        args = caller.get("args", ())
        kwargs = caller.get("kwargs", {})
        # Only the packages keep packed sequences apart.
        is_packed = kwargs.get("cu_seqlens") is not None or kwargs.get("seq_idx") is not None
        if is_packed or not _wants_reference([*args, *kwargs.values()]):
            return is_exporting()
        _passed_over.add(caller.get("func_name", "a function"))
        return True

    return takes_reference


def _only_for_ordinary_tensors(supports_kernel: Callable[..., bool]) -> Callable[..., bool]:
    def supports(*tensors: Any, **others: Any) -> bool:
        if _wants_reference([*tensors, *others.values()]):
            return False
        return supports_kernel(*tensors, **others)

    return supports
