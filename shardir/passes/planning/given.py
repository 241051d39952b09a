"""Plans such as `{"layers.*.up": "colwise", "head.weight": "[tp, _]"}`, into the IR and out of it.

`matching.py` says what one entry asks of which tensors. This file settles the entries against each
other, and writes the outcome as layouts and hints.
"""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, BlockArgument

from shardir.dialects.dist.axes import AxisRole, axis_name
from shardir.dialects.dist.declarations import Hint
from shardir.dialects.dist.dims import axes_of
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import MICROBATCH_AXIS, Mesh
from shardir.dialects.dist.notation import parse_mesh
from shardir.dialects.dist.open_layout import OpenLayout
from shardir.dialects.dist.state import StateOp
from shardir.dialects.dist.types import (
    open_layout_of,
    set_type,
    tensor_of,
    with_layout,
    with_open_layout,
)
from shardir.dialects.module import functions_of, mesh_of, refresh_signature, replace_mesh
from shardir.dialects.settings import update_options
from shardir.passes.inlining.calls import inline_blocks
from shardir.passes.planning.matching import PlanMatcher, PlanTarget, Wish, plan_targets
from shardir.passes.remarks import remark
from shardir.passes.sharding.zero import before_zero, parameter_zero_axes
from shardir.passes.unfolding.stacks import unfold_stacks
from shardir.support.errors import ShardirError

MESH_KEY = "@mesh"
"""Under this key a plan says how the mesh's axes are split, if it names a part such as `tp.0`."""


class _Request(NamedTuple):
    """What an entry of a plan asks of one tensor."""

    wish: Wish
    name: str
    """The name under which the entry matched it. Tied weights have several."""
    entry: str
    """The entry as text, for errors and for the report."""


def apply_plan(
    module: ModuleOp,
    plan: Mapping[str, str],
    modules: Iterable[str] = (),
    *,
    strict: bool = True,
    optional: Container[str] = (),
) -> None:
    """Writes a plan into a program, and leaves the other tensors to `propagate`.

    `modules` may name modules that have no state, so that keys can match those too. Without
    `strict`, entries that do not fit are left out, for a model that has changed since the plan was
    checked. The `optional` keys need not match anything.
    """
    annotate(module, plan, modules, strict=strict, optional=optional)
    update_options(module, plan="given")


def annotate(
    module: ModuleOp,
    plan: Mapping[str, str],
    modules: Iterable[str] = (),
    *,
    strict: bool = True,
    optional: Container[str] = (),
) -> None:
    """Writes a plan into a program as `apply_plan` does, but lets the planner place the rest."""
    _check_types(plan)
    inline_blocks(module)  # an entry may name one layer, and a style depends on the ops around it
    unfold_stacks(module)
    if MESH_KEY in plan:
        _split_axes(module, parse_mesh(plan[MESH_KEY]))
    entries = {key: value for key, value in plan.items() if key != MESH_KEY}
    requests = _requests(PlanMatcher(module, modules), entries, strict, optional)
    for target, request in requests.items():
        _write(module, target, request)
    mesh = mesh_of(module)
    has_styles = any(isinstance(request.wish, int) for request in requests.values())
    if has_styles and not mesh.axes_for(AxisRole.TENSOR):
        remark(module, f"the plan's styles split nothing, since the mesh {mesh} has no 'tp' axis")


def plan_of(module: ModuleOp) -> dict[str, str]:
    """Returns the layouts decided so far as a plan, without stages, microbatches and ZeRO."""
    mesh = mesh_of(module)
    by_zero = parameter_zero_axes(module)
    plan: dict[str, str] = {}
    listed: set[PlanTarget] = set()  # a tensor with several names appears under the first
    for name, target in plan_targets(module).items():
        layout = tensor_of(target.type).layout
        if layout is None or target in listed or _is_unsplit_buffer(target, layout):
            continue
        zero_axes = by_zero.get(target.symbol, ()) if isinstance(target, StateOp) else ()
        added = [axis for axis in mesh.axes if axis.is_microbatch or axis in zero_axes]
        plan[name] = before_zero(layout, zero_axes).without(added).notation
        listed.add(target)
    names_a_part = any("." in notation for notation in plan.values())
    if not names_a_part:
        return plan
    axes = [axis for axis in mesh.axes if axis.name != MICROBATCH_AXIS]
    return {MESH_KEY: Mesh.of(axes).notation} | plan


def _is_unsplit_buffer(target: PlanTarget, layout: Layout) -> bool:
    return isinstance(target, StateOp) and target.role != "parameter" and not layout.split_axes


def _check_types(plan: Mapping[str, str]) -> None:
    if not isinstance(plan, Mapping):
        raise ShardirError(f"a plan is 'auto', 'megatron' or a dict, not {plan!r:.100}")
    for key, value in plan.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise ShardirError(
                f"plan entry {key!r}: {value!r:.100} must map a name to a style or a layout, "
                "as text"
            )


def _requests(
    matcher: PlanMatcher, entries: Mapping[str, str], strict: bool, optional: Container[str]
) -> dict[PlanTarget, _Request]:
    """Returns the one request that counts for each tensor that the entries match."""
    prefix = matcher.prefix_for(entries, optional)
    requests: dict[PlanTarget, _Request] = {}
    for key, value in entries.items():
        pattern = prefix + key
        if key in optional and not matcher.has(pattern):
            continue
        if not strict and not matcher.fits(pattern, value.strip()):
            continue
        for name, wish in matcher.wishes(pattern, value.strip()):
            target = matcher.targets[name]
            request = _Request(wish, name, f"{key!r}: {value!r}")
            earlier = requests.setdefault(target, request)
            if _covers(wish, earlier.wish):
                requests[target] = request
            elif strict and not _covers(earlier.wish, wish):
                raise _conflict(earlier, request)
    return requests


def _covers(wish: Wish, other: Wish) -> bool:
    """Returns whether `wish` does all that `other` asks: a layout may spell out a style's split."""
    if isinstance(wish, Layout) and isinstance(other, OpenLayout):
        return other.admits(wish)
    if isinstance(wish, Layout) and isinstance(other, int):
        axes = (axis for axis in wish.mesh.axes_for(AxisRole.TENSOR) if axis.size > 1)
        return all(axis in axes_of(wish.dims[other]) for axis in axes)
    if isinstance(wish, Layout) and isinstance(other, Hint):
        return set(wish.mesh.resolve(other.axis)) <= set(axes_of(wish.dims[other.dim]))
    if isinstance(wish, int) and other == Hint(0, axis_name(AxisRole.EXPERT)):
        return True  # a stack of experts is split over `ep` besides any other hint
    return other is None or wish == other


def _conflict(earlier: _Request, later: _Request) -> ShardirError:
    is_tied = earlier.name != later.name
    what = f"the tied weights {earlier.name!r} and {later.name!r}" if is_tied else repr(later.name)
    return ShardirError(f"the plan entries {earlier.entry} and {later.entry} conflict for {what}")


def _write(module: ModuleOp, target: PlanTarget, request: _Request) -> None:
    wish = request.wish
    written = tensor_of(target.type).layout
    if wish is None or wish == written:
        return
    if written and isinstance(wish, OpenLayout) and wish.admits(written):
        return
    written = written or _unmet_open_layout(target, wish)
    if written is not None:
        raise ShardirError(
            f"the plan entry {request.entry} conflicts with the layout {written} "
            f"that {request.name!r} already has"
        )
    if isinstance(target, BlockArgument):
        assert isinstance(wish, Layout | OpenLayout)
        set_type(target, _typed(target, wish))
        refresh_signature(functions_of(module)["main"])
        return
    if isinstance(wish, Layout | OpenLayout):
        target.type = _typed(target, wish)
        target.hint = None
    elif isinstance(wish, Hint):
        target.hint = wish
    elif mesh_of(module).axes_for(AxisRole.TENSOR):
        target.hint = Hint(wish, axis_name(AxisRole.TENSOR))
    else:
        return  # `annotate` remarks on that
    target.why = f"the plan has {request.entry}"


def _unmet_open_layout(target: PlanTarget, wish: Wish) -> OpenLayout | None:
    """Returns the open layout that a tensor is written with, unless `wish` is within it."""
    written = open_layout_of(target.type)
    return None if _covers(wish, written) else written


def _typed(target: PlanTarget, layout: Layout | OpenLayout) -> Attribute:
    if isinstance(layout, OpenLayout):
        return with_open_layout(target.type, layout)
    return with_layout(target.type, layout)


def _split_axes(module: ModuleOp, wanted: Mesh) -> None:
    """Splits the axes of the module's mesh into the parts that `wanted` has."""
    mesh = mesh_of(module)
    if _whole_axes(mesh) != _whole_axes(wanted):
        raise ShardirError(f"the plan is for the mesh {wanted}, but the program's is {mesh}")
    if not set(wanted.axes) <= set(mesh.axes):
        replace_mesh(module, mesh.with_axes(wanted.axes))


def _whole_axes(mesh: Mesh) -> list[tuple[str, int]]:
    """Returns the names and sizes of the axes as they were before any was split."""
    names = dict.fromkeys(axis.base_name for axis in mesh.axes if axis.name != MICROBATCH_AXIS)
    return [(name, mesh.size_of(name)) for name in names]
