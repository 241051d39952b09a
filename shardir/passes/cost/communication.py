"""A collective's time: a latency that grows with its group, plus its bytes over the slowest link that it crosses."""

import math
from functools import cache
from typing import NamedTuple

from shardir.caches import shape_cache
from shardir.cluster import Cluster
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.types import ITEM_SIZES, tensor_of
from shardir.passes.resharding import Collective, plan

_BUCKET_BYTES = 32 << 20


class Cost(NamedTuple):
    latency: float
    """The tensors of a bucket pay this once."""
    transfer: float


@shape_cache
def reshard_seconds(source: Layout, target: Layout, dtype: str, cluster: Cluster, bucketed: bool = False) -> float:
    """The time of a reshard. A `bucketed` one shares its collectives, as gradients do, and so their latency."""
    share = min(source.largest_shard * ITEM_SIZES[dtype] / _BUCKET_BYTES, 1) if bucketed else 1
    costs = [collective_cost(collective, dtype, cluster) for collective in plan(source, target)]
    return sum(cost.latency * share + cost.transfer for cost in costs)


@shape_cache
def collective_cost(collective: Collective, dtype: str, cluster: Cluster) -> Cost:
    if not collective.axes:
        return Cost(cluster.launch, 2 * collective.target.largest_shard * ITEM_SIZES[dtype] / cluster.memory_bandwidth)
    return group_cost(
        collective.kind, collective.source.mesh, collective.axes, collective.traffic * ITEM_SIZES[dtype], cluster
    )


def exchange_cost(op: ExchangeOp, cluster: Cluster) -> Cost:
    """It also reads its first operand and writes its first result, as a local copy does."""
    copied = tensor_of(op.global_types[0]).bytes + tensor_of(op.global_types[len(op.operands)]).bytes
    local = Cost(cluster.launch, copied / cluster.memory_bandwidth)
    if not op.axes:
        return local
    kind = ops.AllToAllOp if op.REACHES_ALL else ops.SendOp
    sending = group_cost(kind, op.global_layouts[0].mesh, op.axes, op.sent_bytes, cluster)
    return Cost(local.latency + sending.latency, local.transfer + sending.transfer)


def group_cost(kind: type[ops.CollectiveOp], mesh: Mesh, axes: Axes, sent_bytes: float, cluster: Cluster) -> Cost:
    size, nodes = math.prod(axis.size for axis in axes), _nodes_spanned(mesh, axes, cluster.node_size)
    if kind in (ops.SendOp, ops.RecvOp):
        hops, lanes = cluster.network_hop if nodes > 1 else cluster.node_hop, 1.0
    else:
        hops = (size - nodes) * cluster.node_hop + (nodes - 1) * cluster.network_hop
        # Rings leave a node through the network ports of all the group's devices in it.
        lanes = 1.0 if kind is ops.AllToAllOp else size / nodes
    bandwidth = cluster.node_bandwidth
    if nodes > 1:
        bandwidth = min(bandwidth, cluster.network_bandwidth * lanes)
    rounds = 2 if kind is ops.AllReduceOp else 1
    return Cost(cluster.latency + rounds * hops, sent_bytes / bandwidth)


@cache
def _nodes_spanned(mesh: Mesh, axes: Axes, node_size: int) -> int:
    """By the group of the first rank, or by that of the last one, if the mesh does not fit the nodes evenly."""
    groups = (mesh.group(axes, rank) for rank in (mesh.ranks[0], mesh.ranks[-1]))
    return max(len({rank // node_size for rank in group}) for group in groups)
