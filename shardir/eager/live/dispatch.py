"""Running one op on live tensors, in the cheapest way that gives the one-device result."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from shardir.comm.world import World
from shardir.dialects.dist.layout import Layout
from shardir.eager.live.alike import run_alike
from shardir.eager.live.gathered import run_gathered
from shardir.eager.live.op_call import OpCall
from shardir.eager.live.op_programs import prepare
from shardir.eager.live.operands import expect_same_operands
from shardir.eager.live.pointwise import is_pointwise, pointwise_layout, run_pointwise
from shardir.eager.live.shared_out import SharedOut
from shardir.eager.live.storage import Ref, Storage
from shardir.eager.live.unreduced import accumulate
from shardir.frontend.tracing.tape import aten, named, substitute, unnamed
from shardir.interop.private.op_schemas import OpOverload, schema_of
from shardir.interop.private.tensor_meta import Meta
from shardir.runtime.shards import Shards
from shardir.support.errors import ShardirError

_LISTWISE = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")

_shared_out: list[SharedOut] = []
"""It has one item during the step of an optimizer whose own code runs."""


def share_out(world: World) -> None:
    """Starts to share out matrix products among the ranks, until `stop_sharing_out`."""
    stop_sharing_out()
    if len(world.ranks) > 1 or not world.runs_all_ranks:
        _shared_out.append(SharedOut(world, _execute_one))


def stop_sharing_out() -> None:
    """Does the work that was put off, and runs later ops at once again. Collective."""
    while _shared_out:
        _shared_out.pop().finish()


def is_sharing_out() -> bool:
    return bool(_shared_out)


def execute(call: OpCall) -> Any:
    """Runs a call, and returns its results: `Shards`, refs, ordinary tensors or plain values."""
    name = schema_of(call.op).name
    if "c10d" in name:
        raise ShardirError(
            f"{name} is called on {call.anchor.name}, which shardir has sharded and keeps equal "
            "across ranks; remove the call, or make it on a copy from full_tensor()"
        )
    if name.startswith("new_"):
        return _new(call)
    if accumulate(call):
        return None
    expect_same_operands(call)
    results = _shared_out[0].defer(call) if _shared_out else NotImplemented
    if results is NotImplemented:
        results = run_alike(call)
    if results is not NotImplemented:
        return results
    if name.startswith(_LISTWISE):
        results = [_execute_one(item) for item in _items(call)]
        if call.written:
            return None
        return [result[0] if isinstance(result, list) else result for result in results]
    return _execute_one(call)


def _new(call: OpCall) -> Any:
    """Runs `new_zeros` or one of its kin, which need only the operand's dtype and device.

    A result of the operand's own shape is split as the operand is, and any other is ordinary.
    """
    ref, size = call.args[:2]
    nothing = torch.empty(0, dtype=ref.meta.dtype, device=ref.storage.world.device)
    like = ref.storage.unsettled_copy
    layout = like.layout.with_partial(())
    is_like_operand = (
        not ref.views and tuple(size) == layout.shape and not call.kwargs.get("device")
    )
    is_split = layout.split_axes or layout.at
    if not (is_like_operand and is_split):
        return call.run(lambda _: nothing)
    is_strided = call.op is aten.new_empty_strided.default
    op = aten.new_empty.default if is_strided else call.op
    rest = () if is_strided else call.args[2:]
    make = partial(_new_shard, op, nothing, layout, rest, call.kwargs)
    return Shards(like.world, layout, like.world.map(make)[0])


def _new_shard(
    op: OpOverload, like: torch.Tensor, layout: Layout, rest: Any, kwargs: Any, rank: int
) -> list[torch.Tensor]:
    return [op(like, layout.held_shape(layout.mesh.coords(rank)), *rest, **kwargs)]


def _execute_one(call: OpCall) -> Any:
    """Runs a call that `run_alike` could not, and whose lists have been taken apart."""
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


def _is_replicated(call: OpCall) -> bool:
    return all(call.copy_of(storage).is_replicated for storage in call.storages)


def _must_gather(call: OpCall) -> bool:
    """Returns whether a call has to run on whole tensors, or has them at no cost.

    Random numbers are drawn as on one device, and an ordinary tensor that is written needs the
    whole result.
    """
    writes_ordinary = any(not isinstance(operand, Ref) for operand in call.written)
    if schema_of(call.op).is_random or writes_ordinary:
        return True
    stays_live = bool(call.written) or (is_sharing_out() and is_pointwise(call.op))
    return not stays_live and _is_replicated(call)


def _is_for_another_device(call: OpCall) -> bool:
    device = call.kwargs.get("device")
    if device is None:
        return False
    own = call.anchor.world.device
    if device.type != own.type:
        return True
    return device.type != "cpu" and device.index not in (None, own.index)


def _copy_out(call: OpCall) -> torch.Tensor:
    """Runs a call whose result is on another device. Only `.to()` needs the operand's values."""
    if call.kwargs["device"].type == "meta" or call.op is not aten._to_copy.default:
        return call.run(lambda ref: ref.meta.zeros("meta"))
    return run_gathered(call)


def _on_one_mesh(call: OpCall) -> OpCall:
    """Returns the call with each operand from another mesh gathered into an ordinary tensor."""

    def placed(ref: Ref) -> Ref | torch.Tensor:
        if ref.storage.best.lies_beside(call.anchor):
            return ref
        return ref.view_of(ref.storage.read().whole())

    return OpCall(call.op, *substitute([call.args, call.kwargs], Ref, placed))


def _with_views_read(call: OpCall) -> OpCall:
    """Returns the call with each view that it only reads copied into a storage of its own.

    The program for that copy does not hold the op's scalars, so they can change without a
    recompile.
    """

    def read(ref: Ref) -> Ref:
        if not ref.views or any(ref is target for target in call.written):
            return ref
        return Ref(Storage([shards_of(ref)]), (), Meta.dense(ref.meta.shape, ref.meta.dtype))

    return OpCall(call.op, *substitute([call.args, call.kwargs], Ref, read))


def shards_of(ref: Ref) -> Shards:
    """Returns the value of a ref.

    The shards are the storage's own if the ref has no views and needs no cast.
    """
    if not ref.views:
        return ref.storage.read()
    call = OpCall(aten.clone.default, [ref], {})
    if prepared := prepare(call):
        return prepared.program.run(call, prepared.inputs)
    whole = run_gathered(call)
    like = ref.storage.best
    return Shards.cut_from(whole, like.world, like.layout.replicated(like.layout.mesh, whole.shape))


def _items(call: OpCall) -> Iterator[OpCall]:
    """Yields a `foreach` op as one call for each tensor, so that only one is gathered at a time."""
    op = call.op
    values = named(call.op, call.args, call.kwargs)
    if isinstance(values.get("scalars"), torch.Tensor):
        op = op.overloadpacket.ScalarList
        values["scalars"] = values["scalars"].tolist()
    for index in range(len(call.args[0])):
        own = {
            name: value[index : index + 1] if type(value) is list else value
            for name, value in values.items()
        }
        yield _reduction(op, own) or OpCall(op, *unnamed(op, own))


def _reduction(op: OpOverload, values: dict[str, Any]) -> OpCall | None:
    """Returns the ordinary op for a `foreach` reduction of one tensor, since that has a rule."""
    if op is aten._foreach_norm.Scalar:
        args = [*values["self"], values["ord"]]
        return OpCall(aten.linalg_vector_norm.default, args, {"dtype": values["dtype"]})
    if op is aten._foreach_max.default:
        return OpCall(aten.max.default, values["self"], {})
    return None
