"""Running one op on live tensors. Its results are `Shards`, refs, ordinary tensors or plain values."""

from collections.abc import Iterator
from typing import Any

import torch

from shardir.comm.world import World
from shardir.eager.live.alike import run_alike
from shardir.eager.live.call import LiveCall
from shardir.eager.live.gathered import run_gathered
from shardir.eager.live.operands import expect_same_operands
from shardir.eager.live.pointwise import is_pointwise, pointwise_layout, run_pointwise
from shardir.eager.live.programs import prepare
from shardir.eager.live.shared_out import SharedOut
from shardir.eager.live.storage import Ref, Storage
from shardir.eager.live.unreduced import accumulate
from shardir.frontend.tracing.tape import aten, named, substitute, unnamed
from shardir.interop.private.tracing import Meta, OpOverload, schema_of
from shardir.runtime.shards import Shards
from shardir.support.errors import ShardirError

_LISTWISE = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")

_shared_out: list[SharedOut] = []
"""It has one item during the step of an optimizer whose own code runs."""


def share_out(world: World) -> None:
    stop_sharing_out()
    if len(world.ranks) > 1 or not world.simulated:
        _shared_out.append(SharedOut(world, _execute_one))


def stop_sharing_out() -> None:
    while _shared_out:
        _shared_out.pop().finish()


def is_sharing_out() -> bool:
    return bool(_shared_out)


def execute(call: LiveCall) -> Any:
    name = schema_of(call.op).name
    if "c10d" in name:
        raise ShardirError(
            f"{name} is called on {call.anchor.name}, which shardir has sharded and keeps equal across ranks; "
            "remove the call, or make it on a copy from full_tensor()"
        )
    if name.startswith("new_"):
        return _new(call)
    if accumulate(call):
        return None
    expect_same_operands(call)
    if _shared_out and (results := _shared_out[0].defer(call)) is not NotImplemented:
        return results
    if (results := run_alike(call)) is not NotImplemented:
        return results
    if name.startswith(_LISTWISE):
        results = [_execute_one(item) for item in _items(call)]
        return (
            None
            if call.written
            else [result[0] if isinstance(result, list) else result for result in results]
        )
    return _execute_one(call)


def _new(call: LiveCall) -> Any:
    """Only the operand's dtype and device count, but a new tensor of its own shape is split as it is."""
    ref, size = call.args[:2]
    nothing = torch.empty(0, dtype=ref.meta.dtype, device=ref.storage.world.device)
    like = ref.storage.unsettled_copy
    layout = like.layout.with_partial(())
    if (
        ref.views
        or tuple(size) != layout.shape
        or call.kwargs.get("device")
        or not (layout.split_axes or layout.at)
    ):
        return call.run(lambda _: nothing)
    is_strided = call.op is aten.new_empty_strided.default
    op, rest = (aten.new_empty.default, ()) if is_strided else (call.op, call.args[2:])
    shapes = (layout.held_shape(layout.mesh.coords(rank)) for rank in like.world.ranks)
    return Shards.of(
        like.world, layout, (op(nothing, shape, *rest, **call.kwargs) for shape in shapes)
    )


def _execute_one(call: LiveCall) -> Any:
    if not call.refs:
        return call.run(lambda tensor: tensor)
    if _is_for_another_device(call):
        return _copy_out(call)
    if _must_gather(call):
        return run_gathered(call)
    call = _on_one_mesh(call)
    if is_pointwise(call.op):
        call = _with_views_read(call)
    if (layout := pointwise_layout(call)) is not None:
        return run_pointwise(call, layout)
    if not _is_replicated(call) and (prepared := prepare(call)):
        return prepared.program.run(call, prepared.inputs)
    return run_gathered(call)


def _is_replicated(call: LiveCall) -> bool:
    return all(call.copy_of(storage).is_replicated for storage in call.storages)


def _must_gather(call: LiveCall) -> bool:
    """Random numbers are drawn as on one device, and an ordinary tensor that is written needs the whole result."""
    writes_ordinary = any(not isinstance(operand, Ref) for operand in call.written)
    stays_live = bool(call.written) or (is_sharing_out() and is_pointwise(call.op))
    return (
        schema_of(call.op).is_random or writes_ordinary or (not stays_live and _is_replicated(call))
    )


def _is_for_another_device(call: LiveCall) -> bool:
    device = call.kwargs.get("device")
    if device is None:
        return False
    own = call.anchor.world.device
    return device.type != own.type or (
        device.type != "cpu" and device.index not in (None, own.index)
    )


def _copy_out(call: LiveCall) -> torch.Tensor:
    if call.kwargs["device"].type == "meta" or call.op is not aten._to_copy.default:
        return call.run(lambda ref: ref.meta.zeros("meta"))
    return run_gathered(call)


def _on_one_mesh(call: LiveCall) -> LiveCall:
    """An operand from another mesh takes part as an ordinary tensor."""

    def placed(ref: Ref) -> Ref | torch.Tensor:
        return (
            ref
            if ref.storage.best.lies_beside(call.anchor)
            else ref.view_of(ref.storage.read().whole())
        )

    return LiveCall(call.op, *substitute([call.args, call.kwargs], Ref, placed))


def _with_views_read(call: LiveCall) -> LiveCall:
    """Each view that is only read becomes a storage of its own, through a program that is free of the op's numbers."""

    def read(ref: Ref) -> Ref:
        if not ref.views or any(ref is target for target in call.written):
            return ref
        return Ref(Storage([shards_of(ref)]), (), Meta.dense(ref.meta.shape, ref.meta.dtype))

    return LiveCall(call.op, *substitute([call.args, call.kwargs], Ref, read))


def shards_of(ref: Ref) -> Shards:
    """The value of a ref. The shards are the storage's own if it has no views and needs no cast."""
    if not ref.views:
        return ref.storage.read()
    call = LiveCall(aten.clone.default, [ref], {})
    if prepared := prepare(call):
        return prepared.program.run(call, prepared.inputs)
    whole, like = run_gathered(call), ref.storage.best
    return Shards.cut_from(whole, like.world, like.layout.replicated(like.layout.mesh, whole.shape))


def _items(call: LiveCall) -> Iterator[LiveCall]:
    """A `foreach` op as one call for each tensor, so that no more than one is ever gathered."""
    op, values = call.op, named(call.op, call.args, call.kwargs)
    if isinstance(values.get("scalars"), torch.Tensor):
        op, values["scalars"] = op.overloadpacket.ScalarList, values["scalars"].tolist()
    for index in range(len(call.args[0])):
        own = {
            name: value[index : index + 1] if type(value) is list else value
            for name, value in values.items()
        }
        yield _reduction(op, own) or LiveCall(op, *unnamed(op, own))


def _reduction(op: OpOverload, values: dict[str, Any]) -> LiveCall | None:
    """The ordinary op for a `foreach` reduction of one tensor, since that one has a rule."""
    if op is aten._foreach_norm.Scalar:
        return LiveCall(
            aten.linalg_vector_norm.default,
            [*values["self"], values["ord"]],
            {"dtype": values["dtype"]},
        )
    return (
        LiveCall(aten.max.default, values["self"], {}) if op is aten._foreach_max.default else None
    )
