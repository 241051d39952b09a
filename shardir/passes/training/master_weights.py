from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.aten.op import AtenOp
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

LOW_PRECISION = ("bf16", "f16")


@dataclass(frozen=True)
class MasterWeights(ModulePass):
    """Gives each trained low-precision parameter an fp32 master, and splits training state over `dp` (ZeRO).

    Needs `propagate`. The master starts from the parameter's value before its cast. From `zero=1` on, each update
    runs on a part of the shard that its rank has, and the master and moments take that layout, so gradients arrive
    by reduce-scatter and parameters return by all-gather. `zero=2` also makes `pipeline` scatter each microbatch's
    gradient, and `zero=3` splits the parameters. `master_grad` accumulates and reduces gradients in fp32.
    """

    name = "master-weights"

    zero: int | None = None
    master_grad: bool | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        options = update_options(op, zero=self.zero, master_grad=self.master_grad)
        axes = zero_axes(op)
        for function in steps_of(op):
            for marker in gradient_markers(function.body.block):
                if options.master_grad:
                    _widen_gradient(marker)
                if isinstance(marker, GradientOp):
                    _split_gradient(marker, axes)
            refresh_signature(function)
        program = _Program(op)
        for marker in _returned_gradients(op):
            if program.states[marker.symbol].tensor.dtype in LOW_PRECISION:
                program.declare_master(program.states[marker.symbol], marker)
        for update, parameter in program.updates():
            if tensor_of(update.parameter).dtype in LOW_PRECISION:
                program.add_master(update, parameter)
            program.split_update(update, zero_layout(layout_of(update.results[0]), axes))
        for state in program.states.values() if options.zero == 3 else ():
            if state.role == "parameter":
                program.retype(state, zero_layout(layout_of(state.type), axes))
        infer_layouts(op)


class _Program:
    """The states of a module, with the ops that touch each."""

    def __init__(self, module: ModuleOp) -> None:
        self.module, self.states = module, states_of(module)
        self.loads: dict[str, list[LoadOp]] = {}
        self.marks: dict[str, PersistOp] = {}
        self.update_ops: list[UpdateOp] = []
        for op in body_ops(module):
            if isinstance(op, LoadOp):
                self.loads.setdefault(op.symbol, []).append(op)
            elif isinstance(op, PersistOp):
                self.marks[op.symbol] = op
            elif isinstance(op, UpdateOp):
                self.update_ops.append(op)

    def updates(self) -> list[tuple[UpdateOp, StateOp]]:
        """Each update of a parameter or a master, with that state."""
        read = [(op, self._state_of(op.parameter)) for op in self.update_ops]
        return [(op, state) for op, state in read if state and state.role in ("parameter", "master")]

    def add_master(self, update: UpdateOp, parameter: StateOp) -> None:
        name, type_ = f"{parameter.symbol}.master", self.declare_master(parameter, update).type
        load = Builder(update).insert(LoadOp.of(name, type_))
        self.loads[name], update.operands[0] = [load], load.results[0]
        result, builder = update.results[0], Builder.after(update.results[0])
        users = list(result.uses)
        set_type(result, type_)
        builder.insert(StoreOp.of(result, name))
        low = builder.aten("to", result, dtype=parameter.tensor.dtype)
        for use in users:
            use.operation.operands[use.index] = low

    def declare_master(self, parameter: StateOp, marker: GradientMarker) -> StateOp:
        """It starts in the layout of the marker's result."""
        name, layout = f"{parameter.symbol}.master", layout_of(marker.results[0])
        if name in self.states:
            raise error_at(marker, f"@{parameter.symbol} is updated in low precision, though @{name} exists")
        type_ = tensor_type(layout.shape, "f32", layout)
        master = self.states[name] = StateOp.declare(name, "master", type_, of=parameter.symbol)
        self.module.body.block.insert_op_after(master, parameter)
        if mark := self.marks.get(parameter.symbol):
            builder = Builder(mark)
            builder.insert(PersistOp.of(cast(builder, _before_cast(mark.operands[0]), "f32"), name))
        return master

    def split_update(self, update: UpdateOp, layout: Layout) -> None:
        """Runs an update in `layout`, and reopens the layouts of what depends on that."""
        if layout == layout_of(update.results[0]):
            return
        for operand, result in zip((update.parameter, *update.slots.values()), update.results, strict=True):
            if tensor_of(result).shape == layout.shape:
                set_type(result, with_layout(result, layout))
                if (state := self._state_of(operand)) and state.role != "parameter":
                    self.retype(state, layout)
        _reopen_users(update.gradient)
        _reopen_users(update.results[0])

    def retype(self, state: StateOp, layout: Layout) -> None:
        state.type = with_layout(state.type, layout)
        for load in self.loads.get(state.symbol, ()):
            set_type(load.results[0], state.type)

    def _state_of(self, value: SSAValue) -> StateOp | None:
        return self.states[value.owner.symbol] if isinstance(value.owner, LoadOp) else None


def _returned_gradients(module: ModuleOp) -> list[GradientOp]:
    """The markers of the gradients for an update outside the program, if that is to have master weights.

    In the user's own loop, a model that is in low precision by itself trains as it would on one device.
    """
    convention = convention_of(module)
    wanted = set(convention.gradients) if options_of(module).precision or not convention.is_call else ()
    return [op for op in body_ops(module) if isinstance(op, GradientOp) and op.symbol in wanted]


def _before_cast(value: SSAValue) -> SSAValue:
    op = value.owner
    narrows = isinstance(op, AtenOp) and op.name == "aten.to" and tensor_of(op.operands[0]).dtype in ("f32", "f64")
    return op.operands[0] if isinstance(op, AtenOp) and narrows else value


def cast(builder: Builder, value: SSAValue, dtype: str) -> SSAValue:
    shape, own, layout = tensor_of(value)
    return value if own == dtype else builder.op("to", [value], [tensor_type(shape, dtype, layout)])[0]


def _widen_gradient(marker: GradientMarker) -> None:
    """Casts a gradient to fp32 as soon as it is computed, for the marker and the rest of the update phase."""
    gradient = marker.gradient
    if tensor_of(gradient).dtype not in LOW_PRECISION:
        return
    wide = cast(Builder.after(gradient), gradient, "f32")
    gradient.replace_uses_with_if(wide, lambda use: use.operation is marker or _is_updating(use.operation, wide))
    if isinstance(marker, GradientOp):
        shape, _, layout = tensor_of(marker.result)
        set_type(marker.result, tensor_type(shape, "f32", layout))


def _split_gradient(marker: GradientOp, axes: Axes) -> None:
    layout = zero_layout(layout_of(marker.result), axes)
    if layout != layout_of(marker.result):
        set_type(marker.result, with_layout(marker.result, layout))
        _reopen_users(marker.result)


def _is_updating(op: Operation, but: SSAValue | None = None) -> bool:
    return isinstance(op, AtenOp) and phase_of(op) == Phase.UPDATE and but not in op.results


def _reopen_users(value: SSAValue) -> None:
    """Clears the layouts of the update phase's ops that follow from a value, such as the gradient norm's."""
    for op in {use.operation for use in value.uses if _is_updating(use.operation)}:
        for result in op.results:
            if tensor_of(result).layout:
                set_type(result, with_layout(result, None))
                _reopen_users(result)
