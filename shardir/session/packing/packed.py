"""A program that `skip-rows` has packed. It can plan a batch before it is compiled."""

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from shardir.backend.rows.planner import Indices, RowPlanner
from shardir.dialects.default_tiles import default_tiles_of, set_default_tiles
from shardir.dialects.dist.origin import origin_of
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import body_ops, row_plan_of
from shardir.dialects.row_plan import row_symbols
from shardir.dialects.sizes import ceildiv, symbols_in
from shardir.passes.cost.compute import is_product
from shardir.passes.order import PIPELINE
from shardir.passes.pinning.pins import layouts_of
from shardir.passes.remarks import muted
from shardir.runtime.executable import Executable
from shardir.runtime.row_arguments import RowDealer
from shardir.runtime.signature import Binding
from shardir.session.compiler import compile_program

_ROOM_TO_GROW = 2
"""How many times a batch's rows the tiles of a head are made for."""


class Packed:
    """Compiles the program on the dense form's state, when a batch first needs it.

    A head that runs in tiles by default has enough of them for every row. Each tile reads the whole
    weight, so the packed form takes fewer, and compiles again if the head's rows outgrow them.
    """

    def __init__(self, module: ModuleOp, is_compiled: bool = False) -> None:
        """With `is_compiled`, the program has no dense form, and `module` is the session's own."""
        plan = row_plan_of(module)
        assert plan is not None
        self.planner = RowPlanner(module, plan)
        self._module = module
        self._is_compiled = is_compiled
        self._tiles = {} if is_compiled else default_tiles_of(module)
        self._dense_heads = _counts_in_heads(module, self._tiles)
        self._thinning = 1
        """What the dense form's numbers of tiles have been divided by."""
        self._executable: Executable | None = None
        self._dealer: RowDealer | None = None

    def form(
        self, dense: Executable, leaves: Sequence[Any], binding: Binding, indices: Indices
    ) -> tuple[Executable, Binding]:
        """Returns the executable for a batch, and its binding with the batch's plan. Collective."""
        heads = self._dense_heads.items()
        fewer = min((rows // max(indices.by_part[name]) for name, rows in heads), default=1)
        is_missing = self._executable is None and not self._is_compiled
        if is_missing or max(fewer, 1) < self._thinning:
            self._thinning = max(fewer // _ROOM_TO_GROW, 1)
            self._compile(dense)
        executable = self._executable or dense
        self._dealer = self._dealer or RowDealer(executable.module, dense.world.ranks)
        own = executable.signature.bind(leaves[: len(self.planner.plan.args)], binding.symbols)
        return executable, own._replace(rows=self._dealer.deal(indices, binding.symbols))

    def _compile(self, dense: Executable) -> None:
        module = self._module.clone() if self._thinning > 1 else self._module
        tiles = {name: ceildiv(count, self._thinning) for name, count in self._tiles.items()}
        set_default_tiles(module, tiles)
        with muted():  # the dense form has had the same remarks
            compile_program(module, dense.world, layouts_of(dense.module), PIPELINE.after("plan"))
        if self._executable is not None:
            dense.variants.remove(self._executable)
        self._executable = Executable(module, dense.world, dense.envs, dense.backend)
        self._dealer = None
        dense.variants.append(self._executable)


def _counts_in_heads(module: ModuleOp, heads: Mapping[str, int]) -> dict[str, int]:
    """Returns the symbols that count the rows of these heads, each with its value for every row."""
    products = (op for op in body_ops(module) if heads and is_product(op))
    in_heads = (op for op in products if origin_of(op).module in heads)
    symbols = symbols_in([tensor_of(op.results[0]).shape for op in in_heads])
    return {each.name: int(each.example) for each in symbols if each.name in row_symbols(module)}
