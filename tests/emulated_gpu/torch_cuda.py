"""`torch.cuda`, answering as for H100s."""

import ctypes
from types import SimpleNamespace

import torch

from tests.emulated_gpu import streams, torch_cuda_memory
from tests.emulated_gpu.native import DEVICES, device

__name__ = "torch.cuda.emulated"  # guards trust torch's own functions, and these stand for them


def _index(given):
    index = torch.device(given).index if isinstance(given, str | torch.device) else given
    return device.get_device() if index is None else index


def _exchange_device(index):
    before = device.get_device()
    if index >= 0:
        device.set_device(index)
    return before


def _set_device(given):
    _exchange_device(_index(given))


def _properties(device=None):
    return SimpleNamespace(
        name="emulated GPU",
        gcnArchName="none",  # inductor takes a build without CUDA for ROCm, also on the CPU
        major=9,
        minor=0,
        total_memory=torch_cuda_memory.MEMORY,
        uuid=f"GPU-{_index(device)}",
        memory_bus_width=5120,
        memory_clock_rate=2_619_000,
        multi_processor_count=132,
    )


def _nothing(*_, **__):
    pass


def _default_generator(index):
    generator = torch.Generator(f"cuda:{index}")
    device.adopt_generator(index, ctypes.c_void_p(generator._cdata))
    return generator


def _new_storage(cls, *arguments, device=None, **options):
    """The CPU build's own constructor knows no CUDA. `deepcopy` and `torch.load` come through here."""
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *arguments, device=device, **options)
    return torch.empty(*arguments or [0], dtype=torch.uint8, device=device).untyped_storage()


REPLACED = {
    **torch_cuda_memory.REPLACED,
    "Stream": streams.Stream,
    "_exchange_device": _exchange_device,
    "_initialized": True,
    "_lazy_init": _nothing,
    "_maybe_exchange_device": _exchange_device,
    "current_device": lambda: device.get_device(),
    "current_stream": lambda *_: streams.DEFAULT,
    "device_count": lambda: DEVICES,
    "empty_cache": _nothing,
    "get_device_properties": _properties,
    "init": _nothing,
    "is_available": lambda: True,
    "is_bf16_supported": lambda *_, **__: True,
    "is_current_stream_capturing": lambda: False,
    "set_device": _set_device,
    "set_stream": _nothing,
    "stream": streams.on_stream,
    "synchronize": streams.synchronize,
}


def install():
    cuda = torch.cuda
    vars(cuda).update(REPLACED)
    for module in (
        cuda.random,
        cuda.graphs,
        cuda.memory,
    ):  # which have imported some of those names
        vars(module).update(
            {name: value for name, value in REPLACED.items() if name in vars(module)}
        )
    cuda.default_generators = tuple(_default_generator(index) for index in range(DEVICES))
    torch.UntypedStorage.__new__ = _new_storage
    torch._C._cuda_getDevice = lambda: device.get_device()  # dynamo hashes it
    torch._C._cuda_getDeviceCount = lambda: DEVICES
    torch._C._accelerator_emptyCache = _nothing
