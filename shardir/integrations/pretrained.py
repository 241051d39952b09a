"""`from_pretrained` under `lazy_init`: it reads the files' headers, and leaves the weights for each rank to slice.

transformers' own loader runs, on lazy tensors. So names, dtypes, fused experts, tying and its report stay its own. It
has no public hook between finding the files and reading them.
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
from shardir.checkpoint.deferred import Deferred
from shardir.checkpoint.files import Folder
from shardir.frontend.tracing.lazy import Initializers
from shardir.frontend.tracing.sources import error_here
from shardir.frontend.tracing.unread import comes_from_files
from shardir.interop.private import tracing as internals
from shardir.interop.private.patching import replacing, required, wrapping
from shardir.support.errors import ShardirError

_SAMPLES = 64
_SAMPLE_BYTES = 1 << 10


@contextmanager
def deferring_loads(recorder: Initializers) -> Generator[None]:
    """In this block, the weights of a pretrained model are lazy tensors of `recorder`."""
    with ExitStack() as stack:
        for name, method in _methods(recorder).items():
            stack.enter_context(replacing(PreTrainedModel, name, method))
        stack.enter_context(
            wrapping(
                "peft.peft_model",
                "load_peft_weights",
                lambda own: partial(_load_adapter, recorder, own),
            )
        )
        stack.enter_context(register_module_forward_pre_hook(_refuse_call))
        yield


def _methods(recorder: Initializers) -> dict[str, Any]:
    stock_from_pretrained = required(PreTrainedModel, "from_pretrained").__func__
    stock_load = required(PreTrainedModel, "_load_pretrained_model")
    stock_finalize = required(PreTrainedModel, "_finalize_model_loading")

    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        """The model is built on the meta device, where its initializers draw no numbers. The mesh places it."""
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
        _require_dense(load_config.hf_quantizer)
        if state_dict is None:
            stored = {
                name: tensor
                for file in checkpoint_files or ()
                for name, tensor in _tensors_in(file).items()
            }
            state_dict = {
                name: recorder.unread(Deferred.of(tensor)) for name, tensor in stored.items()
            }
        return stock_load(model, state_dict, checkpoint_files, load_config, *args, **kwargs)

    def finalize(model: Any, *args: Any, **kwargs: Any) -> Any:
        """The weights that the files lack get their initializers here, which are recorded like any others."""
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
    """An adapter is small, so PEFT reads it at once. As plain data, it would be written into the program."""
    with internals.untraced():
        tensors = {
            name: tensor.cpu().contiguous() for name, tensor in load(*args, **kwargs).items()
        }
        return {
            name: recorder.unread(Deferred.of(_in_memory(tensor)))
            for name, tensor in tensors.items()
        }


def _in_memory(tensor: torch.Tensor) -> Stored:
    digest = hashlib.blake2b(safetensors.bytes_of(tensor), digest_size=16).hexdigest()
    return one_chunk(tuple(tensor.shape), tensor.dtype, lambda: tensor, (digest,))


def _require_dense(quantizer: Any) -> None:
    if quantizer is not None and not getattr(quantizer.quantization_config, "dequantize", False):
        raise error_here(
            "lazy_init cannot defer the load of a quantized model; load it outside the block"
        )


def _refuse_call(module: torch.nn.Module, _: object) -> None:
    if isinstance(module, PreTrainedModel) and any(map(comes_from_files, module.parameters())):
        raise error_here(
            f"{type(module).__name__} is called inside lazy_init, where it has no weights yet; call it once it is "
            "distributed. A trainer does this for precompute_ref_log_probs=True, so leave that out"
        )


def _tensors_in(file: str) -> dict[str, Stored]:
    """Returns a file's tensors. Their sources tell this file from others, whatever folder a node keeps it in."""
    source = _WeightFile(Path(os.path.realpath(file)))
    if str(file).endswith(".safetensors"):
        tensors = safetensors.read_tensors(source, source.name)
    else:  # a pickle, whose tensors are mapped into memory and not read
        tensors = {name: _mapped(source, tensor) for name, tensor in load_state_dict(file).items()}
    mark = source.fingerprint()
    return {name: tensor._replace(sources=(f"{mark}:{name}",)) for name, tensor in tensors.items()}


def _mapped(source: "_WeightFile", tensor: torch.Tensor) -> Stored:
    def read() -> torch.Tensor:
        source.require_unchanged()
        return tensor

    return one_chunk(tuple(tensor.shape), tensor.dtype, read, ())


class _WeightFile(Folder):
    """One file, which stays open while a tensor needs it. So it may be deleted or renamed over, but not rewritten."""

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
                f"{self.path / self.name} has changed since from_pretrained, which did not read it yet"
            )

    def fingerprint(self) -> str:
        """Returns a digest of bytes from all over the file. Hashing it all would have every rank read it all."""
        size = self.size(self.name)
        starts = range(0, size, max(size // _SAMPLES, 1))
        samples = (
            self.read(self.name, start, min(_SAMPLE_BYTES, size - start)) for start in starts
        )
        return hashlib.blake2b(b"".join([str(size).encode(), *samples]), digest_size=16).hexdigest()

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns
