"""Takes the wide outputs out of a call that also returns a loss, since few loops read them."""

from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.calls import seeds_of, yield_of
from shardir.dialects.convention import convention_of, set_convention
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.dialects.module import refresh_signature, return_of
from shardir.passes.dead_code import erase_dead_ops


def deferrable_outputs(module: ModuleOp, step: FuncOp) -> list[int]:
    """Returns the positions of a call's outputs that have features for each row, and no seed."""
    convention = convention_of(module)
    outputs = (yield_of(step) or return_of(step)).operands[: convention.stored]
    seeded = {seed.output for seed in seeds_of(step).values()}
    if not convention.is_call or not any(map(_is_loss, outputs)):
        return []
    numbered = enumerate(outputs)
    return [i for i, value in numbered if len(tensor_of(value).shape) > 2 and value not in seeded]


def defer_outputs(module: ModuleOp, step: FuncOp) -> None:
    """Puts an empty tensor in the place of each such output."""
    positions = deferrable_outputs(module, step)
    end = yield_of(step) or return_of(step)
    for position in positions:
        dtype = tensor_of(end.operands[position]).dtype
        end.operands[position] = AtenBuilder(end).aten(
            "full", shape=(0,), dtype=dtype, fill_value=0
        )
    if positions:
        set_convention(module, replace(convention_of(module), deferred=tuple(positions)))
        erase_dead_ops(step.body.block)
        refresh_signature(step)


def _is_loss(value: SSAValue) -> bool:
    shape, dtype, _ = tensor_of(value)
    return not shape and is_float(dtype)
