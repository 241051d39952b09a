"""The `localize` pass, and `localized`, which gives the same result as a new module."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, Region
from xdsl.passes import ModulePass

from shardir.dialects.annotations import LAYOUTS
from shardir.dialects.compile_stage import is_localized, record_of, update_record
from shardir.dialects.dist.mesh import MICROBATCH_AXIS, Coords
from shardir.dialects.dist.schedule import ScheduleOp, is_in_loop
from shardir.dialects.dist.state import StateOp
from shardir.dialects.dist.symbols import GuardOp, SymbolOp, microbatch_symbol, symbols_of
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import ROW_PLAN, STARTUP, mesh_of
from shardir.dialects.pending import require_none_pending
from shardir.dialects.sizes import GuardedSizes, Values
from shardir.passes.localizing.dense import Localizer
from shardir.passes.localizing.loop import LocalLoop
from shardir.passes.localizing.tiles import emit_with_tiles
from shardir.passes.sharding.checks import require_reshards
from shardir.passes.unfolding.places import place_ops
from shardir.support.errors import ShardirError


@dataclass(frozen=True)
class Localize(ModulePass):
    """Gives the dense program of one `rank`.

    Needs a program that passes `verify-sharding`, with its reshards lowered. What the rank does not
    hold is dropped, except that a function takes and returns an empty `tensor<0x...>` in its place.
    States, collectives and functions keep their dist types in `layouts`: operands, then results. A
    random op gets a `stream`, which exactly the ranks that hold the same shard share. A
    `dist.schedule` or a `dist.tiles` becomes the rank's own calls. A stack stays, with a
    `dist.place` wherever the ops' place in its loops changes.

    With symbols, a rank's sizes are expressions such as `chunk(B, 2, 1)`. What the lowering had to
    assume of them, mostly which shards are empty, it takes from the symbols' examples and declares
    with `dist.guard`.
    """

    name = "localize"

    rank: int = 0

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not is_localized(op):
            require_reshards(op)
            require_none_pending(op)
        local = localized(op, self.rank)
        if local is not op:
            op.detach_region(op.body)
            op.add_region(local.detach_region(local.body))
            op.attributes = local.attributes


def localized(
    module: ModuleOp, rank: int, sizes: Values | None = None, *, startup: bool = True
) -> ModuleOp:
    """Returns the program of `rank`, and leaves `module` as it is.

    The program is right at `sizes`, by default the symbols' examples, and at all others that
    satisfy its guards. With `startup=False` it has no @startup.
    """
    if (known := record_of(module).rank) is not None:
        if known != rank:
            raise ShardirError(
                f"the program is already that of rank {known}, so it cannot become rank {rank}'s"
            )
        return module
    coords = mesh_of(module).coords(rank)
    symbols = symbols_of(module)
    assume = GuardedSizes(sizes or {symbol.name: symbol.example for symbol in symbols})
    ops: list[Operation] = []
    for op in module.ops:
        if isinstance(op, FuncOp):
            name = op.sym_name.data
            is_wanted = name != ROW_PLAN and (startup or name != STARTUP)
            # The functions of loops are localized where they are called.
            if is_wanted and not is_in_loop(op):
                ops += _local_functions(op, coords, assume)
        elif not isinstance(op, StateOp):
            ops.append(op.clone())
        elif layout_of(op.type).holds(coords):
            ops.append(_local_state(op, Localizer(coords, assume)))
    if symbols:
        first_function = next(index for index, op in enumerate(ops) if isinstance(op, FuncOp))
        ops[first_function:first_function] = _size_declarations(module, assume)
    local = ModuleOp(ops, dict(module.attributes))
    update_record(local, rank=rank)
    return local


def _local_state(state: StateOp, localizer: Localizer) -> StateOp:
    changed = {"type": localizer.dense(state.type), LAYOUTS.name: ArrayAttr([state.type])}
    return StateOp.create(attributes=state.attributes | changed)


def _size_declarations(module: ModuleOp, assume: GuardedSizes) -> list[Operation]:
    """Returns the symbol for the microbatch's index, and a guard for all that was assumed."""
    microbatches = mesh_of(module).size_of(MICROBATCH_AXIS)
    symbols = [SymbolOp.of(microbatch_symbol(microbatches))] if microbatches > 1 else []
    return [*symbols, *map(GuardOp.of, assume.guards)]


def _local_functions(function: FuncOp, coords: Coords, assume: GuardedSizes) -> list[FuncOp]:
    """Returns the local form of a function, after the functions that it calls."""
    localizer = Localizer(coords, assume)
    callees = list[FuncOp]()
    localizer.take_arguments_of(function)
    *ops, end = function.body.block.ops
    place_after = place_ops(function.body.block)
    for op in ops:
        if isinstance(op, ScheduleOp):
            callees += LocalLoop(op, localizer).emit()
        else:
            callees += emit_with_tiles(op, localizer, function.sym_name.data)
        if op in place_after:
            localizer.block.add_op(place_after[op])
    returned = ReturnOp(*map(localizer.local, end.operands))
    localizer.block.add_op(returned)
    localizer.drop_unused()
    types = (localizer.block.arg_types, returned.operand_types)
    local = FuncOp(function.sym_name.data, types, Region(localizer.block))
    global_types = ArrayAttr([*function.body.block.arg_types, *end.operand_types])
    local.attributes = function.attributes | {LAYOUTS.name: global_types}
    return [*callees, local]
