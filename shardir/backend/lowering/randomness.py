"""Lowers random ops, and chooses the generator that each draws from.

By default an op has a generator of its own for each shard and step (see `random_streams.py`). With
`rng="exact"` ops draw in turn from torch's generator, as eager PyTorch does. In `@startup`,
initializers that were recorded draw from a generator that repeats their states.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from torch.fx.node import map_aggregate
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from shardir.backend.lowering.emitter import Emitter, Lowered
from shardir.backend.lowering.random_fills import FILLS, GeneratorSource, build_fill
from shardir.backend.lowering.schemas import kernel_call_of
from shardir.backend.lowering.symbol_values import symbols_used_by
from shardir.backend.random_streams import as_default_generator
from shardir.dialects.annotations import MICROBATCH, REPLICATED, RNG_STATE, SITE, STREAM
from shardir.dialects.aten.attention_masks import REQUIRED_OPERANDS
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import error_at
from shardir.dialects.module import STARTUP, body_ops
from shardir.dialects.settings import options_of
from shardir.passes.unfolding.stacks import unfold_stacks

_CPU = torch.device("cpu")


def with_sites(module: ModuleOp) -> ModuleOp:
    """Returns the module with a `site` number on each random op that needs one, or a copy of it.

    Only ops that were written by hand or by a user's pass lack them. They must be numbered while
    all ranks still see one program, and in each layer, so the copy is flat.
    """

    def unnamed(of: ModuleOp) -> list[AtenOp]:
        ops = (op for op in body_ops(of) if isinstance(op, AtenOp) and op.is_random)
        return [op for op in ops if not SITE.is_on(op) and not _draws_as_eager(of, op)]

    if unnamed(module):
        module = module.clone()
        unfold_stacks(module)
        for index, op in enumerate(unnamed(module)):
            SITE.set(op, -1 - index)  # the importer's sites count up from 0
    return module


def emit_random_op(e: Emitter, op: AtenOp) -> Lowered:
    """Emits a random op as a call that inductor never sees."""
    source = generator_source(e, op)
    device = e.env.device
    if op.name in FILLS and not op.operands:
        is_used = op.results[0].first_use is not None
        fill = partial(build_fill, op, source, device if is_used else None)
        if not (symbols := symbols_used_by(op)):
            return e.opaque(fill({}))
        return e.opaque(operator.call, e.at_start(e.symbols.derived(fill, symbols)))
    call = kernel_call_of(op, device)
    for result in op.results:
        e.borrow(result, *op.operands)
    kernel = _with_default_generator(call.overload, source, device)
    nodes = e.opaque(kernel, list(call.kwargs), *call.args, *call.kwargs.values())
    return e.unpack(nodes, len(op.results))


def is_capturable(module: ModuleOp, op: AtenOp) -> bool:
    """Whether a CUDA graph can hold this op's generator."""
    is_attention = op.name in REQUIRED_OPERANDS
    is_one_launch = is_attention or (op.name in FILLS and op.name != "aten.trunc_normal")
    return is_one_launch and not _draws_as_eager(module, op)


def generator_source(e: Emitter, op: AtenOp) -> GeneratorSource:
    """Returns a function that gives the generator for each run of a random op."""
    streams = e.env.rng
    if not _draws_as_eager(e.module, op):
        key = (_is_in_startup(op), SITE.get(op), STREAM.get(op, 0), op.arg("part"))
        device = _CPU if _is_in_startup(op) else e.env.device
        if e.is_of_block:
            return partial(streams.generator_in_block, key, id(op), device)
        return partial(streams.generator, key, id(op), device, MICROBATCH.get(op))
    if not _is_in_startup(op):
        return lambda: streams.exact or torch.default_generator
    state = _recorded_state(op)
    return lambda: streams.replay if state is None else streams.replay.set_state(state)


def _is_in_startup(op: AtenOp) -> bool:
    function = op.parent_op()
    return isinstance(function, FuncOp) and function.sym_name.data == STARTUP


def _draws_as_eager(module: ModuleOp, op: AtenOp) -> bool:
    """Whether the op takes the next numbers of one generator, as eager PyTorch does."""
    return REPLICATED.get(op, False) and (_is_in_startup(op) or options_of(module).rng == "exact")


def _recorded_state(op: AtenOp) -> Tensor | None:
    """Returns the state to give the generator before this op, or None if it just carries on."""
    if (text := RNG_STATE.get(op)) is None:
        return None
    try:
        state = torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
        return Generator().set_state(state).get_state()  # so that torch checks it now
    except (TypeError, ValueError, RuntimeError):
        problem = "the recorded state of the random generator is damaged"
        raise error_at(op, f"{problem}; export the program again") from None


def _with_default_generator(
    kernel: Callable[..., Any], source: GeneratorSource, device: torch.device
) -> Callable[..., Any]:
    """Wraps any random kernel, many of which take no generator, so that it draws from `source`.

    The wrapper takes the names of the keyword arguments, and then the values of all arguments.
    """

    def run(keywords: list[str], *values: Any) -> list[Tensor]:
        generator = source()
        values = map_aggregate(values, partial(_moved, generator.device))
        split = len(values) - len(keywords)
        with as_default_generator(generator):
            results = kernel(*values[:split], **dict(zip(keywords, values[split:], strict=True)))
        if isinstance(results, Tensor):
            results = [results]
        return [result.to(device) for result in results]

    return run


def _moved(device: torch.device, argument: Any) -> Any:
    """Returns a kernel's argument for a run on `device`, which is where the generator is."""
    if isinstance(argument, Tensor):
        return argument.to(device)
    return device if isinstance(argument, torch.device) else argument
