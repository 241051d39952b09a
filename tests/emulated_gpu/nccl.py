"""Groups that are asked for as "nccl" are gloo's, and their collectives run on the host's view of the memory."""

import threading
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_map_only

from tests.emulated_gpu.native import device, host

COLLECTIVES = (
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_reduce",
    "all_to_all_single",
    "broadcast",
    "irecv",
    "isend",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
)
_make_group = c10d._new_process_group_helper
_backend_config = dist.get_backend_config
_nccl_groups = set()
_UNUSED_TAG = 99
_WATCHDOG_SECONDS = 10
_aborted = threading.Event()


def _is_nccl(group):
    return (group or dist.group.WORLD).group_name in _nccl_groups


def _new_group(size, rank, ranks, backend, *args, **kwargs):
    is_nccl = "nccl" in str(backend)
    backend = dist.Backend("gloo") if is_nccl else backend
    group, store = _make_group(size, rank, ranks, backend, *args, **kwargs | {"device_id": None})
    if isinstance(group, dist.ProcessGroup):
        _nccl_groups.discard(group.group_name)  # names start again with each default group
        if is_nccl:
            _nccl_groups.add(group.group_name)
    return group, store


def _on_host(function):
    def collective(*args, **kwargs):
        group = next(
            (x for x in (*args, *kwargs.values()) if isinstance(x, dist.ProcessGroup)), None
        )

        def checked(tensor):
            if _is_nccl(group) and not tensor.is_cuda:
                raise RuntimeError("No backend type associated with device type cpu")
            assert not tensor.is_cuda or tensor.device.index == device.get_device(), (
                "a tensor of another rank's GPU"
            )
            return host(tensor)

        args, kwargs = tree_map_only(torch.Tensor, checked, (args, kwargs))
        work = function(*args, **kwargs)
        return _Kernel(work) if work is not None and _is_nccl(group) else work

    return collective


class _Kernel:
    """A collective as NCCL runs it. If a peer is lost, it spins until this rank aborts, and then ends with no error."""

    def __init__(self, work):
        self._work = work

    def __getattr__(self, name):
        return getattr(self._work, name)

    def wait(self, *timeout):
        try:
            return self._work.wait(*timeout)
        except RuntimeError:
            if not _aborted.wait(_WATCHDOG_SECONDS):
                raise


def _work(wait, async_op):
    return SimpleNamespace(wait=wait) if async_op else wait()


def _all_gather(outs, part, group=None, async_op=False):
    """gloo's own takes no uneven parts."""
    outs[(group or dist.group.WORLD).rank()].copy_(part)
    works = [
        c10d.broadcast(out, group=group, group_src=index, async_op=True)
        for index, out in enumerate(outs)
    ]

    def wait():
        for work in works:
            work.wait()

    return _work(wait, async_op)


def _reduce_scatter(out, parts, op=dist.ReduceOp.SUM, group=None, async_op=False):
    whole = torch.cat([part.flatten() for part in parts])
    work = c10d.all_reduce(whole, op, group, async_op=True)
    own = whole.split([part.numel() for part in parts])[(group or dist.group.WORLD).rank()]

    def wait():
        work.wait()
        out.copy_(own.view_as(out))

    return _work(wait, async_op)


def _barrier(group=None, async_op=False, **_):
    work = (group or dist.group.WORLD)._get_backend(torch.device("cpu")).barrier()
    return work if async_op else work.wait()


def _abort(group):
    """Ends this rank's collectives. gloo has no abort, but closes all its connections when a receive times out."""
    _aborted.set()
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(
                timedelta(milliseconds=1)
            )


def install():
    dist.ProcessGroup.abort = _abort
    c10d._new_process_group_helper = _new_group
    dist.get_backend_config = lambda group=None: (
        "cuda:nccl" if _is_nccl(group) else _backend_config(group)
    )
    dist.is_nccl_available = lambda: True
    dist.barrier = _barrier
    dist.all_gather = _all_gather
    dist.reduce_scatter = _reduce_scatter
    for name in COLLECTIVES:
        if hasattr(dist, name):  # the names differ between versions
            setattr(dist, name, _on_host(getattr(dist, name)))
