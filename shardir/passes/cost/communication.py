"""Predicts the time of a collective.

It is a latency that grows with the group, plus the bytes over the slowest link that they cross.
"""

import math
from functools import cache
from typing import NamedTuple

from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.types import ITEM_SIZES, tensor_of
from shardir.options.cluster import Cluster
from shardir.passes.resharding import Collective, plan
from shardir.support.caches import shape_cache

_BUCKET_BYTES = 32 << 20


class TransferCost(NamedTuple):
    """The seconds of one collective, in two parts."""

    latency: float
    """The tensors of a bucket pay this once."""
    transfer: float


@shape_cache
def reshard_seconds(
    source: Layout, target: Layout, dtype: str, cluster: Cluster, bucketed: bool = False
) -> float:
    """Returns the time of a reshard.

    A `bucketed` one shares its collectives with others, as gradients do, and so pays only its share
    of their latency.
    """
    shard_bytes = source.largest_shard * ITEM_SIZES[dtype]
    share = min(shard_bytes / _BUCKET_BYTES, 1) if bucketed else 1
    costs = [collective_cost(collective, dtype, cluster) for collective in plan(source, target)]
    return sum(cost.latency * share + cost.transfer for cost in costs)


@shape_cache
def collective_cost(collective: Collective, dtype: str, cluster: Cluster) -> TransferCost:
    """Returns the cost of one step of a reshard. One without axes is a local copy."""
    if not collective.axes:
        read_and_written = 2 * collective.target.largest_shard * ITEM_SIZES[dtype]
        return TransferCost(cluster.launch, read_and_written / cluster.memory_bandwidth)
    sent_bytes = collective.traffic * ITEM_SIZES[dtype]
    return group_cost(collective.kind, collective.source.mesh, collective.axes, sent_bytes, cluster)


def exchange_cost(op: ExchangeOp, cluster: Cluster) -> TransferCost:
    """Returns the cost of an exchange: what it sends, and a local copy of its first tensors."""
    first_operand = tensor_of(op.global_types[0])
    first_result = tensor_of(op.global_types[len(op.operands)])
    copied = first_operand.bytes + first_result.bytes
    local = TransferCost(cluster.launch, copied / cluster.memory_bandwidth)
    if not op.axes:
        return local
    kind = ops.AllToAllOp if op.REACHES_ALL else ops.SendOp
    sending = group_cost(kind, op.global_layouts[0].mesh, op.axes, op.sent_bytes, cluster)
    return TransferCost(local.latency + sending.latency, local.transfer + sending.transfer)


def group_cost(
    kind: type[ops.CollectiveOp], mesh: Mesh, axes: Axes, sent_bytes: float, cluster: Cluster
) -> TransferCost:
    """Returns the cost of a collective in which each rank along `axes` sends `sent_bytes`."""
    size = math.prod(axis.size for axis in axes)
    nodes = _nodes_spanned(mesh, axes, cluster.node_size)
    if kind in (ops.SendOp, ops.RecvOp):
        hops = cluster.network_hop if nodes > 1 else cluster.node_hop
        lanes = 1.0
    else:
        hops = (size - nodes) * cluster.node_hop + (nodes - 1) * cluster.network_hop
        # Rings leave a node through the network ports of all the group's devices in it.
        lanes = 1.0 if kind is ops.AllToAllOp else size / nodes
    bandwidth = cluster.node_bandwidth
    if nodes > 1:
        bandwidth = min(bandwidth, cluster.network_bandwidth * lanes)
    rounds = 2 if kind is ops.AllReduceOp else 1  # a reduce-scatter and an all-gather
    return TransferCost(cluster.latency + rounds * hops, sent_bytes / bandwidth)


@cache
def _nodes_spanned(mesh: Mesh, axes: Axes, node_size: int) -> int:
    """Returns how many nodes a group of ranks along `axes` lies on.

    Groups differ if the mesh does not fit the nodes evenly, so it looks at the first and the last.
    """
    groups = (mesh.group(axes, rank) for rank in (mesh.ranks[0], mesh.ranks[-1]))
    return max(len({rank // node_size for rank in group}) for group in groups)
