"""Has some readers of a value fetch it from the host, so that it need not stay on the device."""

from collections.abc import Callable, Hashable, Iterator, Mapping

from xdsl.ir import Operation, OpResult, SSAValue

from shardir.dialects.builder import Builder, copy_of
from shardir.dialects.dist.collectives import SliceOp
from shardir.dialects.dist.origin import origin_of, set_origin
from shardir.dialects.offload import FetchOp, OffloadOp
from shardir.passes.dead_code import erase_superseded
from shardir.passes.sharding.views import is_view


class Rerouting:
    """The ops that read a value, as it is or through views, which would keep it alive too."""

    def __init__(self, value: SSAValue, positions: Mapping[Operation, float]) -> None:
        """`positions` order the ops that the block had before any was rerouted."""
        self.value = value
        self._positions = positions
        self._views: list[Operation] = []
        self.readers = sorted(dict.fromkeys(self._readers_of(value)), key=self._position)

    def send_away(self, readers: list[Operation], share: Callable[[Operation], Hashable]) -> None:
        """Offloads the value right after it is made, and has `readers` fetch it."""
        if readers:
            kept = Builder.after(self.value).insert(OffloadOp.of(self.value))
            self.fetch_for(readers, kept.result, share)

    def fetch_for(
        self, readers: list[Operation], source: SSAValue, share: Callable[[Operation], Hashable]
    ) -> None:
        """Has `readers` fetch the value from `source`. Those with equal `share` fetch it once."""
        copies: dict[Hashable, dict[SSAValue, SSAValue]] = {}
        aliases = {self.value, *(view.results[0] for view in self._views)}
        for reader in readers:
            if (key := share(reader)) not in copies:
                copies[key] = {self.value: Builder(reader).insert(FetchOp.of(source)).result}
            own = copies[key]
            reader.operands = [
                self._again(x, own, reader) if x in aliases else x for x in reader.operands
            ]
        erase_superseded(self._views)

    def _again(
        self, value: SSAValue, copies: dict[SSAValue, SSAValue], reader: Operation
    ) -> SSAValue:
        """Returns the same view of the fetched value."""
        if value not in copies:
            assert isinstance(value, OpResult)
            view = copy_of(value.op, [self._again(value.op.operands[0], copies, reader)])
            set_origin(view, origin_of(reader))
            copies[value] = Builder(reader).insert(view).results[0]
        return copies[value]

    def _readers_of(self, value: SSAValue) -> Iterator[Operation]:
        for op in [use.operation for use in value.uses]:
            if is_view(op) or (isinstance(op, SliceOp) and len(op.operands) == 1):
                self._views.append(op)
                yield from self._readers_of(op.results[0])
            else:
                yield op

    def _position(self, op: Operation) -> float:
        while op not in self._positions:
            assert op.next_op is not None
            op = op.next_op
        return self._positions[op]
