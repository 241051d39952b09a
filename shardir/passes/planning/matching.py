"""Which tensors one entry of a dict plan means, and what it asks of each.

A key is a glob over the names of tensors and modules. Its value is a layout, which needs a tensor,
or a style, which on a module goes to that module's weights.
"""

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
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.notation import parse_open_layout
from shardir.dialects.dist.open_layout import OpenLayout
from shardir.dialects.dist.origin import enclosing_modules
from shardir.dialects.dist.state import StateOp
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.module import functions_of, mesh_of, states_of, steps_of
from shardir.passes.planning.adapters import Adapters
from shardir.passes.planning.styles import ROUTING_STYLES, STYLES, FeatureDims
from shardir.passes.sharding.classes import FactorClasses
from shardir.support.errors import ShardirError, did_you_mean

PlanTarget = StateOp | BlockArgument
"""A tensor that a plan can place."""

Wish = Layout | OpenLayout | int | Hint | None
"""An exact layout, the dim to split over `tp`, the hint for a stack of experts, or nothing."""

_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def plan_targets(module: ModuleOp) -> dict[str, PlanTarget]:
    """Returns the model's tensors under all their names, and the arguments of @main.

    An argument is known as `arg0`, and by its own name unless that is taken.
    """
    targets: dict[str, PlanTarget] = {}
    for state in states_of(module).values():
        if state.role in ("parameter", "buffer", "constant"):
            targets |= dict.fromkeys((state.symbol, *state.aliases), state)
    main = functions_of(module).get("main")
    arguments = [argument for argument in main.args if is_tensor(argument)] if main else []
    targets |= {f"arg{argument.index}": argument for argument in arguments}
    named = {argument.name_hint: argument for argument in arguments if argument.name_hint}
    return targets | {name: argument for name, argument in named.items() if name not in targets}


class PlanMatcher:
    """Resolves the entries of a plan against one program.

    `modules` adds some that have no state.
    """

    def __init__(self, module: ModuleOp, modules: Iterable[str]) -> None:
        self.module = module
        self.mesh = mesh_of(module)
        self.targets = plan_targets(module)
        self.beneath = defaultdict[str, list[str]](list, {name: [] for name in modules})
        """For each module, the names of the tensors anywhere inside it. The model's own is ""."""
        for name in self.targets:
            for owner in ("", *enclosing_modules(_owner(name))):
                self.beneath[owner].append(name)

    def has(self, key: str) -> bool:
        """Returns whether a key matches any module or tensor."""
        return bool(_matches(key, self.beneath) or _matches(key, self.targets))

    def prefix_for(self, keys: Collection[str], optional: Container[str]) -> str:
        """Returns what to put before each key, such as "model.", if a module now wraps the model.

        That is "" unless no key matches as it is, and they all match inside exactly one module.
        """
        if not keys or any(map(self.has, keys)):
            return ""

        def serves(prefix: str) -> bool:
            has_required = all(key in optional or self.has(prefix + key) for key in keys)
            return has_required and any(self.has(prefix + key) for key in keys)

        prefixes = [f"{name}." for name in self.beneath if serves(f"{name}.")]
        return prefixes[0] if len(prefixes) == 1 else ""

    def wishes(self, key: str, value: str) -> list[tuple[str, Wish]]:
        """Returns the name of each tensor that an entry means, with what it asks of it."""
        if value.startswith("["):
            return [(name, self._layout(name, value)) for name in self._tensors(key)]
        if value in ROUTING_STYLES:
            if not _matches(key, self.beneath):
                raise _unmatched(key, self.beneath)
            return []
        if value not in STYLES:
            usual = "; use 'colwise', 'rowwise', 'replicate' or a layout such as '[tp, _]'"
            advice = did_you_mean(value, STYLES) or usual
            raise ShardirError(f"plan key {key!r} has the unsupported style {value!r}{advice}")
        return [(name, self._styled(name, value)) for name in self._weights(key, value)]

    def fits(self, key: str, value: str) -> bool:
        """Returns whether `wishes` accepts an entry."""
        try:
            self.wishes(key, value)
        except ShardirError:
            return False
        return True

    def _tensors(self, key: str) -> list[str]:
        """Returns the tensors that a key with a layout means."""
        if names := _matches(key, self.targets):
            return names
        if _matches(key, self.beneath):
            raise ShardirError(
                f"plan key {key!r} names a module, which takes a style; "
                f"a layout is for '{key}.weight'"
            )
        raise _unmatched(key, self.targets)

    def _weights(self, key: str, style: str) -> list[str]:
        """Returns the tensors that a key with a style means."""
        owners = _matches(key, self.beneath)
        names = _matches(key, self.targets)
        if not owners and not names:
            raise _unmatched(key, self.beneath)
        splits = STYLES[style] is not None
        for owner in owners:
            if splits:
                names += self._own_parameters(owner) or self._wrapped_parameters(owner)
            else:
                names += self.beneath[owner]
        if splits and not names:
            raise ShardirError(
                f"plan key {key!r} matches no module with a weight of its own to split {style}"
            )
        return names

    def _own_parameters(self, owner: str) -> list[str]:
        own = (name for name in self.beneath[owner] if _owner(name) == owner)
        return [name for name in own if _is_parameter(self.targets[name])]

    def _wrapped_parameters(self, owner: str) -> list[str]:
        """Returns the parameters of the one layer that a module holds beside any adapters."""
        weights = [name for name in self.beneath[owner] if self.targets[name] in self._base_weights]
        return self._own_parameters(_owner(weights[0])) if len(weights) == 1 else []

    def _layout(self, name: str, text: str) -> Layout | OpenLayout:
        try:
            layout = parse_open_layout(text, self.mesh, tensor_of(self.targets[name].type).shape)
        except ShardirError as error:
            raise ShardirError(f"the plan for {name!r}: {error.message}") from None
        if layout.base.partial:
            raise ShardirError(f"the plan for {name!r}: a weight or an input cannot be partial")
        return layout if layout.open else layout.base

    def _styled(self, name: str, style: str) -> Wish:
        target = self.targets[name]
        side = STYLES[style]
        if side is None:
            return Layout.replicated(self.mesh, tensor_of(target.type).shape)
        if not isinstance(target, StateOp):
            raise ShardirError(
                f"{name!r} is an argument, which takes a layout such as '[tp, _]', not a style"
            )
        if side != "expert":
            return self._feature_dims.dim(target, _owner(name), side)
        for role in (AxisRole.EXPERT, AxisRole.TENSOR):
            if self.mesh.size_for(role) > 1:
                return Hint(0, axis_name(role))
        return None

    @cached_property
    def _feature_dims(self) -> FeatureDims:
        return FeatureDims(self.module)

    @cached_property
    def _base_weights(self) -> set[StateOp]:
        """The matrices that the step uses, other than adapters and a quantized one's scales."""
        states = states_of(self.module)
        classes = FactorClasses(steps_of(self.module))
        adapters = Adapters(self.module, classes).weights
        weights = (name for name in classes.states if _owner(name) not in states)
        used = (states[name] for name in weights if name not in adapters)
        return {state for state in used if _is_parameter(state) and _is_matrix(state)}


def _matches(key: str, names: Mapping[str, object]) -> list[str]:
    """Returns the names that a key matches. One that is a name itself is not taken as a glob."""
    return [key] if key in names else [name for name in names if name and fnmatchcase(name, key)]


def _unmatched(key: str, names: Iterable[str]) -> ShardirError:
    """Returns the error for a key that matches none of `names`, with the closest as advice."""
    if "*" in key:
        names = (_LAYER_NUMBER.sub("*", name) for name in names)
    choices = list(dict.fromkeys(filter(None, names)))
    # The last part says most about what was meant, and a missing prefix would drown it.
    close_ends = get_close_matches(_last_part(key), set(map(_last_part, choices)), n=1)
    likely = [name for name in choices if _last_part(name) in close_ends]
    examples = f"; the names begin {', '.join(choices[:5])}" if choices else ""
    advice = did_you_mean(key, likely) or did_you_mean(key, choices) or examples
    return ShardirError(f"plan key {key!r} matches nothing{advice}")


def _is_parameter(target: PlanTarget) -> bool:
    return isinstance(target, StateOp) and target.role == "parameter"


def _is_matrix(state: StateOp) -> bool:
    return len([size for size in state.tensor.shape if size > 1]) > 1


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]
