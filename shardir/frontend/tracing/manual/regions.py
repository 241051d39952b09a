"""`Placing`: what `shardir.constrain`, `shardir.manual` and the collectives do during a trace."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardir.dialects.constrain import parse_constraint
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis, Mesh
from shardir.frontend.tracing.manual.boundary import own_shard, whole_of
from shardir.frontend.tracing.manual.gradients import RegionGradients
from shardir.frontend.tracing.manual.layouts import input_layout, output_layout
from shardir.frontend.tracing.manual.markers import constrained, manual_axes, note_alias
from shardir.frontend.tracing.recorder import Recorder, Traced, value_of
from shardir.frontend.tracing.sources import error_here
from shardir.frontend.tracing.tape import flat, now
from shardir.frontend.tracing.trace import Trace
from shardir.interop import trees
from shardir.interop.private.autograd import is_in_backward
from shardir.interop.private.op_schemas import OpOverload, schema_of
from shardir.interop.private.tensor_meta import Meta
from shardir.support.errors import ShardirError

_current: ContextVar[Placing | None] = ContextVar("placing", default=None)


def current_placing() -> Placing | None:
    """Returns the `Placing` of the trace that is running, if one is."""
    # dynamo cannot follow a context variable, and never runs inside a trace.
    return None if torch.compiler.is_dynamo_compiling() else _current.get()


class _Region(NamedTuple):
    """One run of a manual region's function."""

    axes: frozenset[str]
    gradients: RegionGradients
    start: int
    """The tape's time at which it began."""
    in_backward: bool
    """Whether it runs in a backward pass, as it does again under activation checkpointing."""


class Placing:
    """Records the layouts that a model asks for in one trace, on `mesh`."""

    def __init__(self, recorder: Recorder, mesh: Mesh, trace: Trace) -> None:
        self.recorder = recorder
        names = dict.fromkeys(axis.base_name for axis in mesh.process_axes)
        self.mesh = Mesh.of([Axis(name, mesh.size_of(name)) for name in names])
        """The mesh as the user gave it, before any pass has added or split an axis."""
        self._trace = trace
        self._region: _Region | None = None
        self._ever_manual: set[str] = set()

    @contextmanager
    def active(self) -> Generator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def refusing(self) -> Generator[None]:
        """Has an error in the block name the user's line, and count even if the model catches it."""
        try:
            yield
        except ShardirError as error:
            self.recorder.refuse(error if error.where else error_here(error.message))

    def constrain(self, x: Tensor, layout: str) -> Tensor:
        with self.refusing():
            constraint = parse_constraint(layout, self.mesh, Meta.of(x).shape)
            for axis in constraint.base.split_axes:
                if self._region and axis.name in self._region.axes:
                    raise ShardirError(
                        f"{layout!r} cannot be met in a region in which {axis.name!r} is manual"
                    )
        result = constrained(x, layout)
        note_alias(x, result)
        self._trace.constraints.append(value_of(result))
        return result

    def run_region(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        inputs: Sequence[str | None],
        outputs: Sequence[str | None],
        axes: frozenset[str],
    ) -> Any:
        """Calls `function` on the shards of `arguments`, and returns its results as whole tensors.

        `inputs` and `outputs` have a layout for each tensor, and `axes` are all that those name.
        """
        with self.refusing(), self._inside(axes) as region:
            shards = _map_with(inputs, arguments, self._enter)
            results = _map_with(outputs, function(*shards), self._leave)
            region.gradients.hook(tensors_in(results))
        return results

    def axis(self, name: str) -> Axis:
        """Returns the axis of a collective, which must be manual unless it has one rank."""
        axis = self.any_axis(name)
        manual = (
            self._region.axes if self._region else self._ever_manual if is_in_backward() else ()
        )
        if axis.size > 1 and name not in manual:
            self.recorder.refuse(
                error_here(
                    f"{name!r} is not manual here; a collective needs a shardir.manual region "
                    "whose layouts name its axis"
                )
            )
        return axis

    def any_axis(self, name: str) -> Axis:
        """Returns an axis of the mesh, and notes that the trace now depends on the mesh."""
        self._trace.reads_mesh = True
        with self.refusing():
            return self.mesh.resolve(name)[0]

    def refuse_second_sum(self, x: Tensor, axis: Axis) -> None:
        """Raises if a hand-written backward sums a gradient that has been summed for it."""
        if self._region is None and axis not in manual_axes(x):
            self.recorder.refuse(
                error_here(
                    f"this gradient is the same on all ranks along {axis.name!r}, since shardir "
                    "has summed it already; leave out this sum, which would count it again"
                )
            )

    @contextmanager
    def _inside(self, axes: frozenset[str]) -> Generator[_Region]:
        if self._region:
            raise ShardirError("manual regions cannot nest; name all axes in the outer region")
        for name in sorted(axes):
            self.any_axis(name)
        self._ever_manual |= axes
        self.recorder.observer = self._observe
        self._region = _Region(axes, RegionGradients(), now(), is_in_backward())
        try:
            yield self._region
        finally:
            self._region = None

    def _enter(self, x: Tensor, text: str | None) -> Tensor:
        if text is None:
            return x
        shard = own_shard(x, input_layout(text, self.mesh, x))
        note_alias(x, shard)
        return shard

    def _leave(self, shard: Tensor, text: str | None) -> Tensor:
        layout = output_layout(text, self.mesh, shard) if text else None
        _check_shared(shard, layout)
        whole = whole_of(shard, layout) if layout else shard
        note_alias(shard, whole)
        return whole

    def _observe(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Looks at an op before it is recorded, from the trace's first region on."""
        operands = [item for item in flat([*args, *kwargs.values()]) if isinstance(item, Traced)]
        region = self._region
        in_backward = is_in_backward()
        if region and in_backward and not region.in_backward:
            self.recorder.refuse(error_here("a manual region cannot run a backward pass itself"))
        for operand in operands:
            value = value_of(operand)
            is_own = region and value.call and value.call.time > region.start
            if value.manual and not is_own and not in_backward:
                self.recorder.refuse(error_here(ESCAPES))
            if value.manual and schema_of(op).is_random:
                self.recorder.next_draw_along |= value.manual
            if region:
                region.gradients.note(operand)


ESCAPES = (
    "a value that differs between ranks is used outside its manual region; return it from the "
    "region, with a layout in outputs=, and keep it out of buffers such as batch norm's"
)


def tensors_in(value: Any) -> list[Tensor]:
    """Returns the tensors in a value that may be nested in tuples, lists, dicts and dataclasses."""
    found: list[Tensor] = []
    trees.map_tensors(value, lambda _, tensor: found.append(tensor) or tensor)
    return found


def _map_with(
    layouts: Sequence[str | None], value: Any, function: Callable[[Tensor, str | None], Tensor]
) -> Any:
    remaining = iter(layouts)
    return trees.map_tensors(value, lambda _, tensor: function(tensor, next(remaining)))


def _check_shared(shard: Tensor, layout: Layout | None) -> None:
    """Refuses an output that differs along an axis on which its layout says that ranks agree."""
    named = (*layout.split_axes, *layout.partial) if layout else ()
    for axis in sorted(manual_axes(shard).difference(named)):
        raise ShardirError(
            f"an output differs between the ranks along {axis.name!r}, but its layout in outputs= "
            f"does not name that axis; name it, or end with all_reduce(x, {axis.name!r})"
        )
