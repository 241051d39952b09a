"""The resharded copies of a function's values, and which ops may share each. For `insert-reshards`.

Sharing a copy saves a collective, but keeps the copy alive until its last use. A reduction or a
move to another stage is shared by every use. A gather makes the tensor larger, so it is shared only
within a scope, and a later scope gathers again.
"""

from collections import defaultdict
from collections.abc import Hashable

from xdsl.ir import Operation, SSAValue

from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.origin import ORIGIN, origin_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.transitions import are_apart
from shardir.dialects.dist.types import layout_of
from shardir.passes.resharding import traffic
from shardir.passes.sharding.casts import is_state_cast, load_behind

Scope = Hashable
"""Equal for the ops that may share a gathered copy."""

_EVERY_SCOPE = None


def scope_of(user: object, value: SSAValue | None = None) -> Scope:
    """Returns the scope in which `user` reads `value`: its phase, and for state its module too."""
    if not isinstance(user, Operation):
        return _EVERY_SCOPE
    origin = origin_of(user)
    is_state = value is not None and load_behind(value)
    return (origin.phase, origin.module) if is_state else origin.phase


class ReshardedCopies:
    """Gives each op its operands in the layouts that it needs, with as few reshards as it can."""

    def __init__(self) -> None:
        self._copies = defaultdict[tuple[SSAValue, Scope], dict[Layout, SSAValue]](dict)
        self._gathered_views: dict[SSAValue, SSAValue] = {}
        """Each view of a gathered copy, with the value that it was a view of."""

    def layouts_in(self, value: SSAValue, scope: Scope) -> set[Layout]:
        """Returns the layouts in which the ops of `scope` can read `value` with no new reshard."""
        return {layout_of(value), *self._copies[value, _EVERY_SCOPE], *self._copies[value, scope]}

    def provide(self, value: SSAValue, layout: Layout, user: Operation) -> SSAValue:
        """Returns `value` in `layout`, resharded from the nearest copy that `user` may read."""
        if value in self._gathered_views and scope_of(value.owner) != scope_of(user):
            self._repeat_view(value, user)
        in_scope = self._copies[value, scope_of(user, value)]
        if layout_of(value) == layout and not in_scope:
            return value
        readable = {layout_of(value): value} | self._copies[value, _EVERY_SCOPE] | in_scope
        if layout in readable:
            return readable[layout]
        nearest = min(readable, key=lambda source: traffic(source, layout))
        source = self._reduce_or_move(value, readable[nearest], layout)
        if layout_of(source) == layout:
            return source
        cast = source.owner
        if (
            isinstance(cast, Operation)
            and is_state_cast(cast)
            and _grows(layout_of(source), layout)
        ):
            source = _repeat(cast, cast.operands[0], user)  # so that no cast shard stays alive
        in_scope[layout] = Builder(user).reshard(source, layout)
        return in_scope[layout]

    def note_view(self, view: SSAValue, base: SSAValue, layout: Layout) -> None:
        """Records a view that reads `base` in `layout`, if it keeps a gathered copy alive."""
        if base in self._gathered_views or _grows(layout_of(base), layout):
            self._gathered_views[view] = base

    def adopt(self, op: ReshardOp) -> None:
        """Records a reshard that the program has already, or erases it if it is not needed."""
        self._skip_earlier_reshard(op)
        source = op.operands[0]
        target = layout_of(op.results[0])
        scope = _EVERY_SCOPE if layout_of(source).partial else scope_of(op, source)
        copies = self._copies[source, scope]
        same = source if layout_of(source) == target else copies.get(target)
        if same:
            erase(op, [same])
        else:
            copies[target] = op.results[0]

    def _skip_earlier_reshard(self, op: ReshardOp) -> None:
        """Makes `op` bypass a reshard that only it reads, or that it would only undo."""
        between = op.operands[0]
        earlier = between.owner
        if not isinstance(earlier, ReshardOp):
            return
        original = earlier.operands[0]
        if between.has_one_use() or layout_of(original) == layout_of(op.results[0]):
            for scope in (_EVERY_SCOPE, scope_of(earlier)):
                self._copies[original, scope].pop(layout_of(between), None)
            op.operands[0] = original

    def _reduce_or_move(self, value: SSAValue, copy: SSAValue, layout: Layout) -> SSAValue:
        """Does the part of a reshard that every scope shares, right after `copy` is made."""
        source = layout_of(copy)
        moves = are_apart(source, layout)
        reduces = source.partial and not layout.partial
        if not moves and not reduces:
            return copy
        # A value that must also be gathered crosses to the other stage as shards.
        lasting = source.on(layout.at) if moves and _grows(source, layout) else layout
        shared = Builder.after(copy).reshard(copy, lasting)
        self._copies[value, _EVERY_SCOPE][lasting] = shared
        return shared

    def _repeat_view(self, view: SSAValue, user: Operation) -> None:
        """Gathers and views a value again, so that an earlier phase's copy need not stay alive."""
        in_scope = self._copies[view, scope_of(user, view)]
        op = view.owner
        if layout_of(view) not in in_scope and isinstance(op, Operation):
            operand = self.provide(self._gathered_views[view], layout_of(op.operands[0]), user)
            in_scope[layout_of(view)] = _repeat(op, operand, user)


def _repeat(op: Operation, operand: SSAValue, user: Operation) -> SSAValue:
    """Runs a view or a cast again, right before `user` and with the origin of `user`."""
    attributes = {name: attr for name, attr in op.attributes.items() if name != ORIGIN}
    copy = type(op).create(operands=[operand], result_types=op.result_types, attributes=attributes)
    return Builder(user).insert(copy).results[0]


def _grows(source: Layout, target: Layout) -> bool:
    return not source.partial and target.largest_shard > source.largest_shard
