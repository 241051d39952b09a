"""What later passes need of the layouts."""

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.module import body_ops
from shardir.dialects.rules.op import RuledOp, assignment_for


def require_reshards(module: ModuleOp) -> None:
    """For a pass that trusts every op's layouts, and would give a wrong program if one broke its rule."""
    for op in body_ops(module):
        if isinstance(op, RuledOp):
            assignment_for(op)
