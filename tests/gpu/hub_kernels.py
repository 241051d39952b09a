"""The Hub's kernels with no network, and a launch that checks its pointers as a GPU would.

    with mocked_hub() as launches:
        model = AutoModelForCausalLM.from_pretrained(folder).cuda().train()

    python -m tests.gpu.hub_kernels script.py [arguments]

transformers and `kernels` choose and swap the layers with their own code. Only the download is replaced.
"""

import runpy
import sys
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch


class BadPointer(BaseException):
    """A GPU would crash here, so no `except Exception` may hide it."""


def launch(name, *arguments):
    """Takes each tensor's address, as Triton's launcher does, and checks that it lies in a GPU's memory."""
    for tensor in arguments:
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            _check_pointer(name, int(tensor.data_ptr()), tensor.untyped_storage())


def _check_pointer(name, pointer, storage):
    if not (start := int(storage.data_ptr())):
        raise BadPointer(f"{name} was launched with a null pointer")
    if storage.device.type != "cuda" or not 0 <= pointer - start < storage.nbytes():
        raise BadPointer(f"{name} was launched with a host pointer")


@contextmanager
def mocked_hub():
    """Gives a Counter of launches, by the kernel's name. Each kernel computes what the layer's own code does."""
    import kernels

    launches = Counter()
    layers = sys.modules[kernels.LayerRepository.__module__]
    with (
        mock.patch.object(
            kernels.LayerRepository, "load", lambda repo: _layer(repo.layer_name, launches)
        ),
        mock.patch.object(layers, "_validate_layer"),  # the mocked layers take any arguments
        mock.patch.dict(layers._CACHED_LAYER, clear=True),
    ):
        yield launches


def _layer(name, launches):
    class Kernel(torch.nn.Module):
        can_torch_compile = True

        def forward(self, *args, **kwargs):
            launch(name, *args, *kwargs.values(), *self.parameters(recurse=False))
            launches[name] += 1
            return type(self).forward(self, *args, **kwargs)

    return Kernel


if __name__ == "__main__":
    if not torch.cuda.is_available():
        import tests.emulated_gpu  # noqa: F401
    del sys.argv[0]
    with mocked_hub():
        runpy.run_path(sys.argv[0], run_name="__main__")
