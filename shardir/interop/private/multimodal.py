"""The private names of transformers that its vision-language models need.

No public hook serves: only `generate` encodes images ahead of a call, and only flash attention is
given the limits of an encoder's windows as a tensor.
"""

import inspect
import sys
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from shardir.interop.private.patching import replacing, required

PIXELS = ("pixel_values", "pixel_values_images", "pixel_values_videos", "image_patches")
"""The arguments that hold what an encoder takes."""
NOT_READ = ("last_hidden_state", "hidden_states", "attentions")
"""An encoder's results that the model only returns."""
_ASKS_FOR_FLASH = "is_flash_attention_requested"


def encoded_inputs(
    model: Any, arguments: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the encoders' outputs by modality, and the arguments that no encoder has taken."""
    others = required(model, "_prepare_multimodal_encoder_kwargs_for_generation")(dict(arguments))
    return others.pop("mm_encoder_outputs"), others


def is_stock(model: Any) -> bool:
    """Returns whether nothing of the user's would see the arguments of the model inside."""
    base = model.base_model
    forward = getattr(base.forward, "_forward", base.forward)
    return is_stock_forward(base, forward) and not (base._forward_pre_hooks or base._forward_hooks)


def is_stock_forward(module: Any, forward: Callable[..., Any]) -> bool:
    """Returns whether `forward` is that of the module's class, and all of its code the library's.

    A patch may have copied its names with `functools.wraps`, but not its globals.
    """

    def is_foreign(function: Any) -> bool:
        home = getattr(function, "__globals__", {}).get("__name__", "")
        return not home.startswith(("transformers.", "torch."))

    function = type(module).forward
    is_own = getattr(forward, "__func__", None) is function
    is_of_model = str(function.__module__).startswith("transformers.models.")
    return is_own and is_of_model and not is_foreign(inspect.unwrap(function, stop=is_foreign))


@contextmanager
def masking_windows(
    modules: Iterable[torch.nn.Module], has_no_values: Callable[[Any], bool]
) -> Generator[None]:
    """Has an encoder attend within its windows by a mask, in place of a loop over them.

    The loop needs the windows' lengths as Python numbers. The code beside it, which is meant for
    flash attention, only passes their limits on. So that is taken, and `sdpa` gets a comparison of
    each position's window, from which the compiler finds the same windows again.
    """
    names = {type(module).__module__ for module in modules}
    files = (sys.modules[name] for name in sorted(names) if name.startswith("transformers.models."))
    asking = [file for file in files if {_ASKS_FOR_FLASH, "get_max_seqlen"} <= vars(file).keys()]
    with ExitStack() as stack:
        for file in asking:
            ask = partial(_takes_limits, getattr(file, _ASKS_FOR_FLASH), has_no_values)
            stack.enter_context(replacing(file, _ASKS_FOR_FLASH, ask))
        if asking:
            table = required(sys.modules["transformers.modeling_utils"], "ALL_ATTENTION_FUNCTIONS")
            find = partial(_interface, table.get_interface)
            stack.enter_context(replacing(table, "get_interface", find))
        yield


class _Sdpa:
    """transformers' `sdpa`, which honours the limits of windows once it `expects_limits`."""

    def __init__(self, attend: Callable[..., Any]) -> None:
        self.attend = attend
        self.expects_limits = False

    def __call__(self, module: Any, query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.expects_limits:
            limits = kwargs["cu_seq_lens_q"]
            is_plain = kwargs["attention_mask"] is None and kwargs["is_causal"] is False
            if not is_plain or kwargs["cu_seq_lens_k"] is not limits:
                raise NotImplementedError("attention within windows, beside another mask")
            positions = torch.arange(query.shape[2], dtype=limits.dtype, device=limits.device)
            windows = torch.bucketize(positions, limits, right=True)[None]
            kwargs["attention_mask"] = windows[:, None, :, None] == windows[:, None, None, :]
        return self.attend(module, query, *args, **kwargs)


def _interface(original: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
    found = original(name, *args, **kwargs)
    has_limits = "cu_seqlens" in sys._getframe(1).f_code.co_varnames
    return _Sdpa(found) if name == "sdpa" and has_limits else found


def _takes_limits(
    original: Callable[..., bool], has_no_values: Callable[[Any], bool], *args: Any, **kwargs: Any
) -> bool:
    variables = sys._getframe(1).f_locals
    attend = variables.get("attention_interface")
    # One draw for all windows would give other numbers than one for each.
    draws = getattr(variables.get("self"), "attention_dropout", 0)
    if isinstance(attend, _Sdpa) and not draws and has_no_values(variables.get("cu_seqlens")):
        attend.expects_limits = True
        return True
    return original(*args, **kwargs)
