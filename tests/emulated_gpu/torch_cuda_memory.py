"""The functions of `torch.cuda.memory`."""

from tests.emulated_gpu.native import device

__name__ = "torch.cuda.memory.emulated"  # guards know by this name that the answers change

MEMORY = 80 << 30
REPLACED = {
    "max_memory_allocated": lambda *_: device.bytes_at_peak(False),
    "mem_get_info": lambda *_: (MEMORY, MEMORY),
    "memory_allocated": lambda *_: device.bytes_allocated(),
    "memory_reserved": lambda *_: device.bytes_allocated(),
    "reset_peak_memory_stats": lambda *_: device.bytes_at_peak(True),
}
