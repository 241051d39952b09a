"""Calling one kernel on each rank's shards, for `alike.py` and `pointwise.py`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from shardir.comm.world import World
from shardir.dialects.dist.layout import Layout
from shardir.eager.live.op_call import OpCall
from shardir.frontend.tracing.tape import flat, substitute
from shardir.interop.private.op_schemas import OpOverload
from shardir.runtime.shards import ByRank, dense


class Placed(NamedTuple):
    """Takes the place of an operand that is on the ranks."""

    tensors: ByRank
    ndim: int = 0


def call_on_shards(
    call: OpCall,
    world: World,
    kind: Any,
    place: Callable[[Any], Placed],
    within: Layout | None = None,
) -> Sequence[Mapping[int, torch.Tensor]]:
    """Runs a call with each operand of `kind` replaced. Returns its flat results, unless it writes.

    Ranks outside the slice of `within` hold nothing, and get empty results.
    """
    world.share_ops([] if call.op.namespace == "aten" else [str(call.op)])
    arguments = substitute([call.args, call.kwargs], kind, place)
    run = partial(_call, call.op, arguments, within if within and within.at else None)
    if not call.written:
        return world.map(partial(_dense_results, run))
    world.for_each(run)
    return []


def _call(op: OpOverload, arguments: Any, within: Layout | None, rank: int) -> list[Any]:
    if within is None or within.holds(within.mesh.coords(rank)):
        args, kwargs = substitute(arguments, Placed, lambda own: own.tensors[rank])
        return flat(op(*args, **kwargs))
    # A rank of another stage must still learn the results' dtypes.
    args, kwargs = substitute(arguments, Placed, lambda x: x.tensors[rank].new_ones([0] * x.ndim))
    return [x if x is None else x.new_empty(0) for x in flat(op(*args, **kwargs))]


def _dense_results(run: Callable[[int], list[Any]], rank: int) -> list[torch.Tensor]:
    return dense(run(rank))
