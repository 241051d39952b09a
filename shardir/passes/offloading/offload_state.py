"""The pass that keeps weights, gradients and the optimizer's state on the host."""

from collections.abc import Container, Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.blocks.stacks import CollectOp
from shardir.dialects.builder import Builder
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.collectives import WaitOp
from shardir.dialects.dist.origin import Phase, origin_of, phase_of
from shardir.dialects.dist.schedule import is_body, is_pipelined
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.module import entry_of, return_of, states_of, steps_of
from shardir.dialects.offload import OffloadOp, lies_on_host, offloaded
from shardir.dialects.settings import update_options
from shardir.passes.offloading.rerouting import Rerouting
from shardir.passes.sharding.views import is_view


@dataclass(frozen=True)
class OffloadState(ModulePass):
    """Marks states as lying on the host, and copies them in and out around their uses.

    Runs after `overlap`, and acts on what `offload` says, or else `plan` has chosen. "weights" are
    the parameters, and "optimizer" the master weights and the moments. Each module fetches its own
    once in each phase. With "optimizer", a gradient also waits for its update on the host, and one
    that the program returns stays there. Gradients that add up over microbatches do so on the device.
    """

    name = "offload-state"

    offload: tuple[str, ...] | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        update_options(op, offload=self.offload)
        kinds = offloaded(op)
        states = states_of(op)
        has_run = any(state.is_on_host for state in states.values())
        if has_run or not kinds or not steps_of(op):
            return
        on_host = {name for name, state in states.items() if lies_on_host(state.role, kinds)}
        for name in on_host:
            states[name].move_to_host()
        if "optimizer" in kinds and not is_pipelined(op):
            _offload_gradients(op, entry_of(op))
        for function in steps_of(op):
            if not is_body(function):
                _copy_states(function, on_host)


def _copy_states(function: FuncOp, on_host: Container[str]) -> None:
    ops = list(function.body.block.ops)
    positions = {op: index for index, op in enumerate(ops)}
    for op in ops:
        if isinstance(op, LoadOp) and op.symbol in on_host:
            rerouting = Rerouting(op.result, positions)
            rerouting.fetch_for(rerouting.readers, op.result, _phase_and_module)
        elif isinstance(op, StoreOp) and op.symbol in on_host:
            op.operands[0] = Builder(op).insert(OffloadOp.of(op.value)).result


def _offload_gradients(module: ModuleOp, step: FuncOp) -> None:
    """Offloads what the backward phase leaves for the update, or for the caller."""
    ops = list(step.body.block.ops)
    positions = {op: index for index, op in enumerate(ops)}
    backward = (op for op in ops if phase_of(op) == Phase.BACKWARD and not is_view(op))
    for value in (x for op in backward for x in op.results if _has_arrived(x)):
        rerouting = Rerouting(value, positions)
        readers = [op for op in rerouting.readers if phase_of(op) == Phase.UPDATE]
        if tensor_of(value).shape and not any(map(_hands_out, rerouting.readers)):
            rerouting.send_away(readers, share=lambda op: op)
    results = return_of(step).operands
    for index in convention_of(module).gradient_positions(len(results)):
        collect = results[index].owner
        user, position = (
            (collect, 0) if isinstance(collect, CollectOp) else (return_of(step), index)
        )
        gradient = user.operands[position]
        if not isinstance(gradient.owner, OffloadOp):  # which a stack's other layers have made it
            user.operands[position] = Builder.after(gradient).insert(OffloadOp.of(gradient)).result


def _has_arrived(value: SSAValue) -> bool:
    return is_tensor(value) and not any(isinstance(use.operation, WaitOp) for use in value.uses)


def _hands_out(op: Operation) -> bool:
    return isinstance(op, ReturnOp | CollectOp)


def _phase_and_module(op: Operation) -> Hashable:
    return origin_of(op)[:2]
