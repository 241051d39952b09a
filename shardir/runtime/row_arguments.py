"""Gives each rank its share of a batch's row plan."""

from collections.abc import Iterable

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.collectives import shards
from shardir.backend.rows.planner import Indices
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.collective_base import CommunicationOp
from shardir.dialects.dist.collectives import crossed_axes
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import position_along
from shardir.dialects.dist.types import is_tensor, layout_of, tensor_of
from shardir.dialects.module import body_ops, entry_of, mesh_of
from shardir.dialects.row_plan import row_arguments, row_symbols
from shardir.dialects.sizes import Values, symbols_in
from shardir.runtime.sharded_state import on_processes
from shardir.runtime.signature import RowArguments


class RowDealer:
    """Cuts the plan's indices for the ranks of this process.

    The types give every part as many slots as the fullest needs. But if no packed tensor travels
    between data ranks, they need not agree on that number, and each gets just what it needs.
    """

    def __init__(self, module: ModuleOp, ranks: Iterable[int]) -> None:
        mesh = mesh_of(module)
        arguments = entry_of(module).args
        self._layouts = [on_processes(layout_of(arguments[i])) for i in row_arguments(module)]
        data_axes = mesh.axes_for(AxisRole.DATA)
        self._teams = mesh.size_for(AxisRole.DATA)
        self._team_of = {rank: position_along(data_axes, mesh.coords(rank)) for rank in ranks}
        self._must_agree = _symbols_between_data_ranks(module)

    def deal(self, indices: Indices, symbols: Values) -> dict[int, RowArguments]:
        dealt = {}
        for rank, team in self._team_of.items():
            counts = {
                name: self._count(name, sizes, team) for name, sizes in indices.by_part.items()
            }
            values = {**symbols, **counts}
            layouts = {layout: layout.evaluated(values) for layout in set(self._layouts)}
            pairs = zip(indices.tensors, self._layouts, strict=True)
            tensors = [_cut(tensor, layouts[layout], rank) for tensor, layout in pairs]
            dealt[rank] = RowArguments(tensors, counts)
        return dealt

    def _count(self, name: str, by_part: list[int], team: int) -> int:
        """Returns a symbol's value on a rank. Its microbatches share their code, and so a count."""
        if name in self._must_agree:
            return max(by_part)
        microbatches = len(by_part) // self._teams
        return max(by_part[team * microbatches :][:microbatches])


def _cut(tensor: torch.Tensor, layout: Layout, rank: int) -> torch.Tensor:
    return shards.cut(tensor[:, : layout.shape[1]], layout, rank)


def _symbols_between_data_ranks(module: ModuleOp) -> set[str]:
    """Returns the counts of slots that appear in what the data ranks send each other."""
    found = set[str]()
    for op in body_ops(module):
        if isinstance(op, ExchangeOp):
            axes = op.axes
        elif isinstance(op, CommunicationOp):
            axes = [axis for pair in op.layouts for axis in crossed_axes(*pair)]
        else:
            continue
        if any(axis.has_role(AxisRole.DATA) for axis in axes):
            shapes = [tensor_of(value).shape for value in op.operands if is_tensor(value)]
            found.update(symbol.name for symbol in symbols_in(shapes))
    return found.intersection(row_symbols(module))
