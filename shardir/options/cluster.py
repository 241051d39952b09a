"""The hardware that costs are predicted for."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields, replace
from functools import cached_property

from shardir.support.errors import ShardirError, did_you_mean
from shardir.support.files import read_json

_MAY_BE_ZERO = ("launch", "latency", "node_hop", "network_hop", "overlap", "repacking", "overhead")
_MAY_BE_ZERO += ("host_bandwidth",)


@dataclass(frozen=True)
class Cluster:
    """Equal devices in equal nodes, filled in the order of the ranks.

    Units are bytes and seconds.
    """

    name: str
    memory: float
    """Of one device."""
    half_flops: float
    """What matrix products reach in bf16 and f16."""
    single_flops: float
    double_flops: float
    memory_bandwidth: float
    launch: float
    """What any kernel takes, however small."""
    node_size: int
    node_bandwidth: float
    """What one device sends within its node, one way."""
    network_bandwidth: float
    """What one device sends to other nodes, one way."""
    latency: float
    """What any collective takes, before its hops."""
    node_hop: float
    network_hop: float
    overlap: float
    """The share of a collective's time during which the device can compute."""
    attention_share: float = 1.0
    """The share of a matrix product's rate that attention reaches."""
    nonlinear_share: float = 1.0
    """The share of `memory_bandwidth` that softmax, norms and activation functions reach."""
    update_share: float = 1.0
    """The same for the optimizer's update, which works in place."""
    repacking: float = 0.0
    """A product's time for copying its operands, as a multiple of the time to read them."""
    overhead: float = 0.0
    """What a step takes outside its graph."""
    pack_limit: float = 8 << 20
    """The largest tensor that the transport copies into a bucket. A larger one travels alone."""
    host_bandwidth: float = 25e9
    """What one device copies to its host's pinned memory, and at the same time from there.

    0 means that the device has no memory of its own, as a CPU has none.
    """
    byte_speedup: float = 1.0
    """How many times faster than `half_flops` products are in fp8 and int8."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            is_number = type(value) in (int, float) and 0 <= value < math.inf
            if name != "name" and not (is_number and (value or name in _MAY_BE_ZERO)):
                raise ShardirError(f"the cluster's {name} must be a positive number, not {value!r}")
        if self.overlap > 1 or type(self.node_size) is not int or not isinstance(self.name, str):
            raise ShardirError(
                "a cluster's name is text, its node_size an integer, and its overlap at most 1"
            )

    @staticmethod
    def of(source: Cluster | str | os.PathLike[str] | Mapping[str, object] | None) -> Cluster:
        """Returns the cluster for a preset's name, a calibration file, or a dict of figures.

        The figures may amend a preset, which they name under `base`. None stands for "h100".
        """
        if source is None or isinstance(source, Cluster):
            return source or PRESETS["h100"]
        if isinstance(source, Mapping):
            return _from_figures(dict(source))
        if isinstance(source, str) and (source.lower() in PRESETS or not _looks_like_file(source)):
            return _preset(source)
        if isinstance(source, str | os.PathLike) and isinstance(figures := read_json(source), dict):
            return _from_figures(figures)
        raise ShardirError(
            f"{source!r} is no cluster; expected {', '.join(PRESETS)} or a calibration file"
        )

    @staticmethod
    def from_stored(stored: str | Mapping[str, object]) -> Cluster:
        """Returns the cluster whose `stored` form this is.

        Text is always a preset's name here, since a program never refers to a file.
        """
        return _from_figures(dict(stored)) if isinstance(stored, Mapping) else _preset(stored)

    @property
    def stored(self) -> str | dict[str, object]:
        """The form that a module keeps, so that a program never depends on a file."""
        return self.name if PRESETS.get(self.name) == self else asdict(self)

    def flops(self, dtype: str) -> float:
        """Returns the rate that matrix products reach in an element type of the IR."""
        if dtype in ("f16", "bf16"):
            return self.half_flops
        if dtype in ("f8E4M3FN", "f8E5M2", "i8"):
            return self.half_flops * self.byte_speedup
        return self.double_flops if dtype == "f64" else self.single_flops

    def host_seconds(self, size: float) -> float:
        """Returns the time to copy this many bytes to the host, or from it."""
        return size / (self.host_bandwidth or self.memory_bandwidth)

    @cached_property
    def _hash(self) -> int:
        """Kept, since the cost model's caches hash the cluster at every look-up."""
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    def __hash__(self) -> int:
        return self._hash


# Peak figures, times the share that we assume large kernels and collectives reach. docs/plans.md
# has the sources.
_COMPUTE = 0.7
_STREAM = 0.8
_H100 = Cluster(
    name="h100",
    memory=80e9,
    half_flops=989.4e12 * _COMPUTE,
    single_flops=66.9e12 * _COMPUTE,
    double_flops=66.9e12 * _COMPUTE,
    memory_bandwidth=3.35e12 * _STREAM,
    launch=5e-6,
    node_size=8,
    node_bandwidth=450e9 * _STREAM,
    network_bandwidth=50e9 * _STREAM,
    latency=8.6e-6,
    node_hop=0.47e-6,
    network_hop=2.7e-6,
    overlap=0.9,
    host_bandwidth=64e9 * _STREAM,
    byte_speedup=2.0,
)
_A100 = replace(
    _H100,
    name="a100",
    half_flops=312e12 * _COMPUTE,
    single_flops=19.5e12 * _COMPUTE,
    double_flops=19.5e12 * _COMPUTE,
    memory_bandwidth=2.039e12 * _STREAM,
    node_bandwidth=300e9 * _STREAM,
    network_bandwidth=25e9 * _STREAM,
    host_bandwidth=32e9 * _STREAM,
)
_CPU = Cluster(  # one core for each rank, in round figures
    name="cpu",
    memory=16e9,
    half_flops=1e11,
    single_flops=1e11,
    double_flops=5e10,
    memory_bandwidth=2e10,
    launch=5e-6,
    node_size=8,
    node_bandwidth=3e9,
    network_bandwidth=1e9,
    latency=5e-5,
    node_hop=2e-5,
    network_hop=1e-4,
    overlap=0.0,
    repacking=1.0,
    host_bandwidth=0,
)
PRESETS = {"h100": _H100, "a100": _A100, "cpu": _CPU}


def _looks_like_file(text: str) -> bool:
    return os.sep in text or "." in text or os.path.isfile(text)


def _preset(name: object) -> Cluster:
    if (found := PRESETS.get(str(name).lower())) is None:
        raise ShardirError(
            f"unknown cluster {name!r}; use {', '.join(PRESETS)}, or a file from shardir-calibrate"
        )
    return found


def _from_figures(figures: dict[str, object]) -> Cluster:
    names = [field.name for field in fields(Cluster)]
    base = asdict(_preset(figures.pop("base"))) if "base" in figures else {}
    if unknown := [str(name) for name in figures if name not in names]:
        raise ShardirError(
            f"a cluster has no figure {unknown[0]!r}{did_you_mean(unknown[0], names)}"
        )
    merged: dict = base | {"name": "custom"} | figures
    required = (field.name for field in fields(Cluster) if field.default is MISSING)
    if missing := [name for name in required if name not in merged]:
        raise ShardirError(
            f"the cluster lacks {', '.join(missing)}; give them, or name a preset under 'base'"
        )
    return Cluster(**merged)
