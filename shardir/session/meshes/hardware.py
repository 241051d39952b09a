"""A description of the devices that are present, as the value of `cluster=`.

It amends a preset by what torch reports, and measures nothing, so it is the same at each start.
"""

import os
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardir.comm.agreement import gather
from shardir.comm.world import World
from shardir.options.cluster import PRESETS

_USABLE = 0.9
"""The share of a device's memory that is left beside the driver, NCCL and the allocator's waste."""

_PRESETS_CHIPS = {"h100": (132, 3.35e12), "a100": (108, 2.039e12)}
"""The multiprocessors and the peak memory bandwidth of the GPUs that the presets describe."""

_WITH_NVLINK = ("A100", "A800", "H100", "H200", "H800", "H20", "B200", "B300")
_PCIE_BANDWIDTH = 2.5e10

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def cluster_at_hand(world: World) -> dict[str, Any]:
    """Returns the same figures on every rank: those of the one with least memory. Collective."""
    is_gpu = world.device.type == "cuda"
    by_process = gather(
        world.all_gather_object, lambda: world.run(partial(_describe, world.device))
    )
    ranks = [rank for own in by_process for rank in own]
    hosts = [host for host, _ in ranks]
    node_size = hosts.count(hosts[0])
    figures = min((own for _, own in ranks), key=lambda own: own["memory"])
    memory = _USABLE * figures["memory"] / (1 if is_gpu else node_size)
    return figures | {"memory": int(_rounded(memory)), "node_size": node_size}


def _describe(device: torch.device, rank: int) -> tuple[str, dict[str, Any]]:
    """Returns a rank's host, and the figures of its device."""
    own = _gpu(device) if device.type == "cuda" else {"base": "cpu", "memory": _host_memory()}
    return socket.gethostname(), own


def _gpu(device: torch.device) -> dict[str, Any]:
    """Returns the preset of the GPU's generation, scaled to its multiprocessors and its memory."""
    properties = torch.cuda.get_device_properties(device)
    base = "h100" if properties.major >= 9 else "a100"
    preset = PRESETS[base]
    processors, bandwidth = _PRESETS_CHIPS[base]
    figures: dict[str, Any] = {"base": base, "memory": properties.total_memory}
    if (scale := properties.multi_processor_count / processors) != 1:
        for name in ("half_flops", "single_flops", "double_flops"):
            figures[name] = _rounded(getattr(preset, name) * scale)
    # The clock is in kHz, with two transfers a cycle, and the width in bits.
    transfers = 2e3 * getattr(properties, "memory_clock_rate", 0)
    scale = transfers * getattr(properties, "memory_bus_width", 0) / 8 / bandwidth
    if scale and abs(scale - 1) > 0.05:
        figures["memory_bandwidth"] = _rounded(preset.memory_bandwidth * scale)
    name = properties.name.upper()
    if "PCIE" in name or not any(chip in name for chip in _WITH_NVLINK):
        figures["node_bandwidth"] = _PCIE_BANDWIDTH
    return figures


def _host_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no container, or it has no limit
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
