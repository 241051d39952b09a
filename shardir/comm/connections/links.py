"""All the connections of this process. Groups cost sockets and GPU memory, so its steps share them."""

from __future__ import annotations

import logging
import threading
import uuid
import weakref
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from shardir.backend.targets.cudagraphs import release_graphs
from shardir.comm.connections.alarm import Alarm
from shardir.comm.connections.control import ControlChannel
from shardir.comm.connections.roll_call import RollCall
from shardir.comm.groups import Activity, NativeGroup, PeerError, reporting
from shardir.comm.transports.gloo import GlooGroup
from shardir.comm.transports.shared_memory import NodeGroup
from shardir.support.errors import ShardirError

Partition = tuple[tuple[int, ...], ...]
"""Every rank, in groups."""


logger = logging.getLogger("shardir")


class LostStateError(ShardirError):
    """NCCL has been aborted, so the kernels behind its collectives have run on whatever was in their outputs."""


class GroupKey(NamedTuple):
    partition: Partition
    backend: str
    timeout: timedelta | None


class Links:
    """Making a group, like making this object, needs every process."""

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.everyone: Partition = (tuple(range(dist.get_world_size())),)
        self.activity = Activity()
        self._groups: dict[GroupKey, NativeGroup] = {}
        self._aborted_for: str | None = None
        self._alarm: Alarm | None = None
        everyone = self._first_group()
        self._attempt = everyone.all_gather_object(uuid.uuid4().hex)[0]
        self.control = ControlChannel(everyone)
        self.roll_call = RollCall(everyone.handle.get_group_store(), self._attempt, self.control)

    @property
    def is_aborted(self) -> bool:
        return self._aborted_for is not None

    @property
    def uses_nccl(self) -> bool:
        """If so, the job cannot go on after an abort."""
        return any(key.backend != "gloo" for key in self._groups)

    @property
    def patience(self) -> float:
        """Seconds to wait for the other ranks to fail alike before an abort, which costs more under NCCL."""
        return 5.0 if self.uses_nccl else 0.5

    def has(self, key: GroupKey) -> bool:
        return key in self._groups

    def group(self, key: GroupKey) -> NativeGroup:
        """This rank's group, in the fastest form that it has."""
        if key not in self._groups:
            group = self._create(key, self.activity)
            if isinstance(group, GlooGroup):
                group = NodeGroup.open(group, key.timeout or dist.default_pg_timeout) or group
            self._groups[key] = group
            if self._alarm is None and key.backend == "nccl" and len(self.everyone[0]) > 1:
                self._alarm = Alarm(group.handle.get_group_store(), self._attempt, self._on_alarm)
        return self._groups[key]

    def host_group(self, timeout: timedelta | None = None) -> NativeGroup:
        """All ranks, for objects and for tensors on the CPU."""
        return self.group(GroupKey(self.everyone, backend_for("cpu"), timeout))

    def private_group(self, timeout: timedelta | None) -> NativeGroup:
        """A new group of all ranks, which `abort` leaves alone. It closes with the last reference to it."""
        group = self._create(GroupKey(self.everyone, backend_for("cpu"), timeout), Activity())
        weakref.finalize(group, _destroy, group.handle).atexit = False
        return group

    def abort(self, reason: str) -> None:
        """Closes the groups, so that no rank goes on waiting for this one in a collective."""
        if self._aborted_for is not None:
            return
        self._aborted_for = reason
        if self._alarm is not None:
            self._alarm.sound(reason)
        # Aborting an NCCL group waits for its kernels, which may be queued behind another group's, and for CUDA graphs.
        threads = [
            threading.Thread(target=group.abort, daemon=True)
            for group in list(self._groups.values())
        ]
        for thread in threads:
            thread.start()
        release_graphs()
        for thread in threads:
            thread.join(self.patience if self.uses_nccl else None)

    def require_usable(self) -> None:
        if self._aborted_for is not None and self.uses_nccl:
            raise LostStateError(
                f"{self._aborted_for}; the GPUs' state is lost, so restart the job from a checkpoint"
            )

    def reconnect(self) -> None:
        """Gives each group new connections. The objects stay, since compiled graphs hold them."""
        self.abort("another rank has failed")
        self.require_usable()
        for key, group in self._groups.items():
            dist.destroy_process_group(group.handle)
            group.reconnect(self._handle(key))
        self._aborted_for = None

    def close(self) -> None:
        if self._alarm is not None:
            self._alarm.stop()
        self.roll_call.stop()
        self.control.close()

    def _first_group(self) -> NativeGroup:
        """Returns the control channel's group. A job on GPUs may be new to gloo, so its errors say what to set."""
        need = "shardir needs gloo beside NCCL, for short messages between the hosts"
        if backend_for("cpu") == "gloo" and not dist.is_gloo_available():
            raise ShardirError(f"{need}, but this build of torch has none")
        try:
            return self.private_group(None)
        except PeerError as error:
            raise PeerError(
                f"cannot connect the ranks: {error.__cause__}. {need}; on several nodes, set GLOO_SOCKET_IFNAME to the "
                "network interface that joins them, such as eth0"
            ) from error

    def _on_alarm(self, reason: str) -> None:
        if not self.is_aborted:
            logger.error(
                "shardir: %s; aborting NCCL, so results that are still on the GPU mean nothing",
                reason,
            )
            self.abort(reason)

    def _create(self, key: GroupKey, activity: Activity) -> NativeGroup:
        ranks = next(ranks for ranks in key.partition if self.rank in ranks)
        kind = GlooGroup if key.backend == "gloo" else NativeGroup
        return kind(self._handle(key), ranks, self.rank, activity)

    def _handle(self, key: GroupKey) -> Any:
        # A second NCCL communicator would take GPU memory. With gloo, an abort must not close the user's own group.
        if key == (self.everyone, "nccl", None) and _default_backends().get("cuda") == "nccl":
            return dist.group.WORLD
        create = dist.new_subgroups_by_enumeration
        subgroups = [list(ranks) for ranks in key.partition]
        return (reporting(create) if key.backend == "gloo" else create)(
            subgroups, key.timeout, key.backend
        )[0]


def _destroy(handle: dist.ProcessGroup) -> None:
    with suppress(ValueError):  # it has gone with the default group
        dist.destroy_process_group(handle)


def backend_for(device_type: str) -> str:
    name = _default_backends().get(device_type, "gloo")
    return "nccl" if device_type == "cuda" and name == "gloo" else name


def _default_backends() -> dict[str, str]:
    """The default group's backend for each type of device."""
    pairs = (part.partition(":") for part in dist.get_backend_config().split(","))
    return {device: name for device, _, name in pairs}
