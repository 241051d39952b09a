"""The pass for mixed precision and ZeRO: it adds fp32 master weights, and splits update state.

It adds no communication: `insert-reshards` later derives that from the new layouts.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.blocks.stacks import CollectOp
from shardir.dialects.builder import Builder
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.origin import Phase, error_at, phase_of
from shardir.dialects.dist.state import LoadOp, PersistOp, StateOp, StoreOp
from shardir.dialects.dist.types import layout_of, set_type, tensor_of, tensor_type, with_layout
from shardir.dialects.module import body_ops, refresh_signature, states_of, steps_of
from shardir.dialects.optim import GradientMarker, GradientOp, UpdateOp, gradient_markers
from shardir.dialects.settings import options_of, update_options
from shardir.passes.sharding.inference import infer_layouts
from shardir.passes.sharding.zero import zero_axes, zero_layout
from shardir.passes.training.dtypes import LOW_PRECISION, cast_to, set_dtype


@dataclass(frozen=True)
class MasterWeights(ModulePass):
    """Gives each trained low-precision parameter an fp32 master, and splits state by ZeRO.

    Needs `propagate`. The master starts from the parameter's value before its cast. From `zero=1`
    on, each update runs on a part of the shard that its rank has, and the master and moments take
    that layout, so gradients arrive by reduce-scatter and parameters return by all-gather. `zero=2`
    also makes `pipeline` scatter each microbatch's gradient, and `zero=3` splits the parameters.
    `master_grad` accumulates and reduces gradients in fp32.
    """

    name = "master-weights"

    zero: int | None = None
    master_grad: bool | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        options = update_options(op, zero=self.zero, master_grad=self.master_grad)
        axes = zero_axes(op)
        _retype_gradients(op, axes, widen=bool(options.master_grad))
        editor = _StateEditor(op)
        for marker in _returned_gradients(op):
            parameter = editor.states[marker.symbol]
            if parameter.tensor.dtype in LOW_PRECISION:
                editor.declare_master(parameter, marker)
        for update, parameter in editor.updates():
            if tensor_of(update.parameter).dtype in LOW_PRECISION:
                editor.add_master(update, parameter)
            editor.split_update(update, zero_layout(layout_of(update.results[0]), axes))
        if options.zero == 3:
            editor.split_parameters(axes)
        infer_layouts(op)  # for the ops whose layouts were cleared, and the new ones


class _StateEditor:
    """Adds and retypes a module's states, and keeps the ops that touch them in line."""

    def __init__(self, module: ModuleOp) -> None:
        self.module = module
        self.states = states_of(module)
        self.loads: dict[str, list[LoadOp]] = {}
        self.persists: dict[str, PersistOp] = {}
        self.update_ops: list[UpdateOp] = []
        for op in body_ops(module):
            if isinstance(op, LoadOp):
                self.loads.setdefault(op.symbol, []).append(op)
            elif isinstance(op, PersistOp):
                self.persists[op.symbol] = op
            elif isinstance(op, UpdateOp):
                self.update_ops.append(op)

    def updates(self) -> list[tuple[UpdateOp, StateOp]]:
        """Returns each update of a parameter or of a master weight, with that state."""
        pairs = [(op, self._state_of(op.parameter)) for op in self.update_ops]
        trained = ("parameter", "master")
        return [(op, state) for op, state in pairs if state and state.role in trained]

    def add_master(self, update: UpdateOp, parameter: StateOp) -> None:
        """Makes `update` work on a new master weight. The parameter gets a cast of the result."""
        master = self.declare_master(parameter, update)
        load = Builder(update).insert(LoadOp.of(master.symbol, master.type))
        self.loads[master.symbol] = [load]
        update.operands[0] = load.results[0]

        updated = update.results[0]
        uses = list(updated.uses)
        builder = Builder.after(updated)
        set_type(updated, master.type)
        builder.insert(StoreOp.of(updated, master.symbol))
        narrow = builder.aten("to", updated, dtype=parameter.tensor.dtype)
        for use in uses:
            use.operation.operands[use.index] = narrow

    def declare_master(self, parameter: StateOp, marker: GradientMarker) -> StateOp:
        """Adds a parameter's master weight and its first value, in the layout of `marker`."""
        name = f"{parameter.symbol}.master"
        layout = layout_of(marker.results[0])
        if name in self.states:
            message = f"@{parameter.symbol} is updated in low precision, though @{name} exists"
            raise error_at(marker, message)
        type_ = tensor_type(layout.shape, "f32", layout)
        master = self.states[name] = StateOp.declare(name, "master", type_, of=parameter.symbol)
        self.module.body.block.insert_op_after(master, parameter)
        if persist := self.persists.get(parameter.symbol):
            builder = Builder(persist)
            first_value = cast_to(builder, _before_cast(persist.operands[0]), "f32")
            builder.insert(PersistOp.of(first_value, name))
        return master

    def split_update(self, update: UpdateOp, layout: Layout) -> None:
        """Runs an update in `layout`, which its master weight and its moments take too."""
        if layout == layout_of(update.results[0]):
            return
        updated = (update.parameter, *update.slots.values())
        for operand, result in zip(updated, update.results, strict=True):
            if tensor_of(result).shape != layout.shape:  # as a step counter's is
                continue
            set_type(result, with_layout(result, layout))
            state = self._state_of(operand)
            if state and state.role != "parameter":
                self._retype(state, layout)
        _clear_dependent_layouts(update.gradient)
        _clear_dependent_layouts(update.results[0])

    def split_parameters(self, axes: Axes) -> None:
        for state in self.states.values():
            if state.role == "parameter":
                self._retype(state, zero_layout(layout_of(state.type), axes))

    def _retype(self, state: StateOp, layout: Layout) -> None:
        state.type = with_layout(state.type, layout)
        for load in self.loads.get(state.symbol, ()):
            set_type(load.results[0], state.type)

    def _state_of(self, value: SSAValue) -> StateOp | None:
        return self.states[value.owner.symbol] if isinstance(value.owner, LoadOp) else None


def _retype_gradients(module: ModuleOp, axes: Axes, widen: bool) -> None:
    for function in steps_of(module):
        for marker in gradient_markers(function.body.block):
            if widen:
                _widen_gradient(marker)
            if isinstance(marker, GradientOp):
                _split_gradient(marker, axes)
        refresh_signature(function)


def _returned_gradients(module: ModuleOp) -> list[GradientOp]:
    """Returns the gradients for an update outside the program, if that is to have master weights.

    In the user's own loop, a model that is in low precision by itself trains as it would on one
    device, so it gets none.
    """
    convention = convention_of(module)
    wants_masters = options_of(module).precision or not convention.is_call
    wanted = set(convention.gradients) if wants_masters else ()
    return [op for op in body_ops(module) if isinstance(op, GradientOp) and op.symbol in wanted]


def _before_cast(value: SSAValue) -> SSAValue:
    """Returns the fp32 or fp64 value that `value` is a cast of, or else `value`."""
    op = value.owner
    if not isinstance(op, AtenOp) or op.name != "aten.to":
        return value
    source = op.operands[0]
    return source if tensor_of(source).dtype in ("f32", "f64") else value


def _widen_gradient(marker: GradientMarker) -> None:
    """Casts a gradient to fp32 as soon as it is computed, for the marker and the update phase."""
    gradient = marker.gradient
    if tensor_of(gradient).dtype not in LOW_PRECISION:
        return
    wide = cast_to(Builder.after(gradient), gradient, "f32")

    def reads_wide(op: Operation) -> bool:
        return op is marker or (_is_updating(op) and op is not wide.owner)

    gradient.replace_uses_with_if(wide, lambda use: reads_wide(use.operation))
    if isinstance(marker, GradientOp):
        set_dtype(marker.result, "f32")


def _split_gradient(marker: GradientOp, axes: Axes) -> None:
    layout = zero_layout(layout_of(marker.result), axes)
    if layout != layout_of(marker.result):
        set_type(marker.result, with_layout(marker.result, layout))
        _clear_dependent_layouts(marker.result)


def _is_updating(op: Operation) -> bool:
    return isinstance(op, AtenOp | CollectOp) and phase_of(op) == Phase.UPDATE


def _clear_dependent_layouts(value: SSAValue) -> None:
    """Clears the update phase's layouts that followed from `value`, such as the gradient norm's."""
    for op in {use.operation for use in value.uses if _is_updating(use.operation)}:
        for result in op.results:
            if tensor_of(result).layout:
                set_type(result, with_layout(result, None))
                _clear_dependent_layouts(result)
