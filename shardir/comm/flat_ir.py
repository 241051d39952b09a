"""A module as plain lists, for pickling.

xDSL's own objects are linked lists, which would overflow pickle's stack. Text would have to be
parsed and verified again, which takes longer than the passes.
"""

from functools import cache
from typing import Any

from xdsl.ir import Block, Operation, Region, SSAValue

from shardir.dialects.context import make_context
from shardir.support.collector import no_collection

FlatOp = tuple[Any, ...]
"""An op's name, operands, successors, results, attributes, properties, location and regions.

Values and blocks are given by their positions in the walk of the module.
"""

_context = cache(make_context)


def flattened(module: Operation) -> FlatOp:
    numbers: dict[object, int] = {}
    for op in module.walk():
        for item in _defined_by(op):
            numbers[item] = len(numbers)

    def flat(op: Operation) -> FlatOp:
        regions = [
            [(_described(block.args), list(map(flat, block.ops))) for block in region.blocks]
            for region in op.regions
        ]
        uses = [[numbers[item] for item in items] for items in (op.operands, op.successors)]
        details = op.attributes, op.properties, op.location
        return op.name, *uses, _described(op.results), *details, regions

    return flat(module)


@no_collection()
def rebuilt(module: FlatOp) -> Operation:
    uses: dict[Operation, tuple[list[int], list[int]]] = {}

    def build(flat: FlatOp) -> Operation:
        name, operands, successors, results, attributes, properties, location, regions = flat
        op = (
            _context()
            .get_op(name)
            .create(
                result_types=[type_ for type_, _ in results],
                attributes=attributes,
                properties=properties,
                location=location,
                regions=[Region([block(*own) for own in region]) for region in regions],
            )
        )
        _name(op.results, results)
        uses[op] = operands, successors
        return op

    def block(arguments: Any, ops: list[FlatOp]) -> Block:
        made = Block(map(build, ops), arg_types=[type_ for type_, _ in arguments])
        _name(made.args, arguments)
        return made

    root = build(module)
    defined = [item for op in root.walk() for item in _defined_by(op)]
    for op, (operands, successors) in uses.items():
        op.operands = [defined[number] for number in operands]
        if successors:
            op.successors = [defined[number] for number in successors]
    return root


def _defined_by(op: Operation) -> list[Any]:
    blocks = [block for region in op.regions for block in region.blocks]
    return [*op.results, *blocks, *(argument for block in blocks for argument in block.args)]


def _described(values: tuple[SSAValue, ...]) -> list[tuple[object, str | None]]:
    return [(value.type, value.name_hint) for value in values]


def _name(values: tuple[SSAValue, ...], described: Any) -> None:
    for value, (_, hint) in zip(values, described, strict=True):
        if hint is not None:
            value.name_hint = hint
