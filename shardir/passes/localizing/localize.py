"""One rank's dense program."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, Region
from xdsl.passes import ModulePass

from shardir.dialects.compile_stage import is_localized, record_of, update_record
from shardir.dialects.dist.mesh import Coords
from shardir.dialects.dist.schedule import ScheduleOp, is_in_loop
from shardir.dialects.dist.state import StateOp
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import mesh_of
from shardir.errors import ShardirError
from shardir.passes.localizing.dense import Localizer
from shardir.passes.localizing.loop import LocalLoop
from shardir.passes.verify_sharding import require_reshards


@dataclass(frozen=True)
class Localize(ModulePass):
    """Gives the dense program of one `rank`.

    Needs a program that passes `verify-sharding`, with its reshards lowered. What the rank does not hold is dropped,
    except that a function takes and returns an empty `tensor<0x...>` in its place. States, collectives and functions
    keep their dist types in `layouts`: operands, then results. A random op gets a `stream`, which exactly the ranks
    that hold the same shard share. A `dist.schedule` becomes the rank's own calls.
    """

    name = "localize"

    rank: int = 0

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not is_localized(op):
            require_reshards(op)
        if (local := localized(op, self.rank)) is not op:
            op.detach_region(op.body)
            op.add_region(local.detach_region(local.body))
            op.attributes = local.attributes


def localized(module: ModuleOp, rank: int) -> ModuleOp:
    """The program of `rank`. `module` stays as it is."""
    if (known := record_of(module).rank) is not None:
        if known != rank:
            raise ShardirError(f"the program is already that of rank {known}, so it cannot become rank {rank}'s")
        return module
    coords, ops = mesh_of(module).coords(rank), list[Operation]()
    for op in module.ops:
        if isinstance(op, FuncOp):
            ops += [] if is_in_loop(op) else _function(op, coords)
        elif not isinstance(op, StateOp):
            ops.append(op.clone())
        elif layout_of(op.type).holds(coords):
            dense = {"type": Localizer(coords).dense(op.type), "layouts": ArrayAttr([op.type])}
            ops.append(StateOp.create(attributes=op.attributes | dense))
    local = ModuleOp(ops, dict(module.attributes))
    update_record(local, rank=rank)
    return local


def _function(function: FuncOp, coords: Coords) -> list[FuncOp]:
    """The local function, after those that it calls."""
    localizer, callees = Localizer(coords), list[FuncOp]()
    localizer.values = {arg: localizer.argument(arg) for arg in function.args}
    *ops, end = function.body.block.ops
    for op in ops:
        if isinstance(op, ScheduleOp):
            callees += LocalLoop(op, localizer).emit()
        else:
            localizer.emit(op)
    returned = ReturnOp(*map(localizer.local, end.operands))
    localizer.block.add_op(returned)
    localizer.drop_unused()
    types = (localizer.block.arg_types, returned.operand_types)
    local = FuncOp(function.sym_name.data, types, Region(localizer.block))
    local.attributes = function.attributes | {
        "layouts": ArrayAttr([*function.body.block.arg_types, *end.operand_types])
    }
    return [*callees, local]
