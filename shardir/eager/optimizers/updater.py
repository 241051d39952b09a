"""Joining each `optimizer.step()` that updates a sharded model. The optimizer needs no wrapper."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardir.comm.interrupts import signals_held
from shardir.dialects.dist.layout import Layout
from shardir.eager.live import dispatch
from shardir.eager.live.aliases import follow_aliases
from shardir.eager.live.operands import expect_same
from shardir.eager.live.storage import Ref, Storage, Write
from shardir.eager.live.tensor import LiveTensor, make_live, ref_of
from shardir.eager.optimizers.fused import fused_update
from shardir.eager.optimizers.left_out import refuse_if_left_out
from shardir.eager.optimizers.low_bit import is_low_bit, kernels_on_shards
from shardir.eager.optimizers.update_parts import UpdateParts
from shardir.eager.state.live_state import LiveState
from shardir.frontend.training.optimizers import Group, fused_group, parameters_of
from shardir.interop.private.hooks import has_step_hooks
from shardir.runtime.shards import Shards, shards_in

_updaters: WeakValueDictionary[int, Updater] = WeakValueDictionary()
"""In the order in which they were made, which is the same on every rank."""
_numbers = itertools.count()
_low_bit_kernels = ExitStack()
"""Holds the patches of a low-bit optimizer while its step runs."""


class Updater:
    """Prepares one model for each `optimizer.step()`, and publishes the result.

    torch's global hooks call `take_in` and `begin` before the step, and `end` after it. They call
    nothing after a step that raises, so whoever uses the state next calls `finish` too.
    """

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self._bindings = live.bindings
        self._parts: UpdateParts | None = None
        self._updated: dict[str, torch.Tensor] = {}
        self._hidden: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._can_fuse = False
        self._has_closure = False
        self._held_signals = ExitStack()
        self.steps = 0
        _register_hooks()
        _updaters[next(_numbers)] = self

    @property
    def offloads_state(self) -> bool:
        return "optimizer" in self._bindings.state.offloaded

    def among(self, parameters: Collection[int]) -> set[int]:
        """Returns those of the parameters, given by `id`, that belong to this model."""
        return self._live.names.keys() & parameters

    def count_current(self, parameters: Collection[int]) -> int:
        """Returns how many of the parameters have their values in this model's state.

        Another model may share them, and have run since.
        """
        names = (self._live.names[key] for key in self.among(parameters))
        return sum(self._bindings.storage(name) is not None for name in names)

    def take_in(self, optimizer: torch.optim.Optimizer) -> None:
        """Brings the state up to date with the model and the optimizer. Collective."""
        self.finish()
        self.steps += 1
        self._can_fuse = self._live.attach(optimizer) and not has_step_hooks(optimizer)
        self._live.sync()

    def begin(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        """Narrows the parameters that have gradients, and does the update if it can be fused.

        A closure computes the gradients anew, so such a step runs on the parameters as they are.
        """
        self._has_closure = has_closure
        self._updated = {} if has_closure else self._with_gradients(optimizer)
        self._parts = UpdateParts(self._bindings, self._updated, self._starting_state(optimizer))
        # A signal handler that saves must not see half an update.
        self._held_signals.enter_context(signals_held())
        if self._can_fuse:
            self._fuse(optimizer, self._parts)
        elif not is_low_bit(optimizer):  # whose state is split when its kernel is called
            self._shard_state(optimizer, self._parts)
            dispatch.share_out(self._bindings.world)

    def end(self, optimizer: torch.optim.Optimizer) -> None:
        """Shards any state that the optimizer's own code has made, and finishes the step."""
        if self._parts and not self._hidden and not is_low_bit(optimizer):
            self._shard_state(optimizer, self._parts)
        self.finish()

    def finish(self) -> None:
        """Puts the gradients back and publishes the parameters, if a step has begun. Collective."""
        if (parts := self._parts) is None:
            return
        self._parts = None
        self._updated = {}
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient
        with self._held_signals, torch.no_grad():
            if not self._has_closure:  # which calls the model, and so this, before the update
                _low_bit_kernels.close()
            dispatch.stop_sharing_out()
            parts.publish()

    def _with_gradients(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
        """Returns, by name, the optimizer's parameters in this state that have a gradient."""
        found = {}
        for parameter in parameters_of([optimizer]):
            name = self._live.names.get(id(parameter))
            if name is not None and parameter.grad is not None and self._bindings.storage(name):
                found[name] = parameter
        return found

    def _starting_state(self, optimizer: torch.optim.Optimizer) -> set[str]:
        """Returns the parameters like which the optimizer's own code may make state to offload."""
        if not self.offloads_state or self._can_fuse or is_low_bit(optimizer):
            return set()
        return {name for name, each in self._updated.items() if not optimizer.state.get(each)}

    def _fuse(self, optimizer: torch.optim.Optimizer, parts: UpdateParts) -> None:
        """Does the update, and hides the gradients from the optimizer's own code."""
        world = self._bindings.world
        names = self._live.names
        groups = [fused_group(optimizer, group, names) for group in optimizer.param_groups]
        for name, parameter in self._updated.items():
            if not isinstance(parameter.grad, LiveTensor):
                expect_same(world, f"the gradient of {name!r}", parameter.grad)
        gradients = {
            name: shards_in(parameter.grad, parts.shards[name].layout, world)
            for name, parameter in self._updated.items()
        }
        scaler = {
            "grad_scale": getattr(optimizer, "grad_scale", None),
            "skip": getattr(optimizer, "found_inf", None),
        }
        slots = {
            name: group.slots for group in groups for name in group.parameters if name in gradients
        }
        self._live.start_slots(optimizer, slots)
        with torch.no_grad():
            for group in groups:
                fused_update(group, parts.shards, gradients, self._bindings, scaler)
                self._note_writes(group, gradients)
        torch.autograd.graph.increment_version(list(self._updated.values()))
        self._hidden = [(parameter, parameter.grad) for parameter in self._updated.values()]
        for parameter in self._updated.values():
            parameter.grad = None

    def _note_writes(self, group: Group, gradients: Mapping[str, Shards]) -> None:
        """Logs a fused update as a write, so that the ranks compare their hyperparameters."""
        write = Write(group.op.name, group.hyperparameters)
        for name in group.parameters:
            if name in gradients and (storage := self._bindings.storage(name, narrowed=True)):
                storage.write(storage.best, write)

    def _shard_state(self, optimizer: torch.optim.Optimizer, parts: UpdateParts) -> None:
        """Splits each tensor of `optimizer.state` that has its parameter's shape as the part is.

        One may lie otherwise if it is older than the sharding, was loaded, or was made from a
        shape.
        """
        for name, parameter in self._updated.items():
            for value in optimizer.state.get(parameter, {}).values():
                if (
                    isinstance(value, torch.Tensor)
                    and value.ndim
                    and value.shape == parameter.shape
                ):
                    self._shard(value, parts.shards[name].layout)
        follow_aliases()

    def _shard(self, tensor: torch.Tensor, layout: Layout) -> None:
        world = self._bindings.world
        if isinstance(tensor, LiveTensor):
            ref = ref_of(tensor)
            if not (ref.views or ref.storage.on_write) and ref.storage.best.layout != layout:
                ref.storage.copies = (shards_in(tensor, layout, world).clone(),)
            is_own = not (ref.views or ref.storage.on_write or layout.at)
            if is_own and self.offloads_state:
                best = ref.storage.best
                ref.storage.copies = (best if best.is_on_host else best.offloaded(),)
        elif layout.mesh.size > 1:
            make_live(tensor, Ref.to_all_of(Storage([shards_in(tensor, layout, world).clone()])))


def _updaters_for(optimizer: torch.optim.Optimizer) -> list[Updater]:
    """Returns as few updaters as hold all the optimizer's live parameters, alike on every rank."""
    parameters = parameters_of([optimizer])
    left = {id(parameter) for parameter in parameters if isinstance(parameter, LiveTensor)}

    def coverage(updater: Updater) -> tuple[int, int]:
        return len(updater.among(left)), updater.count_current(left)

    chosen: list[Updater] = []
    while candidates := [updater for updater in _updaters.values() if updater.among(left)]:
        if len(candidates) > 1:
            candidates.sort(key=coverage)  # which is stable, so the newest wins a tie
        chosen.append(candidates[-1])
        left -= chosen[-1].among(left)
    return chosen


@cache
def _register_hooks() -> None:
    def before(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        if not has_closure:
            refuse_if_left_out(optimizer)
        updaters = _updaters_for(optimizer)
        for updater in updaters:
            updater.take_in(optimizer)
        if updaters and is_low_bit(optimizer):
            _low_bit_kernels.close()  # in case a step with a closure has raised
            on_host = any(updater.offloads_state for updater in updaters)
            _low_bit_kernels.enter_context(kernels_on_shards(optimizer, has_closure, on_host))
        for updater in updaters:  # a shared parameter now belongs to the last that has it
            updater.begin(optimizer, has_closure)

    def after(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for updater in list(_updaters.values()):
            updater.end(optimizer)
        if is_low_bit(optimizer):
            _low_bit_kernels.close()

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
