"""The ops that send rows to the ranks that hold their experts, and back.

    %route, %own = dist.route(%ids) {experts = 8}
        : <512xi64, [dp*ep]>, <512xi64, [(8:ep, 64:dp)]>
    %sorted = dist.dispatch(%x, %route) {experts = 8} : <512x64xf32, [(8:ep, 64:dp), _]>
    %y = dist.combine(%sorted, %route) {experts = 8} : <512x64xf32, [dp*ep, _]>

Dispatched rows are sorted by expert, and their dim is `(expert, slot)`. The type gives each expert
as many slots as an even routing would fill, which is what costs are predicted from. At run time a
rank has just the rows that came, so no row is dropped and none is padding. Such a tensor is
*ragged*, and nothing may reshard it.
"""

import math
from typing import ClassVar

from xdsl.ir import Operation, SSAValue
from xdsl.irdl import attr_def, operand_def, result_def

from shardir.dialects.annotations import RAGGED
from shardir.dialects.base import declared_op
from shardir.dialects.constraints import integer
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.collectives import WaitOp
from shardir.dialects.dist.dims import Axes, Dim
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import TENSOR, tensor_of
from shardir.support.errors import ShardirError


class RoutingOp(ExchangeOp):
    """An exchange between rows in the order of the tokens and rows sorted by expert."""

    experts = attr_def(integer("experts"))

    @property
    def sides(self) -> tuple[Layout, Layout]:
        """The rows' two layouts: in the order of the tokens, and sorted by expert."""
        raise NotImplementedError

    @property
    def expert_dim(self) -> Dim:
        """The split of the experts, which says which rank holds which."""
        _, by_expert = self.sides
        rows = by_expert.dims[0]
        experts = self.arg("experts")
        parts = None
        if experts > 0:
            slots, rest = divmod(algebra.size_of(rows), experts)
            parts = None if rest else algebra.cut(rows, (experts, slots))
        if parts is None:
            raise ShardirError(
                f"the sorted rows must be a product of {experts} experts and their slots"
            )
        return parts[0]

    @property
    def axes(self) -> Axes:
        moved = algebra.axes_of(self.expert_dim)
        return tuple(axis for axis in self.sides[1].mesh.axes if axis in moved)

    @property
    def sent_bytes(self) -> int:
        # With an even routing, all rows leave but this rank's share.
        ranks = math.prod(axis.size for axis in self.axes)
        return tensor_of(self.global_types[0]).bytes * (ranks - 1) // ranks

    def check(self) -> None:
        if not all(layout.dims for layout in self.global_layouts):
            raise ShardirError("every tensor needs a dim of rows")
        super().check()
        plain, by_expert = self.sides
        if set(algebra.axes_of(plain.dims[0])) != set(algebra.axes_of(by_expert.dims[0])):
            raise ShardirError(f"the same axes must split the rows of {plain} and of {by_expert}")
        if plain.shape[1:] != by_expert.shape[1:]:
            raise ShardirError("only the number of rows may change")


@declared_op
class RouteOp(RoutingOp):
    """Sorts the rows by their experts' `ids`, and tells each rank how many are coming.

    `route` is the plan for `dist.dispatch` and `dist.combine`, and no other op can read it. Its
    type is that of the rows that it sends. `own_ids` has the expert of each sorted row, counted
    among its rank's experts.
    """

    name = "dist.route"

    ids = operand_def(TENSOR)
    route = result_def(TENSOR)
    own_ids = result_def(TENSOR)

    MAY_BE_ASYNC: ClassVar[bool] = False  # the host needs the counts

    @property
    def sides(self) -> tuple[Layout, Layout]:
        _, route, own_ids = self.global_layouts
        return route, own_ids

    @property
    def sent_bytes(self) -> int:
        """The bytes of an i64 count for each expert of the other ranks."""
        experts = self.arg("experts")
        own_experts = experts // math.prod(axis.size for axis in self.axes)
        return 8 * (experts - own_experts)

    def operand_layouts(self) -> tuple[Layout, ...]:
        return self.sides[:1]


class _MoveRowsOp(RoutingOp):
    """An op that moves `rows` as a `route` says, in one direction or the other."""

    rows = operand_def(TENSOR)
    route = operand_def(TENSOR)
    result = result_def(TENSOR)

    def check(self) -> None:
        super().check()
        if tensor_of(self.rows).dtype != tensor_of(self.result).dtype:
            raise ShardirError("the dtype must stay")
        plain, _ = self.sides
        route = self.global_layouts[1]
        if plain.dims[0] != route.dims[0]:
            raise ShardirError(f"the route is for the rows {route}, not for {plain}")


@declared_op
class DispatchOp(_MoveRowsOp):
    """Sends each row to the rank of its expert. It is linear, so a partial sum passes through."""

    name = "dist.dispatch"

    @property
    def sides(self) -> tuple[Layout, Layout]:
        _, route, result = self.global_layouts
        return result.with_dims((route.dims[0], *result.dims[1:])), result

    def operand_layouts(self) -> tuple[Layout, ...]:
        plain, result = self.sides
        return plain, self.global_layouts[1].on(result.at)


@declared_op
class CombineOp(_MoveRowsOp):
    """Returns each sorted row to its token's rank and place, which undoes `dist.dispatch`."""

    name = "dist.combine"

    @property
    def sides(self) -> tuple[Layout, Layout]:
        rows, _, result = self.global_layouts
        return result, result.with_dims((rows.dims[0], *result.dims[1:]))

    def operand_layouts(self) -> tuple[Layout, ...]:
        result, by_expert = self.sides
        return by_expert, self.global_layouts[1].on(result.at)


def is_ragged(value: SSAValue) -> bool:
    """Returns whether a value is a route, or has a number of rows that depends on one."""
    op = value.owner
    if isinstance(op, WaitOp):
        return any(map(is_ragged, op.operands))
    return isinstance(op, RouteOp | DispatchOp) or (isinstance(op, Operation) and RAGGED.is_on(op))
