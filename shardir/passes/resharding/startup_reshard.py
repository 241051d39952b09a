"""The pass that makes `@startup` persist shards, where it persisted whole initial values."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.builder import Builder
from shardir.dialects.compile_stage import update_record
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.state import PersistOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import body_ops, states_of


@dataclass(frozen=True)
class StartupReshard(ModulePass):
    """Reshards each initializer in `@startup` to its state's layout, and persists the shard.

    Needs a layout on every state and initializer. Guarantees that each `dist.persist` has exactly
    its state's type. The reshard follows its initializer at once, so the full tensor is freed
    before the next one is made.
    """

    name = "startup-reshard"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        states = states_of(op)
        for persist in [inner for inner in body_ops(op) if isinstance(inner, PersistOp)]:
            value = persist.operands[0]
            layout = states[persist.symbol].tensor.layout
            if layout is None or tensor_of(value).layout is None:
                subject = f"@{persist.symbol} or its initializer"
                raise error_at(persist, f"{subject} has no layout yet; run propagate first")
            persist.operands[0] = Builder.after(value).reshard(value, layout)
        if states:
            update_record(op, placed=True)
