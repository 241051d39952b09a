"""What one rank does for an `Executable`.

Each function takes the rank last, and other arguments by rank, so that a `World` can call it in
whichever process the rank has.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.compile import RankProgram, compile_rank
from shardir.backend.env import Env
from shardir.backend.lowering import collectives
from shardir.backend.rank_graphs import Paused
from shardir.dialects.dist.layout import Layout
from shardir.dialects.sizes import Values
from shardir.interop.host_tensor import HostTensor
from shardir.interop.transfers import input_on
from shardir.runtime.shards import ByRank

Envs = Mapping[int, Env]
Programs = Mapping[int, RankProgram]
State = dict[str, torch.Tensor]


class Inputs(NamedTuple):
    """One rank's part of a batch."""

    arguments: list[torch.Tensor | float | None]
    """None keeps the place of one that is on the ranks already."""
    symbols: Values


class Kept(NamedTuple):
    """A result that stays on the ranks, as shards."""

    position: int
    layout: Layout | None
    """Given only if some ranks are outside its slice of the mesh."""
    dtype: torch.dtype


def open_groups(modules: Mapping[int, ModuleOp], envs: Envs, rank: int) -> None:
    collectives.open_groups(modules[rank], envs[rank].comm)


def build(
    modules: Mapping[int, ModuleOp], envs: Envs, backend: str, rank: int
) -> list[RankProgram]:
    return [compile_rank(modules[rank], rank, envs[rank], backend)]


def just(value: Any, rank: int) -> list[Any]:
    return [value]


def start(programs: Programs, envs: Envs, own: Mapping[int, Any], rank: int) -> State:
    """Runs @startup with the state and the `given` that `own` has, and returns that state."""
    env = envs[rank]
    before = env.state, env.given
    env.state, env.given = own[rank]
    try:
        programs[rank].startup()
        return dict(env.state)
    finally:
        env.state, env.given = before


def step(
    programs: Programs,
    envs: Envs,
    inputs: Mapping[int, Inputs],
    live: Mapping[int, ByRank],
    scalars: Sequence[float],
    kept: Sequence[Kept],
    rank: int,
) -> list[Any]:
    """Runs the step. `live` has the arguments that `inputs` lack, by position.

    After the results of a program that yields come its `are_read` and its `resume`.
    """
    env = envs[rank]
    env.has_written = False
    arguments, symbols = inputs[rank]
    given = (live[index][rank] if x is None else x for index, x in enumerate(arguments))
    placed = [input_on(env.device, x.detach()) if isinstance(x, torch.Tensor) else x for x in given]
    results = programs[rank].step(*placed, *scalars, symbols=symbols)
    if not isinstance(results, Paused):
        return _with_own_memory(results, kept, env.device, rank)
    outputs = _with_own_memory(results.outputs, kept, env.device, rank)
    return [*outputs, tuple(results.are_read), results.resume]


def resume(
    paused: Mapping[int, Callable[[dict[int, torch.Tensor]], list[Any]]],
    envs: Envs,
    seeds: Mapping[int, ByRank],
    kept: Sequence[Kept],
    rank: int,
) -> list[Any]:
    envs[rank].has_written = False
    results = paused[rank]({index: seed[rank] for index, seed in seeds.items()})
    return _with_own_memory(results, kept, envs[rank].device, rank)


def has_written(envs: Envs, rank: int) -> bool:
    return envs[rank].has_written


def copy_states(
    envs: Envs, names: Collection[str], copy: Callable[[torch.Tensor], torch.Tensor], rank: int
) -> list[State]:
    """Returns copies of those of the named states that the rank holds."""
    state = envs[rank].state
    return [{name: copy(state[name]) for name in names if name in state}]


def restore_states(envs: Envs, states: Mapping[int, State], rank: int) -> None:
    for name, value in states[rank].items():
        envs[rank].state[name].copy_(value)


def _with_own_memory(
    results: Iterable[Any], kept: Sequence[Kept], device: torch.device, rank: int
) -> list[Any]:
    """Returns the results, with each that is kept contiguous, and in memory of its own.

    Two results may be one tensor, such as the gradients of two summands.
    """
    results = list(results)
    addresses = set[int]()
    for position, layout, dtype in kept:
        part = results[position]
        if layout and not layout.holds(layout.mesh.coords(rank)):
            part = torch.empty(0, dtype=dtype, device=device)
        address = (part.host if isinstance(part, HostTensor) else part).data_ptr()
        if address in addresses:
            results[position] = part.clone(memory_format=torch.contiguous_format)
        else:
            results[position] = part.contiguous()
        addresses.add(address)
    return results
