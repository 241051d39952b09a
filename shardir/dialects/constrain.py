"""`dist.constrain`, which pins the layout of a value, or of some of its dims."""

from dataclasses import replace
from typing import Self

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.irdl import attr_def, operand_def, result_def, traits_def
from xdsl.traits import Pure

from shardir.dialects.base import CallSyntax, DeclaredOp, declared_op
from shardir.dialects.constraints import text
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.declarations import MeshOp
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.notation import parse_open_layout
from shardir.dialects.dist.open_layout import OpenLayout
from shardir.dialects.dist.types import TENSOR, check_same_shape_and_dtype, tensor_of, with_layout
from shardir.dialects.rules.op import RuledOp
from shardir.dialects.rules.rule import Rule, Signature
from shardir.support.caches import shape_cache
from shardir.support.errors import ShardirError


@declared_op
class ConstrainOp(RuledOp, CallSyntax, DeclaredOp):
    """Gives its operand's value, in a layout that `layout` admits.

        %y = dist.constrain(%x) {layout = "[?, tp]"} : tensor<8x64xf32>

    `propagate` settles the open dims, and `insert-reshards` makes the op a `dist.reshard`.
    """

    name = "dist.constrain"

    input = operand_def(TENSOR)
    result = result_def(TENSOR)
    layout_attr = attr_def(text("layout"), attr_name="layout")

    traits = traits_def(Pure())

    @classmethod
    def of(cls, value: SSAValue, notation: str) -> Self:
        return cls.build([value], [with_layout(value, None)], layout=notation)

    @property
    def signature(self) -> Signature:
        return replace(super().signature, args={})

    def make_rule(self, signature: Signature) -> Rule:
        return signature.rule("...->...", linear="all")

    def constraint_on(self, mesh: Mesh) -> OpenLayout:
        """Returns the layouts that the result may have."""
        return parse_constraint(self.arg("layout"), mesh, tensor_of(self.result).shape)

    def check(self) -> None:
        check_same_shape_and_dtype(self.input, self.result)
        module = self.get_toplevel_object()
        ops = module.ops if isinstance(module, ModuleOp) else ()
        mesh = next((op.mesh for op in ops if isinstance(op, MeshOp)), None)
        if mesh is None:  # it may still come from the command line
            return
        constraint = self.constraint_on(mesh)
        layout = tensor_of(self.result).layout
        if layout and not constraint.admits(layout):
            raise ShardirError(f"the result is {layout}, which is not {constraint}")


@shape_cache
def parse_constraint(notation: str, mesh: Mesh, shape: Shape) -> OpenLayout:
    """Reads the layout of a constraint, and refuses one that no activation can have."""
    constraint = parse_open_layout(notation, mesh, shape)
    if constraint.base.partial:
        raise ShardirError(f"a constraint cannot be partial, as {notation!r} is")
    for axis in constraint.base.split_axes:
        if axis.has_role(AxisRole.PIPELINE):
            raise ShardirError(
                f"{notation!r} cannot be met, since {axis.name!r} holds stages and splits no "
                "tensor; give that axis another name"
            )
    return constraint
