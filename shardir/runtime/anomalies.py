"""`torch.autograd.detect_anomaly` for a compiled step.

The step runs to its end, so that no rank is left waiting. Then the ranks compare what they have
found, and if that is a fault, all go back to the state from before the step and raise the same
error.
"""

from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch

from shardir.backend.compile import RankProgram
from shardir.backend.debugging.taint import Finding
from shardir.backend.env import Env
from shardir.comm.world import World
from shardir.frontend.training.update import LOSS_SCALE
from shardir.support.errors import ShardirError


def is_detecting() -> bool:
    """Returns whether torch's anomaly mode is on, and checks for NaN."""
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def detecting_anomalies(
    world: World, programs: Mapping[int, RankProgram], envs: Mapping[int, Env]
) -> AbstractContextManager[None]:
    """Returns a context for one step, which raises and undoes it if a value was not finite.

    It does nothing unless torch's anomaly mode is on, and then it is collective.
    """
    return _watched(world, programs, envs) if is_detecting() else nullcontext()


@contextmanager
def _watched(
    world: World, programs: Mapping[int, RankProgram], envs: Mapping[int, Env]
) -> Generator[None]:
    backups = [_Backup(env) for env in envs.values()]
    scales = [env.state[LOSS_SCALE] for env in envs.values() if LOSS_SCALE in env.state]
    is_scaled = any(bool((scale > 1).any()) for scale in scales)
    world.for_each(partial(_start_watching, programs))
    try:
        yield
    finally:
        (found,) = world.map(partial(_stop_watching, programs))
    own = [(finding, rank) for rank, findings in found.items() for finding in findings]
    gathered = world.all_gather_object((own, is_scaled))
    findings = [pair for theirs, _ in gathered for pair in theirs]
    if error := _error(findings, is_scaled=any(scaled for _, scaled in gathered)):
        for backup in backups:
            backup.restore()
        raise error


def _start_watching(programs: Mapping[int, RankProgram], rank: int) -> None:
    programs[rank].watcher.start()


def _stop_watching(programs: Mapping[int, RankProgram], rank: int) -> list[list[Finding]]:
    return [programs[rank].watcher.stop()]


def _error(findings: Sequence[tuple[Finding, int]], is_scaled: bool) -> ShardirError | None:
    """Returns the error for all ranks' findings, or None if they are harmless.

    Gradients that overflow under a loss scale are routine: the step skips its update, and lowers
    the scale.
    """
    harmless = ("another rank", "a gradient") if is_scaled else ("another rank",)
    faults = [finding for finding, _ in findings if finding.reached not in harmless]
    if not faults:
        return None
    first, rank = min(findings, key=lambda pair: _precedence(pair[0]))
    reaches_loss = any(fault.reached == "the loss" for fault in faults)
    reached = "the loss" if reaches_loss else faults[0].reached
    return ShardirError(
        f"{first.description}, on rank {rank}. That is the first value that is not finite on the "
        f"way to {reached}. The step has changed nothing",
        first.position,
    )


def _precedence(finding: Finding) -> tuple[bool, bool, int, int]:
    """Returns a key that is least for the likeliest root of the trouble."""
    return finding.is_received, finding.may_be_harmless, finding.phase, finding.time


class _Backup:
    """A copy of a rank's state, kept on the CPU since a GPU may have no room for it."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self.step = env.rng.step
        self.shards = {name: shard.to("cpu", copy=True) for name, shard in env.state.items()}

    def restore(self) -> None:
        self.env.rng.step = self.step
        self.env.has_written = False
        for name, shard in self.shards.items():
            self.env.state[name].copy_(shard)
