"""Plans as dicts: `{"layers.*.up": "colwise", "head.weight": "[tp, _]"}`, into the IR and out of it."""

import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument

from shardir.dialects.dist.axes import AxisRole, axis_name
from shardir.dialects.dist.declarations import Hint
from shardir.dialects.dist.dims import axes_of
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import MICROBATCH_AXIS, Axis, Mesh
from shardir.dialects.dist.notation import parse_layout, parse_mesh
from shardir.dialects.dist.state import StateOp
from shardir.dialects.dist.types import is_tensor, set_type, tensor_of, with_layout
from shardir.dialects.module import (
    functions_of,
    mesh_of,
    refresh_signature,
    replace_mesh,
    states_of,
    steps_of,
)
from shardir.dialects.settings import update_options
from shardir.errors import ShardirError, did_you_mean
from shardir.passes.planning.adapters import Adapters
from shardir.passes.planning.styles import ROUTING_STYLES, STYLES, Features
from shardir.passes.remarks import remark
from shardir.passes.sharding.classes import FactorClasses
from shardir.passes.sharding.zero import before_zero, parameter_zero_axes

MESH_KEY = "@mesh"
"""Under this key a plan says how the mesh's axes are split, if its layouts name a part such as `tp.0`."""

Target = StateOp | BlockArgument
Choice = Layout | int | Hint | None
"""An exact layout, the dim that a hint splits over `tp`, the hint for a stack of experts, or nothing."""


def apply_plan(
    module: ModuleOp,
    plan: Mapping[str, str],
    modules: Iterable[str] = (),
    *,
    strict: bool = True,
    optional: Container[str] = (),
) -> None:
    """Writes a plan into a program, and leaves the rest to inference. `modules` may name some that have no state.

    Without `strict`, entries that do not fit are left out, for a model that has changed since the plan was checked.
    The `optional` keys need not match anything.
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
    """As `apply_plan`, but the planner may still choose for the rest."""
    if not isinstance(plan, Mapping):
        raise ShardirError(f"a plan is 'auto', 'megatron' or a dict, not {plan!r:.100}")
    for key, value in plan.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise ShardirError(f"plan entry {key!r}: {value!r:.100} must map a name to a style or a layout, as text")
    if MESH_KEY in plan:
        _split_axes(module, parse_mesh(plan[MESH_KEY]))
    matcher, chosen = _Matcher(module, modules), dict[Target, tuple[Choice, str, str]]()
    entries = {key: value for key, value in plan.items() if key != MESH_KEY}
    prefix = matcher.prefix_for(entries, optional)
    for key, value in entries.items():
        if key in optional and not matcher.has(prefix + key):
            continue
        if not strict and not matcher.fits(prefix + key, value.strip()):
            continue
        for name, target, choice in matcher.choices(prefix + key, value.strip()):
            earlier, earlier_name, earlier_entry = chosen.setdefault(target, (choice, name, f"{key!r}: {value!r}"))
            if _spells_out(choice, earlier):
                chosen[target] = choice, name, f"{key!r}: {value!r}"
            elif strict and not _spells_out(earlier, choice):
                what = repr(name) if name == earlier_name else f"the tied weights {earlier_name!r} and {name!r}"
                raise ShardirError(f"the plan entries {earlier_entry} and {key!r}: {value!r} conflict for {what}")
    for target, (choice, name, entry) in chosen.items():
        _write(module, target, choice, name, entry)
    if not mesh_of(module).axes_for(AxisRole.TENSOR) and any(
        isinstance(choice, int) for choice, _, _ in chosen.values()
    ):
        remark(module, f"the plan's styles split nothing, since the mesh {mesh_of(module)} has no 'tp' axis")


def plan_of(module: ModuleOp) -> dict[str, str]:
    """The layouts decided so far, without what stages, microbatches and ZeRO add."""
    mesh = mesh_of(module)
    by_zero = parameter_zero_axes(module)
    plan: dict[Target, tuple[str, str]] = {}
    for name, target in _targets(module).items():
        is_state = isinstance(target, StateOp)
        if (layout := tensor_of(target.type).layout) and (
            not is_state or target.role == "parameter" or layout.split_axes
        ):
            added = by_zero.get(target.symbol, ()) if is_state else ()
            layout = before_zero(layout, added)
            gone = [axis for axis in mesh.axes if axis.is_microbatch or axis in added]
            plan.setdefault(target, (name, layout.without(gone).notation))
    axes = [axis for axis in mesh.axes if axis.name != MICROBATCH_AXIS]
    split = {MESH_KEY: Mesh.of(axes).notation} if any("." in text for _, text in plan.values()) else {}
    return split | dict(plan.values())


def _targets(module: ModuleOp) -> dict[str, Target]:
    """The model's tensors under all their names, and the arguments of @main as `arg0` and by their own."""
    own = [state for state in states_of(module).values() if state.role in ("parameter", "buffer", "constant")]
    targets: dict[str, Target] = {name: state for state in own for name in (state.symbol, *state.aliases)}
    arguments = list(filter(is_tensor, main.args)) if (main := functions_of(module).get("main")) else []
    targets |= {f"arg{argument.index}": argument for argument in arguments}
    return targets | {name: a for a in arguments if (name := a.name_hint) and name not in targets}


class _Matcher:
    def __init__(self, module: ModuleOp, modules: Iterable[str]) -> None:
        self.module, self.mesh, self.targets = module, mesh_of(module), _targets(module)
        self.beneath = defaultdict[str, list[str]](list, {name: [] for name in modules})
        for name in self.targets:
            for end in (0, *(match.start() for match in re.finditer(r"\.", name))):
                self.beneath[name[:end]].append(name)

    @cached_property
    def features(self) -> Features:
        return Features(self.module)

    @cached_property
    def base_weights(self) -> set[StateOp]:
        """The matrices that the step uses, other than adapters."""
        states, classes = states_of(self.module), FactorClasses(steps_of(self.module))
        adapters = Adapters(self.module, classes).weights
        used = (states[name] for name in classes.states if name not in adapters)
        return {state for state in used if state.role == "parameter" and sum(n > 1 for n in state.tensor.shape) > 1}

    def has(self, key: str) -> bool:
        return bool(_matches(key, self.beneath) or _matches(key, self.targets))

    def prefix_for(self, keys: Collection[str], optional: Container[str]) -> str:
        """A plan that was written for a model still applies once another module wraps that model."""
        if not keys or any(map(self.has, keys)):
            return ""
        inner = [
            f"{name}."
            for name in self.beneath
            if all(key in optional or self.has(f"{name}.{key}") for key in keys)
            if any(self.has(f"{name}.{key}") for key in keys)
        ]
        return inner[0] if len(inner) == 1 else ""

    def choices(self, key: str, value: str) -> list[tuple[str, Target, Choice]]:
        if value.startswith("["):
            return [(name, self.targets[name], self._layout(name, value)) for name in self._tensors(key)]
        if value in ROUTING_STYLES:
            if not _matches(key, self.beneath):
                raise self._unmatched(key, self.beneath)
            return []
        if value not in STYLES:
            advice = (
                did_you_mean(value, STYLES) or "; use 'colwise', 'rowwise', 'replicate' or a layout such as '[tp, _]'"
            )
            raise ShardirError(f"plan key {key!r} has the unsupported style {value!r}{advice}")
        return [(name, self.targets[name], self._styled(name, value)) for name in self._weights(key, value)]

    def fits(self, key: str, value: str) -> bool:
        try:
            self.choices(key, value)
        except ShardirError:
            return False
        return True

    def _tensors(self, key: str) -> list[str]:
        if names := _matches(key, self.targets):
            return names
        if _matches(key, self.beneath):
            raise ShardirError(f"plan key {key!r} names a module, which takes a style; a layout is for '{key}.weight'")
        raise self._unmatched(key, self.targets)

    def _weights(self, key: str, style: str) -> list[str]:
        owners, direct = _matches(key, self.beneath), _matches(key, self.targets)
        if not owners and not direct:
            raise self._unmatched(key, self.beneath)
        if STYLES[style]:
            names = [name for owner in owners for name in self._own_parameters(owner) or self._wrapped(owner)]
        else:
            names = [name for owner in owners for name in self.beneath[owner]]
        if STYLES[style] and not names and not direct:
            raise ShardirError(f"plan key {key!r} matches no module with a weight of its own to split {style}")
        return [*direct, *names]

    def _own_parameters(self, owner: str) -> list[str]:
        own = (name for name in self.beneath[owner] if _owner(name) == owner)
        return [name for name in own if isinstance(state := self.targets[name], StateOp) and state.role == "parameter"]

    def _wrapped(self, owner: str) -> list[str]:
        """The parameters of the one layer that a module holds, beside any adapters."""
        weights = [name for name in self.beneath[owner] if self.targets[name] in self.base_weights]
        return self._own_parameters(_owner(weights[0])) if len(weights) == 1 else []

    def _layout(self, name: str, text: str) -> Layout:
        try:
            layout = parse_layout(text, self.mesh, tensor_of(self.targets[name].type).shape)
        except ShardirError as error:
            raise ShardirError(f"the plan for {name!r}: {error.message}") from None
        if layout.partial:
            raise ShardirError(f"the plan for {name!r}: a weight or an input cannot be partial")
        return layout

    def _styled(self, name: str, style: str) -> Choice:
        target = self.targets[name]
        if (side := STYLES[style]) is None:
            return Layout.replicated(self.mesh, tensor_of(target.type).shape)
        if not isinstance(target, StateOp):
            raise ShardirError(f"{name!r} is an argument, which takes a layout such as '[tp, _]', not a style")
        if side == "expert":
            roles = (role for role in (AxisRole.EXPERT, AxisRole.TENSOR) if self.mesh.size_for(role) > 1)
            return next((Hint(0, axis_name(role)) for role in roles), None)
        return self.features.dim(target, _owner(name), side)

    def _unmatched(self, key: str, names: Iterable[str]) -> ShardirError:
        folded = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", n) if "*" in key else n for n in names if n))
        # The last part says most about what was meant, and a missing prefix would drown it.
        ends = get_close_matches(key.rpartition(".")[2], {name.rpartition(".")[2] for name in folded}, n=1)
        likely = [name for name in folded if name.rpartition(".")[2] in ends]
        advice = (
            did_you_mean(key, likely)
            or did_you_mean(key, folded)
            or (f"; the names begin {', '.join(folded[:5])}" if folded else "")
        )
        return ShardirError(f"plan key {key!r} matches nothing{advice}")


def _matches(key: str, names: Mapping[str, object]) -> list[str]:
    return [key] if key in names else [name for name in names if name and fnmatchcase(name, key)]


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _spells_out(exact: Choice, other: Choice) -> bool:
    """Whether `exact` does all that `other` asks for: a layout may say how to factor a style's dim."""
    if isinstance(exact, Layout) and isinstance(other, int):
        return all(
            axis in axes_of(exact.dims[other]) or axis.size == 1 for axis in exact.mesh.axes_for(AxisRole.TENSOR)
        )
    if isinstance(exact, Layout) and isinstance(other, Hint):
        return set(exact.mesh.resolve(other.axis)) <= set(axes_of(exact.dims[other.dim]))
    if isinstance(exact, int) and other == Hint(0, axis_name(AxisRole.EXPERT)):
        return True  # a stack of experts is split over `ep` besides any other hint
    return other is None or exact == other


def _base(axis: Axis) -> str:
    return axis.name.partition(".")[0]


def _write(module: ModuleOp, target: Target, choice: Choice, name: str, entry: str) -> None:
    written = tensor_of(target.type).layout
    if choice is None or choice == written:
        return
    if written is not None:
        raise ShardirError(f"the plan entry {entry} conflicts with the layout {written} that {name!r} already has")
    if isinstance(target, BlockArgument):
        assert isinstance(choice, Layout)
        set_type(target, with_layout(target, choice))
        refresh_signature(functions_of(module)["main"])
    elif isinstance(choice, Layout):
        target.type = with_layout(target.type, choice)
        target.hint, target.why = None, f"the plan has {entry}"
    elif isinstance(choice, Hint):
        target.hint, target.why = choice, f"the plan has {entry}"
    elif mesh_of(module).axes_for(AxisRole.TENSOR):
        target.hint, target.why = Hint(choice, axis_name(AxisRole.TENSOR)), f"the plan has {entry}"


def _split_axes(module: ModuleOp, wanted: Mesh) -> None:
    mesh = mesh_of(module)
    names = [[*dict.fromkeys(_base(a) for a in m.axes if a.name != MICROBATCH_AXIS)] for m in (mesh, wanted)]
    if names[0] != names[1] or any(mesh.size_of(name) != wanted.size_of(name) for name in names[0]):
        raise ShardirError(f"the plan is for the mesh {wanted}, but the program's is {mesh}")
    if not set(wanted.axes) <= set(mesh.axes):
        replace_mesh(module, mesh.with_axes(wanted.axes))
