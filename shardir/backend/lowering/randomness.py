"""Random ops. Each has one of three sources: its own stream, torch's generator, or start-up's replay."""

import math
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
from shardir.backend.lowering.schemas import call_of
from shardir.backend.lowering.symbols import symbols_used_by
from shardir.backend.random_streams import as_default_generator
from shardir.dialects.annotations import MICROBATCH, REPLICATED, RNG_STATE, SITE, STREAM
from shardir.dialects.aten.attention_masks import REQUIRED_OPERANDS
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import STARTUP, body_ops
from shardir.dialects.settings import options_of
from shardir.dialects.sizes import Values, evaluate
from shardir.interop.dtypes import DTYPES

_CPU = torch.device("cpu")

_FILLS: dict[str, Callable[[Tensor, Generator, Callable[..., Any]], object]] = {
    "aten.bernoulli": lambda x, g, arg: x.bernoulli_(arg("p", 0.5), generator=g),
    "aten.uniform": lambda x, g, arg: x.uniform_(arg("from", 0.0), arg("to", 1.0), generator=g),
    "aten.normal": lambda x, g, arg: x.normal_(arg("mean", 0.0), arg("std", 1.0), generator=g),
    "aten.rand": lambda x, g, arg: x.uniform_(generator=g),
    "aten.randn": lambda x, g, arg: x.normal_(generator=g),
    "aten.randint": lambda x, g, arg: x.random_(arg("low", 0), arg("high"), generator=g),
    "aten.trunc_normal": lambda x, g, arg: torch.nn.init.trunc_normal_(
        x, arg("mean", 0.0), arg("std", 1.0), arg("a", -2.0), arg("b", 2.0), generator=g
    ),
}

Source = Callable[[], Generator]


def with_sites(module: ModuleOp) -> ModuleOp:
    """Tells apart the random ops of a hand-written program, while all ranks still see the same one."""

    def unnamed(of: ModuleOp) -> list[AtenOp]:
        ops = (op for op in body_ops(of) if isinstance(op, AtenOp) and op.is_random)
        return [op for op in ops if not SITE.is_on(op) and not _is_in_order(of, op)]

    if unnamed(module):
        module = module.clone()
        for index, op in enumerate(unnamed(module)):
            SITE.set(op, -1 - index)
    return module


def emit_random_op(e: Emitter, op: AtenOp) -> Lowered:
    source, device = generator_source(e, op), e.env.device
    if op.name in _FILLS and not op.operands:
        fill = partial(_fill, op, source, device)
        if not (symbols := symbols_used_by(op)):
            return e.opaque(fill({}))
        return e.opaque(operator.call, e.at_start(e.symbols.entry(fill, symbols)))
    call = call_of(op, device)
    for result in op.results:
        e.borrow(result, *op.operands)
    nodes = e.opaque(
        _with_default_generator(call.overload, source, device), list(call.kwargs), *call.args, *call.kwargs.values()
    )
    return e.unpack(nodes, len(op.results))


def is_capturable(module: ModuleOp, op: AtenOp) -> bool:
    """Whether a CUDA graph can hold this op's generator."""
    is_one_launch = op.name in REQUIRED_OPERANDS or (op.name in _FILLS and op.name != "aten.trunc_normal")
    return is_one_launch and not _is_in_order(module, op)


def generator_source(e: Emitter, op: AtenOp) -> Source:
    """A function that gives the generator for each run of a random op."""
    streams = e.env.rng
    if not _is_in_order(e.module, op):
        key = (_is_starting(op), SITE.get(op), STREAM.get(op, 0), op.arg("part"))
        device = _CPU if _is_starting(op) else e.env.device
        return partial(streams.generator, key, id(op), device, MICROBATCH.get(op))
    if not _is_starting(op):
        return lambda: streams.exact or torch.default_generator
    state = _recorded_state(op)
    return lambda: streams.replay if state is None else streams.replay.set_state(state)


def _is_starting(op: AtenOp) -> bool:
    return isinstance(function := op.parent_op(), FuncOp) and function.sym_name.data == STARTUP


def _is_in_order(module: ModuleOp, op: AtenOp) -> bool:
    """Whether the op takes the next numbers of one generator, as eager PyTorch does."""
    return REPLICATED.get(op, False) and (_is_starting(op) or options_of(module).rng == "exact")


def _recorded_state(op: AtenOp) -> Tensor | None:
    """The state to set before this op runs. Without one it carries on from the op before."""
    if (text := RNG_STATE.get(op)) is None:
        return None
    try:
        return Generator().set_state(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)).get_state()
    except (TypeError, ValueError, RuntimeError):
        raise error_at(op, "the recorded state of the random generator is damaged; export the program again") from None


def _fill(op: AtenOp, source: Source, device: torch.device, symbols: Values) -> Callable[[], Tensor]:
    shape, dtype = evaluate(tensor_of(op.results[0]).shape, symbols), tensor_of(op.results[0]).dtype
    args = {name: evaluate(value, symbols) for name, value in op.args.items()}
    fill, used = _FILLS[op.name], op.results[0].first_use is not None
    order, has_gaps = _arrangement(shape, args.get("stride"))

    def run() -> Tensor:
        generator = source()
        tensor = torch.empty_permuted((*shape, 1 + has_gaps), order, dtype=DTYPES[dtype], device=generator.device)[
            ..., 0
        ]
        fill(tensor, generator, args.get)
        return tensor.to(device, copy=has_gaps) if used else tensor

    return run


def _arrangement(shape: Shape, stride: Shape | None) -> tuple[list[int], bool]:
    """All that decides which element gets which number: the order of the dims, and whether there are gaps.

    The order has one more dim, for the gaps.
    """
    if stride is None or len(stride) != len(shape):
        return list(range(len(shape) + 1)), False
    extent = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return [*sorted(range(len(shape)), key=lambda dim: -stride[dim]), len(shape)], extent > math.prod(shape)


def _with_default_generator(kernel: Callable[..., Any], source: Source, device: torch.device) -> Callable[..., Any]:
    """For any other random kernel, since many take no generator."""

    def moved(values: Any, to: torch.device) -> Any:
        return map_aggregate(
            values, lambda x: x.to(to) if isinstance(x, Tensor) else to if isinstance(x, torch.device) else x
        )

    def run(keywords: list[str], *values: Any) -> list[Tensor]:
        generator, split = source(), len(values) - len(keywords)
        values = moved(values, generator.device)
        with as_default_generator(generator):
            results = kernel(*values[:split], **dict(zip(keywords, values[split:], strict=True)))
        return [result.to(device) for result in ([results] if isinstance(results, Tensor) else results)]

    return run
