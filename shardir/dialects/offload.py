"""Copies between a device and the pinned memory of its host, and what a program keeps there.

    %kept = dist.offload(%y) {async = true} : !shard
    ...
    %there = dist.wait %kept : !shard
    %back = dist.fetch(%there) : !shard

A state with `host = true` lies there between steps. A copy keeps the value and its layout, so the
types do not show it, and no rule has to know where a value lies.
"""

from dataclasses import replace
from typing import Self

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.irdl import operand_def, opt_attr_def, result_def, traits_def
from xdsl.traits import MemoryReadEffect

from shardir.dialects.attributes import to_attr
from shardir.dialects.base import CallSyntax, DeclaredOp, declared_op
from shardir.dialects.compile_stage import record_of
from shardir.dialects.constraints import flag
from shardir.dialects.dist.collective_base import check_awaited
from shardir.dialects.dist.types import TENSOR
from shardir.dialects.rules.op import RuledOp
from shardir.dialects.rules.rule import Rule, Signature
from shardir.dialects.settings import options_of
from shardir.support.errors import ShardirError

OFFLOAD_LEVELS = ((), ("optimizer",), ("optimizer", "weights"))
"""What a memory limit may offload. Each saves more than the one before, and costs more time."""

_KIND_OF_ROLE = {"parameter": "weights", "master": "optimizer", "moment": "optimizer"}


class HostCopy(RuledOp, CallSyntax, DeclaredOp):
    """A copy over the host's link. With `async = true` its result goes to one `dist.wait`."""

    input = operand_def(TENSOR)
    result = result_def(TENSOR)
    async_attr = opt_attr_def(flag("async"), attr_name="async")

    traits = traits_def(MemoryReadEffect())

    @classmethod
    def of(cls, value: SSAValue) -> Self:
        return cls.create(operands=[value], result_types=[value.type])

    @property
    def is_async(self) -> bool:
        return self.arg("async") is True

    def make_async(self) -> None:
        self.attributes["async"] = to_attr(True)

    @property
    def signature(self) -> Signature:
        return replace(super().signature, args={})

    def make_rule(self, signature: Signature) -> Rule:
        return signature.rule("...->...", linear="all")

    def check(self) -> None:
        if self.input.type != self.result.type:
            raise ShardirError(
                f"the type must stay, but {self.input.type} becomes {self.result.type}"
            )
        if self.is_async:
            check_awaited(self)


@declared_op
class OffloadOp(HostCopy):
    """Copies a value to the host, so that the device can free it."""

    name = "dist.offload"


@declared_op
class FetchOp(HostCopy):
    """Copies a value from the host to the device."""

    name = "dist.fetch"


def offloaded(module: ModuleOp) -> tuple[str, ...]:
    """Returns what the program keeps on the host: what `offload` says, or what `plan` has chosen."""
    given = options_of(module).offload
    return record_of(module).offloaded or () if given is None else given


def lies_on_host(role: str, kinds: tuple[str, ...]) -> bool:
    """Returns whether a state of this role lies on the host, if these `kinds` are offloaded."""
    return _KIND_OF_ROLE.get(role) in kinds
