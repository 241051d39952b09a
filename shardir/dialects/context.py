"""Registers the four dialects with xDSL. The parser knows only the ops that are listed here."""

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.dialects.func import Func
from xdsl.ir import Dialect

from shardir.dialects.aten import Aten
from shardir.dialects.blocks.stacks import STACK_OPS
from shardir.dialects.calls import SeedOp, YieldOp
from shardir.dialects.constrain import ConstrainOp
from shardir.dialects.control_flow import CONTROL_FLOW
from shardir.dialects.dist import collectives
from shardir.dialects.dist.declarations import MeshOp, StateOp
from shardir.dialects.dist.halo import HaloOp, HaloSumOp
from shardir.dialects.dist.origin import OriginAttr
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.ring import ResizeOp, ShiftOp
from shardir.dialects.dist.routing import CombineOp, DispatchOp, RouteOp
from shardir.dialects.dist.schedule import ScheduleOp
from shardir.dialects.dist.state import GivenOp, LoadOp, PersistOp, StoreOp
from shardir.dialects.dist.symbols import GuardOp, SymbolOp
from shardir.dialects.dist.tiles import TilesOp
from shardir.dialects.dist.types import DistTensorType, MeshAttr
from shardir.dialects.offload import FetchOp, OffloadOp
from shardir.dialects.optim import Optim
from shardir.dialects.pending import PassesAttr
from shardir.dialects.row_plan import Rows
from shardir.dialects.sizes.syntax import ExprAttr

_COLLECTIVES = (
    collectives.SliceOp,
    collectives.ToPartialOp,
    collectives.AllReduceOp,
    collectives.ReduceScatterOp,
    collectives.AllGatherOp,
    collectives.BroadcastOp,
    collectives.AllToAllOp,
    collectives.SendOp,
    collectives.RecvOp,
    collectives.WaitOp,
)
_ROUTING = (RouteOp, DispatchOp, CombineOp)
Dist = Dialect(
    "dist",
    [
        SymbolOp,
        GuardOp,
        MeshOp,
        StateOp,
        GivenOp,
        PersistOp,
        LoadOp,
        StoreOp,
        YieldOp,
        SeedOp,
        ReshardOp,
        ConstrainOp,
        ScheduleOp,
        TilesOp,
        *STACK_OPS,
        *_COLLECTIVES,
        *_ROUTING,
        HaloOp,
        HaloSumOp,
        ShiftOp,
        ResizeOp,
        OffloadOp,
        FetchOp,
    ],
    [DistTensorType, MeshAttr, OriginAttr, ExprAttr, PassesAttr],
)
DIALECTS = (Dist, Aten, Optim, Rows)


def make_context() -> Context:
    """Returns a context that knows every op that a program may have, and no other."""
    context = Context()
    for dialect in (Builtin, Func, *CONTROL_FLOW, *DIALECTS):
        context.load_dialect(dialect)
    return context
