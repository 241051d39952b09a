"""Passes as a user would write them, with only public names. Lit tests load them too."""

from dataclasses import dataclass, field

from shardir import ir


@dataclass(frozen=True)
class Bf16Reductions(ir.ModulePass):
    """Runs the backward phase's reductions in bf16, as reshards or as collectives."""

    name = "bf16-reductions"

    def apply(self, ctx, module):
        for op in ir.body_ops(module):
            kinds = ir.ReshardOp | ir.AllReduceOp | ir.ReduceScatterOp
            if not isinstance(op, kinds) or ir.phase_of(op) != ir.Phase.BACKWARD:
                continue
            source = ir.tensor_of(op.operands[0])
            if source.dtype == "f32" and source.layout.partial:
                b = ir.Builder(op)
                narrow = b.to(op.operands[0], "bf16", lossy=True)
                reduce = b.insert(type(op).of(narrow, ir.layout_of(op.results[0])))
                ir.erase(op, [b.to(reduce.results[0], "f32")])


@dataclass(frozen=True)
class Negated(ir.ModulePass):
    """Negates the operand of each tanh and attention twice, and numbers each run in its marks."""

    name = "negated"

    def apply(self, ctx, module):
        marks = [op.arg("my.negated", 0) for op in ir.body_ops(module) if op.name == "aten.neg"]
        mark = {"my.negated": max(marks, default=0) + 1}
        for op in ir.body_ops(module):
            if op.name in ("aten.tanh", "aten.attention"):
                b = ir.Builder(op)
                op.operands[0] = b.compute("neg", b.compute("neg", op.operands[0], **mark), **mark)


@dataclass(frozen=True)
class Scale(ir.ModulePass):
    """Multiplies the result of each op of one kind, which is wrong unless the factor is 1."""

    name = "scale"
    kind: str = "aten.relu"
    by: float = 2.0

    def apply(self, ctx, module):
        for op in ir.body_ops(module):
            if op.name == self.kind:
                result = op.results[0]
                scaled = ir.Builder.after(result).compute("mul", result, other=self.by)
                result.replace_uses_with_if(
                    scaled, lambda use, new=scaled: use.operation is not new.owner
                )


@dataclass(frozen=True)
class Crash(ir.ModulePass):
    """Erases a returned value's op, and then raises."""

    name = "crash"

    def apply(self, ctx, module):
        ir.return_of(ir.entry_of(module)).operands[0].owner.detach()
        {}["no such key"]


@dataclass(frozen=True)
class DropReductions(ir.ModulePass):
    name = "drop-reductions"

    def apply(self, ctx, module):
        for op in ir.body_ops(module):
            if isinstance(op, ir.AllReduceOp):
                ir.erase(op, op.operands)


@dataclass(frozen=True)
class Look(ir.ModulePass):
    """Notes each module that it is run on, with the names of its ops."""

    name = "look"
    seen: list = field(default_factory=list)

    def apply(self, ctx, op):
        self.seen.append((op, {inner.name for inner in ir.body_ops(op)}))
