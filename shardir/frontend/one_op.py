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
from shardir.interop.private.tensor_meta import Meta
from shardir.support.errors import ShardirError

Argument = tuple[Layout, torch.dtype]


def export_function(
    function: Callable[..., Sequence[torch.Tensor]], arguments: Sequence[Argument]
) -> ModuleOp | None:
    """Returns a program whose `@main` is `function`, on tensors with these layouts and dtypes.

    Returns None if the function cannot be traced, or rejects its arguments.
    """
    recorder = Functionalizer()
    try:
        with torch.no_grad(), recorder.recording():
            inputs = [recorder.input(Meta.dense(each.shape, dtype)) for each, dtype in arguments]
            results = function(*inputs)
        outputs = list(map(recorder.read, results))
        types = [tensor_type(each.shape, dtype_name(dtype), each) for each, dtype in arguments]
        block = Block(arg_types=types)
        importer = Importer(block)
        known: dict[Value, SSAValue] = dict(zip(recorder.inputs, block.args, strict=True))
        importer.splice(needed(outputs), known)
    except (ShardirError, RuntimeError, IndexError, ValueError):
        return None
    finally:
        recorder.close()
    returned = ReturnOp(*(importer.find(value, known) for value in outputs))
    block.add_op(returned)
    main = FuncOp("main", (block.arg_types, returned.operand_types), Region(block))
    first_layout, _ = arguments[0]
    return ModuleOp([MeshOp.of(first_layout.mesh), main])
