"""The check that `insert-reshards` has run, for later passes that rely on it."""

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.module import body_ops
from shardir.dialects.rules.op import RuledOp, assignment_for


def require_reshards(module: ModuleOp) -> None:
    """Raises unless every op's layouts satisfy its rule.

    It is for a pass that trusts those layouts, and would give a wrong program otherwise.
    """
    for op in body_ops(module):
        if isinstance(op, RuledOp):
            assignment_for(op)  # which raises if there is none
