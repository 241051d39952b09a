"""All the connections of this process.

Groups cost sockets and GPU memory, so all the models and steps of a process share them.
"""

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
from shardir.comm.groups import Activity, NativeGroup, PeerError, raises_peer_error
from shardir.comm.transports.gloo import GlooGroup
from shardir.comm.transports.shared_memory import NodeGroup
from shardir.support.errors import ShardirError

Partition = tuple[tuple[int, ...], ...]
"""Every rank, in groups. For example, ((0, 1), (2, 3))."""

logger = logging.getLogger("shardir")


class LostStateError(ShardirError):
    """NCCL has been aborted, so the state on the GPUs is wrong.

    The kernels behind its collectives have run on whatever was in those collectives' outputs.
    """


class GroupKey(NamedTuple):
    """What tells one process group from another. Callers with equal keys share a group."""

    partition: Partition
    backend: str
    timeout: timedelta | None


class Links:
    """This process's groups, its control channel, and the threads that listen to other ranks.

    Making this object is collective, and so is making a group.
    """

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
        """Whether any group is not gloo's. If so, the job cannot go on after an abort."""
        return any(key.backend != "gloo" for key in self._groups)

    @property
    def patience(self) -> float:
        """The seconds to wait for the other ranks to fail alike, which would spare an abort.

        It is longer under NCCL, where an abort ends the job.
        """
        return 5.0 if self.uses_nccl else 0.5

    def has(self, key: GroupKey) -> bool:
        return key in self._groups

    def group(self, key: GroupKey) -> NativeGroup:
        """Returns this rank's group, in its fastest form. A key's first use is collective."""
        if key not in self._groups:
            group = self._create(key, self.activity)
            if isinstance(group, GlooGroup):
                group = NodeGroup.open(group, key.timeout or dist.default_pg_timeout) or group
            self._groups[key] = group
            has_peers = len(self.everyone[0]) > 1
            if self._alarm is None and key.backend == "nccl" and has_peers:
                self._alarm = Alarm(group.handle.get_group_store(), self._attempt, self._on_alarm)
        return self._groups[key]

    def host_group(self, timeout: timedelta | None = None) -> NativeGroup:
        """Returns the group of all ranks for objects, and for tensors on the CPU."""
        return self.group(GroupKey(self.everyone, backend_for("cpu"), timeout))

    def private_group(self, timeout: timedelta | None) -> NativeGroup:
        """Returns a new group of all ranks, which `abort` leaves alone.

        It closes with the last reference to it.
        """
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
        # Aborting an NCCL group waits for its kernels, which may be queued behind another group's,
        # and for CUDA graphs. So all groups abort at once, while this thread releases the graphs.
        groups = list(self._groups.values())
        threads = [threading.Thread(target=group.abort, daemon=True) for group in groups]
        for thread in threads:
            thread.start()
        release_graphs()
        for thread in threads:
            thread.join(self.patience if self.uses_nccl else None)

    def require_usable(self) -> None:
        """Raises if NCCL has been aborted. gloo's groups can be reconnected instead."""
        if self._aborted_for is not None and self.uses_nccl:
            raise LostStateError(
                f"{self._aborted_for}; the GPUs' state is lost, so restart the job from a "
                "checkpoint"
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
        """Stops the listening threads, and closes the control channel."""
        if self._alarm is not None:
            self._alarm.stop()
        self.roll_call.stop()
        self.control.close()

    def _first_group(self) -> NativeGroup:
        """Returns the control channel's group.

        A job on GPUs may never have used gloo before, so the errors say what to set.
        """
        need = "shardir needs gloo beside NCCL, for short messages between the hosts"
        if backend_for("cpu") == "gloo" and not dist.is_gloo_available():
            raise ShardirError(f"{need}, but this build of torch has none")
        try:
            return self.private_group(None)
        except PeerError as error:
            raise PeerError(
                f"cannot connect the ranks: {error.__cause__}. {need}; on several nodes, set "
                "GLOO_SOCKET_IFNAME to the network interface that joins them, such as eth0"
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
        """Returns torch's process group for a key, which is new unless it is the default one."""
        # A second NCCL communicator would take GPU memory. With gloo, an abort must not close the
        # user's own group.
        if key == (self.everyone, "nccl", None) and _default_backends().get("cuda") == "nccl":
            return dist.group.WORLD
        create = dist.new_subgroups_by_enumeration
        subgroups = [list(ranks) for ranks in key.partition]
        if key.backend == "gloo":
            create = raises_peer_error(create)
        own, _ = create(subgroups, key.timeout, key.backend)
        return own


def _destroy(handle: dist.ProcessGroup) -> None:
    with suppress(ValueError):  # it has gone with the default group
        dist.destroy_process_group(handle)


def backend_for(device_type: str) -> str:
    """Returns the backend for a type of device: the default group's, but NCCL for gloo on GPUs."""
    name = _default_backends().get(device_type, "gloo")
    return "nccl" if device_type == "cuda" and name == "gloo" else name


def _default_backends() -> dict[str, str]:
    """Returns the default group's backend for each type of device."""
    pairs = (part.partition(":") for part in dist.get_backend_config().split(","))
    return {device: name for device, _, name in pairs}
