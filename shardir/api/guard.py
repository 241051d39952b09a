"""The conditions under which one trace stands for the model's Python."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from shardir.frontend.guards.effects import Effects
from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.snapshot import Snapshot
from shardir.frontend.traced_step import TracedStep
from shardir.interop import trees
from shardir.runtime.signature import Spec, leaves_of, spec_of


@dataclass(eq=False)
class Guard:
    """Objects go by their position in a snapshot, so a guard also holds after they are replaced by equal ones."""

    digest: str
    """Of the trace, and so of its program."""
    settings: object
    """What the trace depends on outside the model, such as the optimizer's groups."""
    tree: trees.Tree
    specs: list[Spec | None]
    scope: Scope
    key: tuple[Any, ...]
    captured: list[int]
    """The tensors from outside the model that the program takes."""
    values: list[tuple[int, torch.Tensor]]
    """The tensors whose values Python has read, each with a copy."""
    effects: Effects
    uses: int = 0

    @staticmethod
    def of(traced: TracedStep, settings: object) -> Guard:
        around, (tensors, tree) = traced.trace.surroundings, trees.flatten(traced.job.batch)
        index = around.snapshot.walk.index
        captured = [index[id(tensor)] for tensor in traced.captured.values()]
        read = [*around.maybe_read, *(tensor for tensor, value in traced.trace.outside if value.was_read)]
        values = [(index[id(tensor)], tensor.detach().clone()) for tensor in read]
        specs = list(map(spec_of, tensors))
        key = around.snapshot.key
        return Guard(traced.digest, settings, tree, specs, around.scope, key, captured, values, around.effects)

    def leaves(self, batch: Any) -> list[torch.Tensor] | None:
        """The batch's tensors in the order of the program's arguments, if the trace was of such a batch."""
        leaves = leaves_of(self.tree, batch)
        return leaves if leaves is not None and list(map(spec_of, leaves)) == self.specs else None

    def difference(self, now: Snapshot) -> str | None:
        """What has changed since the trace, if anything."""
        if now.key is not self.key and now.key != self.key:
            return now.difference_from(self.key) or "the model"
        self.key = now.key  # the next comparison is by identity
        for position, copy in self.values:
            if not torch.equal(now.walk.objects[position], copy):
                return f"the value of {now.walk.path_of(position)}"
        return None
