"""`torch.autograd.detect_anomaly` for a compiled step.

The step runs to its end, so that no rank is left waiting. Then the ranks compare what they have found, and if that is
a fault, all go back to the state from before the step and raise the same error.
"""

from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from shardir.backend.compile import RankProgram
from shardir.backend.debugging.taint import Finding
from shardir.backend.env import Env
from shardir.comm.world import World
from shardir.frontend.training.update import LOSS_SCALE
from shardir.support.errors import ShardirError


def is_detecting() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def detecting_anomalies(
    world: World, programs: Mapping[int, RankProgram], envs: Mapping[int, Env]
) -> AbstractContextManager[None]:
    """Around one step of `programs`. It does nothing unless torch's anomaly mode is on, and then it is collective."""
    return _watched(world, programs, envs) if is_detecting() else nullcontext()


@contextmanager
def _watched(
    world: World, programs: Mapping[int, RankProgram], envs: Mapping[int, Env]
) -> Generator[None]:
    backups = [_Backup(env) for env in envs.values()]
    is_scaled = any(
        bool((env.state[LOSS_SCALE] > 1).any()) for env in envs.values() if LOSS_SCALE in env.state
    )
    for program in programs.values():
        program.watcher.start()
    try:
        yield
    finally:
        own = [
            (finding, rank)
            for rank, program in programs.items()
            for finding in program.watcher.stop()
        ]
    gathered = world.all_gather_object((own, is_scaled))
    findings = [pair for theirs, _ in gathered for pair in theirs]
    if error := _error(findings, is_scaled=any(scaled for _, scaled in gathered)):
        for backup in backups:
            backup.restore()
        raise error


def _error(findings: Sequence[tuple[Finding, int]], is_scaled: bool) -> ShardirError | None:
    """Gradients that overflow under a loss scale are routine: the step skips its update, and lowers the scale."""
    harmless = ("another rank", "a gradient") if is_scaled else ("another rank",)
    faults = [finding for finding, _ in findings if finding.reached not in harmless]
    if not faults:
        return None
    first, rank = min(findings, key=lambda pair: pair[0][:4])
    reached = (
        "the loss" if any(fault.reached == "the loss" for fault in faults) else faults[0].reached
    )
    return ShardirError(
        f"{first.description}, on rank {rank}. That is the first value that is not finite on the way to {reached}. "
        "The step has changed nothing",
        first.position,
    )


class _Backup:
    """A copy of a rank's state, kept on the CPU since a GPU may have no room for it."""

    def __init__(self, env: Env) -> None:
        self.env, self.step = env, env.rng.step
        self.shards = {name: shard.to("cpu", copy=True) for name, shard in env.state.items()}

    def restore(self) -> None:
        self.env.rng.step, self.env.has_written = self.step, False
        for name, shard in self.shards.items():
            self.env.state[name].copy_(shard)
