"""Compiling one traced step for each mesh of some devices, to find the fastest that fits."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import divisors
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.module import replace_mesh, states_of
from shardir.dialects.pending import pending_passes
from shardir.dialects.settings import options_of, update_options
from shardir.frontend.inputs import default_layout
from shardir.interop import trees
from shardir.ir.program import Program
from shardir.passes.cost import cluster_of, estimate
from shardir.passes.manager import PassManager
from shardir.passes.order import PIPELINE
from shardir.passes.sharding.experts import stacked_experts
from shardir.report.formatting import Table, format_bytes, format_seconds
from shardir.report.text import render_table
from shardir.support.errors import ShardirError

logger = logging.getLogger("shardir")

_MICROBATCHES_PER_STAGE = 4


class Candidate(NamedTuple):
    """A mesh with its predicted costs, and the options that the memory limit has chosen for it."""

    mesh: Mesh
    seconds: float
    peak_bytes: int
    zero: int
    microbatches: int


class Ranking(list[Candidate]):
    """The meshes that fit, the fastest first. It prints as a table."""

    def __init__(self) -> None:
        super().__init__()
        self.refused: dict[Mesh, str] = {}
        """The other meshes, each with the reason."""

    def __repr__(self) -> str:
        names = ("dp", "ep", "cp", "tp", "pp")
        axes = [name for name in names if any(each.mesh.has(name) for each in self)]
        header = (*axes, "zero", "microbatches", "time a step", "peak memory")
        rows = [_row(candidate, axes) for candidate in self]
        lines = render_table(Table("", header, rows, frozenset(header)))
        refusals = [f"  not {mesh!r}: {why}" for mesh, why in self.refused.items()]
        return "\n".join([*lines, *refusals])


def rank_program(
    program: Program,
    batch: Any,
    devices: int,
    max_pp: int,
    export: Callable[[Mesh], Program] | None = None,
) -> Ranking:
    """Returns the meshes on which a program that was exported for `batch` fits, or raises.

    `export` gives the program for each mesh, if one does not serve them all.
    """
    shapes = [tensor.shape for tensor in trees.flatten(batch)[0]]
    rows = max((shape[0] for shape in shapes if shape), default=1)
    length = max((shape[1] for shape in shapes if len(shape) > 1), default=1)
    node_size = cluster_of(program.module).node_size
    prepared = PassManager(PIPELINE.through("capture-experts")).run(program.clone())
    if not pending_passes(program.module):  # added passes must see each mesh
        program = prepared

    ranking = Ranking()
    for mesh in _meshes(devices, rows, length, max_pp, _expert_count(prepared), node_size):
        if ranking and mesh.size_for(AxisRole.TENSOR) > node_size:
            break  # across nodes, tp is the last resort
        logger.info("compiling for %r", mesh)
        try:
            ranking.append(_candidate(export(mesh) if export else program, mesh, rows))
        except ShardirError as error:
            ranking.refused[mesh] = error.message
    if not ranking:
        reasons = "".join(f"\n  {mesh!r}: {why}" for mesh, why in ranking.refused.items())
        raise ShardirError(
            f"no mesh of {devices} devices fits this model and a batch of {rows} rows{reasons}"
        )
    ranking.sort(key=lambda candidate: candidate.seconds)
    return ranking


def _row(candidate: Candidate, axes: list[str]) -> tuple[str, ...]:
    counts = (*map(candidate.mesh.size_of, axes), candidate.zero, candidate.microbatches)
    return *map(str, counts), format_seconds(candidate.seconds), format_bytes(candidate.peak_bytes)


def _expert_count(program: Program) -> int:
    """Returns what `ep` must divide for all ranks to hold as many experts: 1 for a dense model."""
    states = states_of(program.module)
    stacks = stacked_experts(program.module).items()
    return math.gcd(*(states[name].tensor.shape[dim] for name, dim in stacks)) or 1


def _meshes(
    devices: int, rows: int, length: int, max_pp: int, experts: int, node_size: int
) -> Iterator[Mesh]:
    """Yields the meshes to try, by ascending `tp`. That axis is last, to stay within a node."""
    for tp in divisors(devices):
        for pp in divisors(devices // tp):
            left = devices // tp // pp
            data = max(count for count in divisors(left) if count <= rows)
            cp = left // data
            if pp > max_pp or cp > length:
                continue
            inner: dict[str, Any] = {"cp": cp, "tp": tp} if cp > 1 else {"tp": tp}
            yield Mesh(pp=pp, dp=data, **inner)

            sizes = divisors(math.gcd(data, experts))
            largest_in_node = max((ep for ep in sizes if ep * tp <= node_size), default=1)
            for ep in sorted({largest_in_node, sizes[-1]} - {1}):
                yield Mesh(pp=pp, dp=data // ep, ep=ep, **inner)


def _candidate(program: Program, mesh: Mesh, rows: int) -> Candidate:
    """Compiles a copy of the program for `mesh`, and raises if it does not fit."""
    module = program.module.clone()
    # So far only the inputs have layouts.
    replace_mesh(module, mesh, lambda layout: default_layout(mesh, layout.shape))
    stages = mesh.size_for(AxisRole.PIPELINE)
    if stages > 1 and options_of(module).microbatches is None:
        own_rows = math.ceil(rows / mesh.size_for(AxisRole.DATA))
        most = _MICROBATCHES_PER_STAGE * stages
        update_options(module, microbatches=max(n for n in divisors(own_rows) if n <= most))
    limit = options_of(module).memory_limit or int(cluster_of(module).memory)
    update_options(module, memory_limit=limit)

    cost = estimate(PassManager(PIPELINE).run(module))
    if cost.peak_bytes > limit:
        needed = format_bytes(cost.peak_bytes)
        raise ShardirError(f"it needs {needed} a device, and the limit is {format_bytes(limit)}")
    chosen = options_of(module)
    microbatches = int(chosen.microbatches or 1)
    return Candidate(mesh, cost.seconds, cost.peak_bytes, chosen.zero or 0, microbatches)
