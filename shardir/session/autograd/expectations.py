"""Guessing a call's backward pass from what the loop has done before."""

from contextvars import ContextVar
from typing import Any

import torch

from shardir.eager.optimizers.updater import Updater
from shardir.frontend.tracing.calls import CallRequest
from shardir.interop import trees
from shardir.support.errors import ShardirError

may_differentiate_twice = ContextVar("may_differentiate_twice", default=False)
"""Is set around a call that should run op by op for that reason, since its script cannot say so."""


class Expectations:
    """What the earlier backward passes of one `forward` suggest for the next.

    Forward and backward are one program, which is chosen before the loop shows what it will do with
    the outputs. A wrong guess costs time, and never changes a result.
    """

    def __init__(self, updater: Updater, *, can_pause: bool, may_accumulate: bool) -> None:
        self.loss_gradient = torch.ones(())
        """The gradient that the last loss got. A program that cannot pause runs with it."""
        self._updater = updater
        self._can_pause = can_pause
        self._may_accumulate = may_accumulate
        self._seeded: tuple[int, ...] | None = None
        self._accumulates = True
        self._backwards_since_update = 0
        self._updates_seen = 0

    def request_for(self, batch: Any) -> CallRequest:
        """Returns what to trace for a call with these arguments."""
        if not torch.is_grad_enabled():
            return CallRequest(with_grad=False)
        if may_differentiate_twice.get():
            raise ShardirError(
                "an input is a leaf that requires grad, as for a gradient penalty, and a compiled "
                "backward pass could not be differentiated again"
            )
        leaves, _ = trees.flatten(batch)
        return CallRequest(
            with_grad=True,
            inputs=tuple(index for index, leaf in enumerate(leaves) if leaf.requires_grad),
            seeded=self._seeded,
            can_pause=self._can_pause,
            unreduced=self._expects_accumulation(),
        )

    def note_backward(self, seeded: tuple[int, ...], seeds: list[torch.Tensor]) -> None:
        """Learns from a backward pass that gave the outputs `seeded` these gradients."""
        self._seeded = seeded
        self._backwards_since_update += 1
        if not self._can_pause and len(seeds) == 1 and seeds[0].ndim == 0:
            # The next gradients will be divided by it.
            is_usable = seeds[0].isfinite() & (seeds[0] != 0)
            self.loss_gradient = torch.where(is_usable, seeds[0], 1).float()

    def _expects_accumulation(self) -> bool:
        """Returns whether to leave gradients unreduced, since more will be added to them.

        A loop that updates after each backward pass has them reduced during that pass instead.
        """
        has_updated = self._updates_seen != self._updater.steps
        self._updates_seen = self._updater.steps
        if has_updated and self._backwards_since_update:
            self._accumulates = self._backwards_since_update > 1
            self._backwards_since_update = 0
        self._accumulates |= self._backwards_since_update > 1
        return self._may_accumulate and self._accumulates
