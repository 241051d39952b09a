"""Finding out whether one of a user's passes has caused a mismatch with eager PyTorch."""

from collections.abc import Sequence

import torch

from shardir.dialects.pending import PendingPass
from shardir.options.added_passes import POINTS
from shardir.options.definitions import Options
from shardir.passes.adding import as_pending, looked_up
from shardir.passes.manager import PassManager
from shardir.support.errors import ShardirError
from shardir.testing.trial import ParityTrial, Setup


def blame_added_passes(failed: ParityTrial) -> None:
    """Raises an error that names the first added pass with which the trial fails.

    Returns if there is none, or if the trial fails without them too.
    """
    setup = failed.setup
    given = Options(passes=setup.options.get("passes")).passes
    added = looked_up(as_pending(given), PassManager.nameable())
    if not added or _trial_with(setup, []).mismatch is not None:
        return
    for count, pending in enumerate(added, 1):
        trial = failed if count == len(added) else _trial_with(setup, added[:count])
        if trial.mismatch is not None:
            raise ShardirError(
                f"the pass {pending.text} changes the result: {trial.describe_mismatch()}. "
                "If it is meant to round, allow for that with rtol="
            )


def _trial_with(setup: Setup, added: Sequence[PendingPass]) -> ParityTrial:
    passes = {point: [each.found for each in added if each.point == point] for point in POINTS}
    return ParityTrial(setup._replace(options={**setup.options, "passes": passes}), torch.float32)
