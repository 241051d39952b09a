"""A small function of sharded tensors as a program, such as one op on live tensors."""

from collections.abc import Callable, Sequence

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import MeshOp
from shardir.dialects.dist.types import tensor_type
from shardir.frontend.importer.core import dtype_name
from shardir.frontend.importer.importer import Importer
from shardir.frontend.tracing.mutation import Functionalizer
from shardir.frontend.tracing.tape import Value, needed
from shardir.interop.private.tracing import Meta
from shardir.support.errors import ShardirError

Argument = tuple[Layout, torch.dtype]


def export_function(
    function: Callable[..., Sequence[torch.Tensor]], arguments: Sequence[Argument]
) -> ModuleOp | None:
    """A program whose `@main` is `function`, or None if that cannot be traced or rejects its arguments."""
    recorder = Functionalizer()
    try:
        with torch.no_grad(), recorder.recording():
            results = function(
                *(recorder.input(Meta.dense(layout.shape, dtype)) for layout, dtype in arguments)
            )
        outputs = list(map(recorder.read, results))
        block = Block(
            arg_types=[
                tensor_type(layout.shape, dtype_name(dtype), layout) for layout, dtype in arguments
            ]
        )
        importer, known = (
            Importer(block),
            dict[Value, SSAValue](zip(recorder.inputs, block.args, strict=True)),
        )
        importer.splice(needed(outputs), known)
    except (ShardirError, RuntimeError, IndexError, ValueError):
        return None
    returned = ReturnOp(*(importer.find(value, known) for value in outputs))
    block.add_op(returned)
    main = FuncOp("main", (block.arg_types, returned.operand_types), Region(block))
    return ModuleOp([MeshOp.of(arguments[0][0].mesh), main])
