"""Turns a loop over tiles into a `dist.tiles` op and the functions that it calls."""

import itertools

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.builder import Builder, copy_of
from shardir.dialects.dist.origin import Phase, origin_of, phase_of, set_origin
from shardir.dialects.dist.tiles import Rows, TilesOp, Tiling, tile_type
from shardir.dialects.module import functions_of
from shardir.dialects.sizes import Size
from shardir.passes.outlining import Outliner
from shardir.passes.tiling.loops import TileLoop, predecessors
from shardir.passes.tiling.rows import position_of_result, results_with_rows
from shardir.passes.training.regather import Regatherer

_TileInput = tuple[SSAValue, Rows | None]
"""An operand of a `dist.tiles`, and where it is cut. With None, every tile gets all of it."""


def outline(loop: TileLoop, tiling: Tiling, module: ModuleOp, name: str) -> None:
    """Puts a `dist.tiles` where the loop's last op is, and hands it the uses of the outputs.

    The old ops stay. `name` is the model's module that the new op gets as its origin.
    """
    last = next(reversed(loop.ops))
    is_backward = any(phase_of(op) == Phase.BACKWARD for op in loop.ops)
    regatherer = Regatherer(last) if is_backward else None
    body = _free_name(module)
    function, inputs = _tile_function(loop, body, tiling.length, regatherer)
    functions = [function]
    if tiling.last_length != tiling.length:
        for_last, _ = _tile_function(loop, f"{body}.last", tiling.last_length, regatherer)
        functions.append(for_last)
    module.body.block.add_ops(functions)

    outputs = [
        (value.type, loop.ops[value.op][position_of_result(value)]) for value in loop.outputs
    ]
    op = Builder(last).insert(TilesOp.of(inputs, outputs, functions, tiling))
    phase = Phase.BACKWARD if is_backward else Phase.FORWARD
    set_origin(op, origin_of(last)._replace(phase=phase, module=name))
    for old, new in zip(loop.outputs, op.results, strict=True):
        new.name_hint = old.name_hint
        old.replace_all_uses_with(new)


def restore_order(block: Block) -> None:
    """Moves each op that stands before one that it needs to right after that one.

    A `dist.tiles` stands where its loop's last op was, so users of the earlier ops may precede it.
    """
    ops = list(block.ops)
    end = block.last_op
    assert end is not None
    needs = dict(predecessors(ops))
    placed = set[Operation]()
    waiting = dict[Operation, list[Operation]]()
    for first in ops[:-1]:
        ready = [first]
        while ready:
            op = ready.pop()
            if missing := next((source for source in needs[op] if source not in placed), None):
                waiting.setdefault(missing, []).append(op)
                continue
            placed.add(op)
            op.detach()
            block.insert_op_before(op, end)
            ready += reversed(waiting.pop(op, ()))
    assert not waiting, "the loops depend on each other"


def _tile_function(
    loop: TileLoop, name: str, length: Size, regatherer: Regatherer | None
) -> tuple[FuncOp, list[_TileInput]]:
    """Returns a function that runs the loop's ops on `length` rows, and what it takes."""
    outliner = Outliner()
    # Two ops may read one value by different rows, and then it is passed twice.
    arguments: dict[_TileInput, SSAValue] = {}

    def in_tile(value: SSAValue, rows: Rows | None) -> SSAValue:
        if outliner.has(value):
            return outliner.value(value)
        source = regatherer.again(value) if regatherer else value
        if (source, rows) not in arguments:
            type_ = tile_type(value.type, rows, length)
            arguments[source, rows] = outliner.add_argument(value, type_)
        return arguments[source, rows]

    for op, cut in loop.ops.items():
        operands = list(map(in_tile, op.operands, cut))
        types = [tile_type(value.type, rows, length) for value, rows in results_with_rows(op, cut)]
        outliner.append(copy_of(op, operands, types), op.results, like=op)
    return outliner.finish(name, loop.outputs), list(arguments)


def _free_name(module: ModuleOp) -> str:
    taken = functions_of(module)
    names = (f"tile{number}" for number in itertools.count())
    return next(name for name in names if name not in taken)
