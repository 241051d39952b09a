"""Traces one rank's step into a `torch.fx.GraphModule` that is a pure function of tensors."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute

from shardir.backend.env import Env
from shardir.backend.lowering.emitter import Emitter
from shardir.backend.lowering.functions import emit_entry, finish
from shardir.backend.lowering.graphs import failed_op
from shardir.backend.lowering.lifting import lift_state
from shardir.backend.lowering.symbol_values import SymbolValues
from shardir.backend.rank_graphs import LOWERING_MODULES as LOWERING_MODULES
from shardir.backend.standalone.cleaning import clean, move_to
from shardir.backend.standalone.links import FunctionalComm
from shardir.backend.standalone.plain_ops import use_plain_ops
from shardir.dialects.calls import yield_of
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.state import StoreOp
from shardir.dialects.dist.symbols import symbols_of
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.module import (
    STARTUP,
    body_ops,
    entry_of,
    functions_of,
    mesh_of,
    row_plan_of,
    states_of,
)
from shardir.dialects.offload import HostCopy
from shardir.dialects.sizes import Values, evaluate
from shardir.interop.autocast import without_autocast
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.graph_tracing import trace_without_data
from shardir.passes.localizing.localize import localized
from shardir.passes.unfolding.stacks import unfold_stacks
from shardir.support.errors import ShardirError

_CPU = torch.device("cpu")


@without_autocast()
def standalone_graph(
    module: ModuleOp,
    rank: int,
    groups: Mapping[str, dist.ProcessGroup | str],
    device: torch.device | str,
) -> fx.GraphModule:
    """Returns one rank's step of a compiled program. `Program.graph` describes the result."""
    device = _checked_device(device)
    local = _local_program(module, rank)
    entry = entry_of(local)
    comm = FunctionalComm(rank, mesh_of(local), groups)
    sizes = {each.name: each.example for each in symbols_of(local) if each.name != MICROBATCH_AXIS}
    step, states = _emit(local, Env(_CPU, comm=comm), rank, sizes)
    written = {op.symbol for op in entry.body.block.ops if isinstance(op, StoreOp)}
    updated = [name for name in states if name in written]
    count = len(entry.args)

    def pure_step(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values = dict(zip(states, tensors[count:], strict=True))
        values |= {name: values[name].clone() for name in updated}
        results = step(*tensors[:count], *values.values())
        comm.finish_sends()
        return *results, *(values[name] for name in updated)

    types = [*entry.body.block.arg_types, *(states_of(local)[name].type for name in states)]
    graph = _traced(pure_step, [_spec(type_, sizes) for type_ in types])
    clean(graph.graph)
    move_to(graph.graph, device)
    graph.recompile()
    hyperparameters = [each._asdict() for each in convention_of(local).hyperparameters]
    graph.meta |= {
        "rank": rank,
        "hyperparameters": hyperparameters,
        "states": states,
        "updated": updated,
        "groups": comm.groups,
    }
    return graph.to(device)


def _checked_device(device: torch.device | str) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError):
        raise ShardirError(f"{device!r} is no device; write it as in 'cuda:0'") from None


def _local_program(module: ModuleOp, rank: int) -> ModuleOp:
    """Returns a copy of the rank's program, without @startup, in ops that can be traced."""
    size = mesh_of(module).size
    if type(rank) is not int or not 0 <= rank < size:
        raise ShardirError(f"the rank must be an integer from 0 to {size - 1}, not {rank!r}")
    if plan := row_plan_of(module):
        problem = "a packed program has no standalone graph, since the host chooses its rows"
        raise error_at(plan, f"{problem}; compile it without skip-rows")
    local = localized(module, rank, startup=False).clone()
    if startup := functions_of(local).get(STARTUP):
        startup.detach()
    unfold_stacks(local)
    if copy := next((op for op in body_ops(local) if isinstance(op, HostCopy)), None):
        raise error_at(copy, "a standalone graph has one device; compile it with offload=[]")
    if pause := yield_of(entry_of(local)):
        raise error_at(pause, "a program with a dist.yield has no standalone graph")
    lift_state(entry_of(local), functions_of(local))
    use_plain_ops(local)
    return local


def _emit(local: ModuleOp, env: Env, rank: int, sizes: Values) -> tuple[Any, list[str]]:
    """Returns the step as a function, and the states that it takes after its arguments."""
    symbols = SymbolValues(env)
    symbols.start_step(sizes)
    # With a compiler to come, the lowerings leave out what only saves memory.
    e = Emitter(local, entry_of(local).body.block, rank, env, symbols, lambda graph, _: graph)
    states = emit_entry(e)
    return finish(e).forward, states


def _spec(type_: Attribute, sizes: Values) -> tuple[tuple[int, ...], torch.dtype]:
    if not is_tensor(type_):
        return (), torch.float64
    shape, dtype, _ = tensor_of(type_)
    return evaluate(shape, sizes), DTYPES[dtype]


def _traced(step: Any, specs: list[tuple[tuple[int, ...], torch.dtype]]) -> fx.GraphModule:
    try:
        return trace_without_data(step, specs)
    except RuntimeError as error:
        if (op := failed_op(error.__traceback__)) is None:
            raise
        reason = str(error).partition("\n")[0]
        raise error_at(
            op, f"{op.name} cannot be traced into a standalone graph: {reason}"
        ) from error
