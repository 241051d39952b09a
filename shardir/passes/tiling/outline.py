"""A loop as a `dist.tiles` op and the function that it calls."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.ir import Region as Body

from shardir.dialects.builder import Builder
from shardir.dialects.dist.origin import Phase, origin_of, phase_of, set_origin
from shardir.dialects.dist.tiles import Rows, TilesOp, Tiling, tile_type
from shardir.dialects.module import functions_of
from shardir.dialects.sizes import Size
from shardir.passes.tiling.loops import Loop, predecessors
from shardir.passes.training.regather import Regatherer

Input = tuple[SSAValue, Rows | None]


def outline(loop: Loop, tiling: Tiling, module: ModuleOp, name: str) -> None:
    """Puts a `dist.tiles` where the loop's last op is, and hands it the uses of the outputs. The old ops stay.

    `name` is the module that the op gets as its origin.
    """
    last = next(reversed(loop.ops))
    is_backward = any(phase_of(op) == Phase.BACKWARD for op in loop.ops)
    origin = origin_of(last)._replace(phase=Phase.BACKWARD if is_backward else Phase.FORWARD, module=name)
    regatherer = Regatherer(last) if is_backward else None
    body = _free_name(module)
    lengths = {body: tiling.length} | (
        {f"{body}.last": tiling.last_length} if tiling.last_length != tiling.length else {}
    )
    functions, inputs = list[FuncOp](), list[Input]()
    for symbol, length in lengths.items():
        function, inputs = _function(loop, symbol, length, regatherer)
        functions.append(function)
    module.body.block.add_ops(functions)

    outputs = [(value.type, loop.ops[value.op][len(value.op.operands) + value.index]) for value in loop.outputs]
    op = Builder(last).insert(TilesOp.of(inputs, outputs, functions, tiling))
    set_origin(op, origin)
    for old, new in zip(loop.outputs, op.results, strict=True):
        new.name_hint = old.name_hint
        old.replace_all_uses_with(new)


def restore_order(block: Block) -> None:
    """Moves each op that now stands before one that it needs to right after that one."""
    ops, end = list(block.ops), block.last_op
    assert end is not None
    needs = dict(predecessors(ops))
    placed, waiting = set[Operation](), dict[Operation, list[Operation]]()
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


def _function(loop: Loop, name: str, length: Size, regatherer: Regatherer | None) -> tuple[FuncOp, list[Input]]:
    """The loop's ops on `length` rows, and the value behind each argument."""
    block, arguments, made = Block(), dict[Input, SSAValue](), dict[SSAValue, SSAValue]()

    def operand(value: SSAValue, rows: Rows | None) -> SSAValue:
        if value in made:
            return made[value]
        key = (regatherer.again(value) if regatherer else value, rows)
        if key not in arguments:
            arguments[key] = block.insert_arg(tile_type(value.type, rows, length), len(block.args))
            arguments[key].name_hint = value.name_hint
        return arguments[key]

    for op, cut in loop.ops.items():
        operands = list(map(operand, op.operands, cut))
        types = [tile_type(result.type, rows, length) for result, rows in _results(op, cut)]
        copy = Builder(block, like=op).insert(
            op.create(operands=operands, result_types=types, attributes=dict(op.attributes))
        )
        for old, new in zip(op.results, copy.results, strict=True):
            made[old], new.name_hint = new, old.name_hint
    returned = [made[value] for value in loop.outputs]
    block.add_op(ReturnOp(*returned))
    return FuncOp(name, (block.arg_types, [value.type for value in returned]), Body(block), "private"), list(arguments)


def _results(op: Operation, cut: Sequence[Rows | None]) -> list[tuple[OpResult, Rows | None]]:
    return list(zip(op.results, cut[len(op.operands) :], strict=True))


def _free_name(module: ModuleOp) -> str:
    taken = functions_of(module)
    return next(name for number in range(len(taken) + 1) if (name := f"tile{number}") not in taken)
