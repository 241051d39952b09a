"""`from_pretrained` under `lazy_init`: it reads the files' headers, and none of the weights.

Each rank reads its own slices later. transformers' own loader runs, on lazy tensors, so names,
dtypes, fused experts, tying and its report stay its own. It has no public hook between finding the
files and reading them, and neither has PEFT, so their loaders are patched for the block.
"""

import hashlib
import os
import weakref
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers.modeling_utils import PreTrainedModel, load_state_dict

from shardir.checkpoint import safetensors
from shardir.checkpoint.chunks import Stored, one_chunk
from shardir.checkpoint.deferred import DeferredRead
from shardir.checkpoint.files import Folder
from shardir.frontend.tracing.lazy import Initializers
from shardir.frontend.tracing.sources import error_here
from shardir.frontend.tracing.unread import comes_from_files
from shardir.interop.private import tracing as internals
from shardir.interop.private.bitsandbytes_parameters import accept_wrappers
from shardir.interop.private.patching import replacing, required, wrapping
from shardir.support.errors import ShardirError

_DEFERRABLE = ("bitsandbytes", "torchao")
"""The methods of quantization whose own code runs on lazy tensors."""
_SAMPLES = 64
"""At how many places `_WeightFile.fingerprint` reads a file."""
_SAMPLE_BYTES = 1 << 10


@contextmanager
def deferring_loads(recorder: Initializers) -> Generator[None]:
    """Returns a block in which a pretrained model's weights are lazy tensors of `recorder`."""

    def defer_adapter(stock: Callable[..., Any]) -> Callable[..., Any]:
        return partial(_load_adapter, recorder, stock)

    with ExitStack() as stack:
        for name, method in _deferring_methods(recorder).items():
            stack.enter_context(replacing(PreTrainedModel, name, method))
        stack.enter_context(wrapping("transformers.modeling_utils", "get_hf_quantizer", _unplaced))
        stack.enter_context(wrapping("peft.peft_model", "load_peft_weights", defer_adapter))
        stack.enter_context(register_module_forward_pre_hook(_refuse_call))
        yield


def _deferring_methods(recorder: Initializers) -> dict[str, Any]:
    """Returns the replacements for the three methods by which a `PreTrainedModel` is loaded."""
    stock_from_pretrained = required(PreTrainedModel, "from_pretrained").__func__
    stock_load = required(PreTrainedModel, "_load_pretrained_model")
    stock_finalize = required(PreTrainedModel, "_finalize_model_loading")

    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        # transformers builds the model on the meta device, where its initializers draw no numbers,
        # so there is nothing to record. The mesh places the model, and not a `device_map`.
        in_one_thread = mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
        with internals.untraced(), in_one_thread:
            return stock_from_pretrained(cls, *args, **kwargs | {"device_map": None})

    def load(
        model: Any,
        state_dict: Any,
        checkpoint_files: Any,
        load_config: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        _require_deferrable(load_config.hf_quantizer)
        accept_wrappers()  # only now has transformers imported its quantizer's library
        if state_dict is None:
            stored: dict[str, Stored] = {}
            for file in checkpoint_files or ():
                stored |= _tensors_in(file)
            state_dict = _unread(recorder, stored)
        return stock_load(model, state_dict, checkpoint_files, load_config, *args, **kwargs)

    def finalize(model: Any, *args: Any, **kwargs: Any) -> Any:
        # The weights that the files lack are initialized here, so this part is recorded.
        with recorder.recording():
            return stock_finalize(model, *args, **kwargs)

    return {
        "from_pretrained": classmethod(from_pretrained),
        "_load_pretrained_model": staticmethod(load),
        "_finalize_model_loading": staticmethod(finalize),
    }


def _load_adapter(
    recorder: Initializers, load: Callable[..., Any], *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Returns an adapter's weights as lazy tensors, although `load` reads them at once.

    An adapter is small, so that is no harm. But ordinary tensors would be recorded as constants,
    and so be written into the program.
    """
    with internals.untraced():
        tensors = load(*args, **kwargs)
        stored = {name: _in_memory(tensor.cpu().contiguous()) for name, tensor in tensors.items()}
        return _unread(recorder, stored)


def _unread(recorder: Initializers, stored: dict[str, Stored]) -> dict[str, Any]:
    """Returns a state dict of lazy tensors, each of which will read one stored tensor."""
    return {name: recorder.unread(DeferredRead.of(tensor)) for name, tensor in stored.items()}


def _in_memory(tensor: torch.Tensor) -> Stored:
    """Returns a tensor as a stored one. Its source is a digest, which the ranks can compare."""
    digest = hashlib.blake2b(safetensors.bytes_of(tensor), digest_size=16).hexdigest()
    return one_chunk(tuple(tensor.shape), tensor.dtype, lambda: tensor, (digest,))


def _unplaced(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a `get_hf_quantizer` that drops the `device_map` with which a quantizer answers."""
    return lambda *args, **kwargs: (*stock(*args, **kwargs)[:2], None)


def _require_deferrable(quantizer: Any) -> None:
    if quantizer is None or getattr(quantizer.quantization_config, "dequantize", False):
        return
    if quantizer.quantization_config.quant_method not in _DEFERRABLE:
        raise error_here(
            "lazy_init cannot defer the load of a quantized model, unless it is by bitsandbytes or "
            "torchao; load it outside the block"
        )


def _refuse_call(module: torch.nn.Module, _: object) -> None:
    """Raises if `module` is a pretrained model whose weights are still unread."""
    if isinstance(module, PreTrainedModel) and any(map(comes_from_files, module.parameters())):
        raise error_here(
            f"{type(module).__name__} is called inside lazy_init, where it has no weights yet; "
            "call it once it is distributed. A trainer does this for "
            "precompute_ref_log_probs=True, so leave that out"
        )


def _tensors_in(file: str) -> dict[str, Stored]:
    """Returns a file's tensors, unread.

    Their sources name the file by its content, since each node may keep it in another folder.
    """
    source = _WeightFile(Path(os.path.realpath(file)))
    if str(file).endswith(".safetensors"):
        tensors = safetensors.read_tensors(source, source.name)
    else:  # a pickle, whose tensors are mapped into memory and not read
        tensors = {name: _mapped(source, tensor) for name, tensor in load_state_dict(file).items()}
    mark = source.fingerprint()
    return {name: tensor._replace(sources=(f"{mark}:{name}",)) for name, tensor in tensors.items()}


def _mapped(source: "_WeightFile", tensor: torch.Tensor) -> Stored:
    """Returns a tensor that is mapped from `source` as a stored one."""

    def read() -> torch.Tensor:
        source.require_unchanged()
        return tensor

    return one_chunk(tuple(tensor.shape), tensor.dtype, read, ())


class _WeightFile(Folder):
    """A file of weights, which stays open for as long as a lazy tensor may read it.

    So it may be deleted or renamed over meanwhile. If it is rewritten in place, a read raises.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path.parent)
        self.name = path.name
        self._file = self._open(self.name)
        self._version = self._current_version()
        weakref.finalize(self, self._file.close)

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        self.require_unchanged()
        super().read_into(name, offset, buffer)

    def require_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise ShardirError(
                f"{self.path / self.name} has changed since from_pretrained, which did not "
                "read it yet"
            )

    def fingerprint(self) -> str:
        """Returns a digest of samples of the file. A full hash would need a full read."""
        size = self.size(self.name)
        digest = hashlib.blake2b(str(size).encode(), digest_size=16)
        stride = max(size // _SAMPLES, 1)
        for start in range(0, size, stride):
            digest.update(self.read(self.name, start, min(_SAMPLE_BYTES, size - start)))
        return digest.hexdigest()

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns
