"""One part of a model as something to trace, with the options that apply to it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from shardir.dialects.dist.origin import enclosing_modules
from shardir.frontend.guards.scope import Scope
from shardir.frontend.traced_step import TracedStep
from shardir.frontend.tracing.tape import needed
from shardir.frontend.tracing.trace import Part
from shardir.frontend.tracing.variables import Variables
from shardir.options.definitions import Options
from shardir.session.model_session import ModelSession
from shardir.session.traces.forward_source import SourceForward
from shardir.session.traces.source import Mode


class SourcePart(SourceForward):
    """A submodule, whose guards and programs cover only its own state."""

    def __init__(
        self,
        session: ModelSession,
        module: torch.nn.Module,
        forward: Callable[..., Any],
        options: Options,
    ) -> None:
        # Both options name the arguments of the whole model.
        dynamic = options.dynamic if isinstance(options.dynamic, bool) else None
        options = replace(options, inputs=None, dynamic=dynamic)
        super().__init__(module, forward, options, session.world.device, session.state.mesh)
        self.part = Part(session.model, name_in(session.model, module))
        self._live = session.live

    def settings(self, mode: Mode) -> object:
        """Adds the names of the part's states, which a tie to another module may change."""
        tensors = (*self.model.parameters(), *self.model.buffers())
        return super().settings(mode), [self._live.names.get(id(each)) for each in tensors]

    def trace(
        self, batch: Any, mode: Mode, on_scope: Callable[[Scope], None], variables: Variables
    ) -> TracedStep:
        traced = super().trace(batch, mode, on_scope, variables)
        traced.options = _for_modules_that_ran(traced)
        if not _may_skip_rows(traced):  # which spares each call a row plan
            traced.options = replace(traced.options, skip_rows=False)
        return traced


def name_in(model: torch.nn.Module, module: torch.nn.Module) -> str:
    """Returns the first name that `model` has for one of its modules."""
    return next((name for name, each in model.named_modules() if each is module), "")


def _may_skip_rows(traced: TracedStep) -> bool:
    """Returns whether a part has a loss, which can leave rows out, or only tokens, which can repeat."""
    has_loss = any(not value.meta.shape for value in traced.trace.outputs)
    return has_loss or not any(value.meta.dtype.is_floating_point for value in traced.trace.batch)


def _for_modules_that_ran(traced: TracedStep) -> Options:
    """Returns a trace's options without the globs that are about other parts."""
    options = traced.options
    if not options.recomputed_modules and not options.tiles:
        return options
    innermost = {call.origin.module for call in needed(traced.kept) if call.origin}
    modules = {name for module in innermost for name in enclosing_modules(module)}

    def matches(glob: str) -> bool:
        return any(fnmatchcase(module, glob) for module in modules)

    if options.recomputed_modules:
        options = replace(options, recompute=list(filter(matches, options.recomputed_modules)))
    if isinstance(options.tiles, Mapping):
        is_one_layer = len(innermost) == 1  # its wide result is an output, which no tile can spare
        tiles = {glob: n for glob, n in options.tiles.items() if matches(glob) and not is_one_layer}
        options = replace(options, tiles=tiles or 1)
    return options
