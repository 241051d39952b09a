"""One op as a program: traced, sharded by the rules and lowered as a whole step is, once for each signature."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.compile import RankProgram, compile_rank
from shardir.backend.env import Env
from shardir.comm.world import World
from shardir.dialects.dist.collectives import CommunicationOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import body_ops, functions_of, return_of
from shardir.eager.live.call import LiveCall, Operand
from shardir.eager.live.recent import Recent
from shardir.eager.live.storage import Ref
from shardir.frontend.one_op import export_function
from shardir.frontend.tracing.shapes import frozen
from shardir.frontend.tracing.tape import flat, named, substitute
from shardir.interop.private.tracing import schema_of
from shardir.passes.manager import PassManager
from shardir.passes.order import FOR_ONE_OP
from shardir.runtime.shards import Shards


class OpProgram:
    """Takes a call's storages and then its ordinary tensors. Gives its results, then the storages that it wrote."""

    def __init__(self, module: ModuleOp, structure: Any, world: World) -> None:
        self._module, self._structure = module, structure
        self._layouts = list(map(layout_of, return_of(functions_of(module)["main"]).operands))
        self._communicates = any(isinstance(op, CommunicationOp) for op in body_ops(module))
        self._ranks: dict[int, RankProgram] = {}

    def run(self, call: LiveCall, inputs: Sequence[Shards]) -> Any:
        world, about = call.anchor.world, f"{call.op} on {call.anchor.name}"

        def on_rank(rank: int) -> list[torch.Tensor]:
            return self._ranks[rank].step(*(shards.tensors[rank].contiguous() for shards in inputs))

        def details() -> dict[str, object]:
            return {"layouts": [shards.layout for shards in inputs]}

        with world.in_step(about, details) if self._communicates else nullcontext():
            self._ranks = self._ranks or {rank: self._compile(rank, world) for rank in world.ranks}
            by_rank = world.run(on_rank) if self._communicates else list(map(on_rank, world.ranks))
        outputs = iter(
            Shards.of(world, layout, shards, f"the result of {about}")
            for layout, shards in zip(self._layouts, zip(*by_rank, strict=True), strict=True)
        )
        results = substitute(self._structure, torch.Size, lambda _: next(outputs).reduced())
        for storage, value in zip(call.written_storages, outputs, strict=True):
            call.commit(storage, value)
        return results

    def _compile(self, rank: int, world: World) -> RankProgram:
        return compile_rank(self._module, rank, Env(world.device, comm=world.comm(rank)))


class PreparedCall(NamedTuple):
    program: OpProgram
    inputs: list[Shards]


_programs: WeakKeyDictionary[World, Recent[OpProgram | None]] = WeakKeyDictionary()


def start_call(world: World) -> None:
    """Marks a call of the model, by which the number of programs that are kept is measured."""
    if world in _programs:
        _programs[world].start_call()


def prepare(call: LiveCall) -> PreparedCall | None:
    """None if the op cannot be traced, as when the shape of its result depends on values."""
    world, mesh = call.anchor.world, call.anchor.layout.mesh
    inputs = list(map(call.read, call.storages))
    for tensor in _ordinary(call):
        inputs.append(
            Shards.cut_from(call.widened(tensor), world, Layout.replicated(mesh, tensor.shape))
        )
    if world not in _programs:
        _programs[world] = Recent()
    program = _programs[world].get(_signature(call, inputs), lambda: _build(call, inputs))
    return program and PreparedCall(program, inputs)


def _ordinary(call: LiveCall) -> list[torch.Tensor]:
    return [operand for operand in call.operands if isinstance(operand, torch.Tensor)]


def _signature(call: LiveCall, inputs: Sequence[Shards]) -> object:
    def describe(operand: Operand) -> object:
        if not isinstance(operand, Ref):
            return torch.Tensor
        views = [
            (view.op, view.args, list(view.kwargs.items()), view.which) for view in operand.views
        ]
        return [call.storages.index(operand.storage), views]

    arguments = substitute([call.args, list(call.kwargs.items())], Operand, describe)
    return call.op, frozen(arguments), tuple((shards.layout, shards.dtype) for shards in inputs)


def _build(call: LiveCall, inputs: Sequence[Shards]) -> OpProgram | None:
    structure: list[Any] = []

    def function(*proxies: torch.Tensor) -> list[torch.Tensor]:
        bases, others = (
            dict(zip(call.storages, proxies, strict=False)),
            iter(proxies[len(call.storages) :]),
        )
        results = call.run(
            lambda x: x.view_of(bases[x.storage]) if isinstance(x, Ref) else next(others)
        )
        results = (
            None
            if schema_of(call.op).mutates and len(flat(results)) <= len(call.written)
            else results
        )
        if mask := named(call.op, call.args, call.kwargs).get(
            "output_mask"
        ):  # a meta kernel may ignore it
            results = tuple(
                result if is_wanted else None
                for result, is_wanted in zip(results or (), mask, strict=True)
            )
        structure.append(substitute(results, torch.Tensor, lambda result: result.shape))
        tensors = [result for result in flat(results) if isinstance(result, torch.Tensor)]
        return [*tensors, *(bases[storage] for storage in call.written_storages)]

    module = export_function(function, [(shards.layout, shards.dtype) for shards in inputs])
    return module and OpProgram(
        PassManager(FOR_ONE_OP).run(module), structure[0], call.anchor.world
    )
