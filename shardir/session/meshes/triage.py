"""In which order to compile the meshes, and which of them not to compile at all."""

import math
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.module import entry_of
from shardir.dialects.settings import options_of
from shardir.passes.cost import cluster_of, room_of
from shardir.passes.searching.effort import Effort
from shardir.report.formatting import format_bytes, format_seconds
from shardir.session.meshes.bounds import Bounds

SMALL_OPS = 1500
"""A program of up to this many ops is quick enough to compile for meshes that cannot win."""

MOST_ON_BOUNDS_ALONE = 3
"""For so many meshes without stages, a larger program is compiled unless their bounds rule it out.

Any other mesh is expected to exceed its bound as much as the compiled ones do.
"""

_DOUBT = 0.95
"""A mesh may be faster than expected by this factor."""

OUT_OF_TIME = "the time_limit of the search left no time for it"


class Triage:
    """Judges each mesh by its bounds, and by how those that were compiled have turned out."""

    def __init__(self, module: ModuleOp, effort: Effort) -> None:
        """`module` must be ready for `plan`. `effort` has the time of the best mesh so far."""
        self._module = module
        self._effort = effort
        self._bounds = Bounds(module)
        self._room = room_of(module)
        self.is_small = self._bounds.ops <= SMALL_OPS
        self.compiles = 0
        """For how many meshes a compile has begun."""
        self._compile_times: list[float] = []
        self._excesses: list[float] = []
        """For each mesh that fits, its time without savings as a multiple of its bound."""

    def promise(self, mesh: Mesh) -> tuple[bool, bool, bool, float]:
        """Returns the key that orders the meshes. Stages come late, as they compile slowly."""
        must_offload = self._bounds.bytes(mesh) > self._room
        return must_offload, self._leaves_node(mesh), _has_stages(mesh), self._bounds.seconds(mesh)

    def note_fit(self, mesh: Mesh, plain_seconds: float, compile_seconds: float) -> None:
        """Learns from a mesh that fits. Its step would take `plain_seconds` without savings."""
        self._excesses.append(plain_seconds / (self._bounds.seconds(mesh) or math.inf))
        self._compile_times.append(compile_seconds)

    def why_not_compile(self, mesh: Mesh) -> str | None:
        """Returns the reason to leave a mesh out, if there is one."""
        has_answer = bool(self._excesses)
        limited = replace(options_of(self._module), memory_limit=self._room)
        may_offload = limited.chooses_offload and not has_answer
        if (least := self._bounds.bytes(mesh)) > self._room and not may_offload:
            return f"its state alone takes {self.against_limit(least)}"
        if not has_answer:
            return None
        if self._leaves_node(mesh):
            return "tp leaves a node only if nothing else fits"
        if why := self._why_too_slow(mesh):
            return why
        return OUT_OF_TIME if self._effort.must_hurry(self._seconds_to_compile(mesh)) else None

    def against_limit(self, size: float) -> str:
        """Returns the words that set a device's bytes beside its room."""
        name = "memory_limit" if options_of(self._module).memory_limit else "its memory"
        return f"{format_bytes(size)} a device, and {name} is {format_bytes(self._room)}"

    def _why_too_slow(self, mesh: Mesh) -> str | None:
        if (seconds := self._bounds.seconds(mesh)) >= self._effort.best_seconds:
            return too_slow(seconds)
        is_costly = self.compiles >= MOST_ON_BOUNDS_ALONE or _has_stages(mesh)
        expected = seconds * min(self._excesses)
        if is_costly and not self.is_small and _DOUBT * expected >= self._effort.best_seconds:
            return f"by the meshes that were compiled, a step would take {format_seconds(expected)}"
        return None

    def _seconds_to_compile(self, mesh: Mesh) -> float:
        """Returns a low guess. With stages the passes see every layer, and so take longer."""
        folded_ops = len(entry_of(self._module).body.block.ops)
        return min(self._compile_times) * self._bounds.ops / folded_ops if _has_stages(mesh) else 0

    def _leaves_node(self, mesh: Mesh) -> bool:
        return mesh.size_for(AxisRole.TENSOR) > cluster_of(self._module).node_size


def too_slow(seconds: float) -> str:
    """Returns the reason for a mesh whose step takes at least so long."""
    return f"it cannot be the fastest, since a step takes at least {format_seconds(seconds)}"


def _has_stages(mesh: Mesh) -> bool:
    return mesh.size_for(AxisRole.PIPELINE) > 1
