"""A program that has no state, such as that of one op on live tensors."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.compile import RankProgram, compile_rank
from shardir.backend.env import Env
from shardir.comm.world import World
from shardir.interop.host_tensor import on_device
from shardir.runtime.executable import custom_ops_in
from shardir.runtime.shards import ByRank, Shards, dense


class StatelessProgram:
    """Runs a lowered module from shards to shards. It is compiled for each rank on first use."""

    def __init__(self, module: ModuleOp, communicates: bool) -> None:
        self.communicates = communicates
        self._module = module
        self._custom_ops = custom_ops_in(module)
        self._programs: Mapping[int, RankProgram] | None = None

    def run(self, world: World, inputs: Sequence[Shards]) -> Sequence[ByRank]:
        """Returns each result, by rank. Collective if the program `communicates`."""
        world.share_ops(self._custom_ops)
        if self._programs is None:
            build = partial(_build, self._module, world)
            self._programs = world.map(
                build, communicates=self.communicates and bool(world.remote)
            )[0]
        step = partial(_step, self._programs, [shards.tensors for shards in inputs])
        return world.map(step, communicates=self.communicates)


def _build(module: ModuleOp, world: World, rank: int) -> list[RankProgram]:
    return [compile_rank(module, rank, Env(world.device, comm=world.comm(rank)))]


def _step(
    programs: Mapping[int, RankProgram], inputs: Sequence[ByRank], rank: int
) -> list[torch.Tensor]:
    return dense(programs[rank].step(*dense(on_device(tensors[rank]) for tensors in inputs)))
