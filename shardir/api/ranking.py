"""Which mesh to ask for, given only a number of devices."""

import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import divisors
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.module import replace_mesh, states_of
from shardir.dialects.settings import options_of, update_options
from shardir.frontend.export import export_first_step
from shardir.frontend.inputs import default_layout
from shardir.frontend.options import takes_options
from shardir.frontend.tracing.trace import Loss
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


class Candidate(NamedTuple):
    mesh: Mesh
    seconds: float
    peak_bytes: int
    zero: int
    microbatches: int


class Ranking(list[Candidate]):
    """The meshes that fit, the fastest first. It prints as a table."""

    refused: dict[Mesh, str]
    """The other meshes, each with the reason."""

    def __repr__(self) -> str:
        axes = [
            name
            for name in ("dp", "ep", "cp", "tp", "pp")
            if any(each.mesh.has(name) for each in self)
        ]
        header = (*axes, "zero", "microbatches", "time a step", "peak memory")
        rows = [
            (
                *map(str, (*map(mesh.size_of, axes), zero, count)),
                format_seconds(seconds),
                format_bytes(peak),
            )
            for mesh, seconds, peak, zero, count in self
        ]
        lines = render_table(Table("", header, rows, frozenset(header)))
        return "\n".join(
            [*lines, *(f"  not {mesh!r}: {why}" for mesh, why in self.refused.items())]
        )


@takes_options
def rank_meshes(
    model: torch.nn.Module,
    batch: Any,
    devices: int,
    *,
    max_pp: int = 16,
    optimizer: torch.optim.Optimizer | None = None,
    loss: Loss | None = None,
    **options: Any,
) -> Ranking:
    """Compiles the step for each (dp, tp, pp) of `devices`, and orders the meshes that fit by predicted time.

    The keywords are `export`'s, and `batch` is the global one. The model is traced once, and needs no weights:
    build it under `lazy_init`. With stages, `microbatches` defaults to four for each, as far as the rows allow.
    For a mixture of experts, `ep` is also tried: as large as fits a node, and as large as the experts allow.
    `cp` takes the devices that remain once `dp` has used up the rows.
    """
    for name, count in {"devices": devices, "max_pp": max_pp}.items():
        if type(count) is not int or count < 1:
            raise ShardirError(f"{name} must be a positive integer, not {count!r}")
    if (
        options.get("inputs")
        or options.get("stages")
        or not isinstance(options.get("plan") or "", str)
    ):
        raise ShardirError(
            "inputs, stages and a dict plan belong to one mesh; leave them out to rank meshes"
        )
    traced = export_first_step(
        model, batch, Mesh(pp=1, dp=devices, tp=1), optimizer=optimizer, loss=loss, **options
    )
    shapes = [tensor.shape for tensor in trees.flatten(batch)[0]]
    rows = max((shape[0] for shape in shapes if shape), default=1)
    length = max((shape[1] for shape in shapes if len(shape) > 1), default=1)
    ranking = Ranking()
    ranking.refused = {}
    node_size = cluster_of(traced.module).node_size
    traced = PassManager(PIPELINE.through("capture-experts")).run(traced)
    for mesh in _meshes(devices, rows, length, max_pp, _expert_count(traced), node_size):
        if ranking and mesh.size_for(AxisRole.TENSOR) > node_size:
            break  # across nodes, tp is the last resort
        logger.info("compiling for %r", mesh)
        try:
            ranking.append(_candidate(traced, mesh, rows))
        except ShardirError as error:
            ranking.refused[mesh] = error.message
    if not ranking:
        reasons = "".join(f"\n  {mesh!r}: {why}" for mesh, why in ranking.refused.items())
        raise ShardirError(
            f"no mesh of {devices} devices fits this model and a batch of {rows} rows{reasons}"
        )
    ranking.sort(key=lambda candidate: candidate.seconds)
    return ranking


def _expert_count(traced: Program) -> int:
    """The number that `ep` must divide for every rank to hold as many experts. It is 1 for a dense model."""
    states = states_of(traced.module)
    return (
        math.gcd(
            *(
                states[name].tensor.shape[dim]
                for name, dim in stacked_experts(traced.module).items()
            )
        )
        or 1
    )


def _meshes(
    devices: int, rows: int, length: int, max_pp: int, experts: int, node_size: int
) -> Iterator[Mesh]:
    """By ascending `tp`, which is the last axis, so that its groups stay within a node."""
    for tp in divisors(devices):
        for pp in divisors(devices // tp):
            left = devices // tp // pp
            data = max(count for count in divisors(left) if count <= rows)
            if pp > max_pp or left // data > length:
                continue
            inner: dict[str, Any] = {"cp": left // data, "tp": tp} if data < left else {"tp": tp}
            yield Mesh(pp=pp, dp=data, **inner)
            sizes = divisors(math.gcd(data, experts))
            in_node = max((ep for ep in sizes if ep * tp <= node_size), default=1)
            yield from (
                Mesh(pp=pp, dp=data // ep, ep=ep, **inner)
                for ep in sorted({in_node, sizes[-1]} - {1})
            )


def _candidate(traced: Program, mesh: Mesh, rows: int) -> Candidate:
    module, stages = traced.module.clone(), mesh.size_for(AxisRole.PIPELINE)
    replace_mesh(
        module, mesh, lambda layout: default_layout(mesh, layout.shape)
    )  # only the inputs have one
    if stages > 1 and options_of(module).microbatches is None:
        own = -(-rows // mesh.size_for(AxisRole.DATA))
        update_options(
            module, microbatches=max(count for count in divisors(own) if count <= 4 * stages)
        )
    limit = options_of(module).memory_limit or int(cluster_of(module).memory)
    update_options(module, memory_limit=limit)
    cost = estimate(PassManager(PIPELINE.after("imported")).run(module))
    if cost.peak_bytes > limit:
        raise ShardirError(
            f"it needs {format_bytes(cost.peak_bytes)} a device, and the limit is {format_bytes(limit)}"
        )
    chosen = options_of(module)
    return Candidate(
        mesh, cost.seconds, cost.peak_bytes, chosen.zero or 0, int(chosen.microbatches or 1)
    )
