"""Running one op as a compiled program.

The op is traced, sharded by the rules and lowered as a whole step is, once for each signature.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from shardir.comm.world import World
from shardir.dialects.dist.collectives import CommunicationOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import body_ops, functions_of, return_of
from shardir.eager.live.op_call import OpCall, Operand
from shardir.eager.live.recent import Recent
from shardir.eager.live.storage import Ref
from shardir.frontend.one_op import export_function
from shardir.frontend.tracing.shapes import frozen
from shardir.frontend.tracing.tape import flat, named, substitute
from shardir.interop.private.op_schemas import schema_of
from shardir.passes.manager import PassManager
from shardir.passes.order import FOR_ONE_OP
from shardir.runtime.shards import Shards
from shardir.runtime.stateless import StatelessProgram


class OpProgram:
    """The program for one op at one signature, which is compiled for each rank on first use.

    It takes a call's storages and then its ordinary tensors. It gives the results, and then the
    storages that it wrote.
    """

    def __init__(self, module: ModuleOp, structure: Any, world: World) -> None:
        self._structure = structure
        self._layouts = list(map(layout_of, return_of(functions_of(module)["main"]).operands))
        self._program = StatelessProgram(module, any(map(_communicates, body_ops(module))))

    def run(self, call: OpCall, inputs: Sequence[Shards]) -> Any:
        """Returns the call's results as `Shards`, and commits its writes."""
        world = call.anchor.world
        about = f"{call.op} on {call.anchor.name}"

        def details() -> dict[str, object]:
            return {"layouts": [shards.layout for shards in inputs]}

        with world.in_step(about, details) if self._program.communicates else nullcontext():
            by_position = self._program.run(world, inputs)
        outputs = iter(
            Shards(world, layout, tensors, f"the result of {about}")
            for layout, tensors in zip(self._layouts, by_position, strict=True)
        )
        results = substitute(self._structure, torch.Size, lambda _: next(outputs).reduced())
        for storage, value in zip(call.written_storages, outputs, strict=True):
            call.commit(storage, value)
        return results


class PreparedCall(NamedTuple):
    """A program, with the inputs on which it runs one call."""

    program: OpProgram
    inputs: list[Shards]


_programs: WeakKeyDictionary[World, Recent[OpProgram | None]] = WeakKeyDictionary()


def start_call(world: World) -> None:
    """Marks a call of the model, by which the number of programs that are kept is measured."""
    if world in _programs:
        _programs[world].start_call()


def prepare(call: OpCall) -> PreparedCall | None:
    """Returns the program and the inputs for a call, or None if the op cannot be traced.

    An op cannot be when the shape of its result depends on values, for example.
    """
    world = call.anchor.world
    mesh = call.anchor.layout.mesh
    inputs = list(map(call.read, call.storages))
    for tensor in _ordinary(call):
        layout = Layout.replicated(mesh, tensor.shape)
        inputs.append(Shards.cut_from(call.widened(tensor), world, layout))
    if world not in _programs:
        _programs[world] = Recent()
    program = _programs[world].get(_signature(call, inputs), lambda: _build(call, inputs))
    return program and PreparedCall(program, inputs)


def _communicates(op: Operation) -> bool:
    return isinstance(op, CommunicationOp) or (isinstance(op, ExchangeOp) and bool(op.axes))


def _ordinary(call: OpCall) -> list[torch.Tensor]:
    return [operand for operand in call.operands if isinstance(operand, torch.Tensor)]


def _signature(call: OpCall, inputs: Sequence[Shards]) -> object:
    """Returns a key that is equal for two calls if one program serves both."""

    def describe(operand: Operand) -> object:
        if not isinstance(operand, Ref):
            return torch.Tensor
        views = [
            (op, args, list(kwargs.items()), which) for op, args, kwargs, which in operand.views
        ]
        return [call.storages.index(operand.storage), views]

    arguments = substitute([call.args, list(call.kwargs.items())], Operand, describe)
    return call.op, frozen(arguments), tuple((shards.layout, shards.dtype) for shards in inputs)


def _build(call: OpCall, inputs: Sequence[Shards]) -> OpProgram | None:
    structure: list[Any] = []  # The trace leaves the results here, with a shape for each tensor.

    def function(*proxies: torch.Tensor) -> list[torch.Tensor]:
        bases = dict(zip(call.storages, proxies, strict=False))
        ordinary = iter(proxies[len(call.storages) :])

        def proxy(operand: Operand) -> torch.Tensor:
            if isinstance(operand, Ref):
                return operand.view_of(bases[operand.storage])
            return next(ordinary)

        results = _wanted(call, call.run(proxy))
        structure.append(substitute(results, torch.Tensor, lambda result: result.shape))
        tensors = [result for result in flat(results) if isinstance(result, torch.Tensor)]
        return [*tensors, *(bases[storage] for storage in call.written_storages)]

    module = export_function(function, [(shards.layout, shards.dtype) for shards in inputs])
    if module is None:
        return None
    return OpProgram(PassManager(FOR_ONE_OP).run(module), structure[0], call.anchor.world)


def _wanted(call: OpCall, results: Any) -> Any:
    """Returns the results without those that are only the written operands, or are masked off."""
    if schema_of(call.op).mutates and len(flat(results)) <= len(call.written):
        results = None
    mask = named(call.op, call.args, call.kwargs).get("output_mask")  # A meta kernel may ignore it.
    if not mask:
        return results
    pairs = zip(results or (), mask, strict=True)
    return tuple(result if is_wanted else None for result, is_wanted in pairs)
