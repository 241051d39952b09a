"""What is left to do for a program that has been lowered already.

The passes before `lower-reshard` add whatever communication a program lacks. On a lowered program
that would hide a broken pass, and undo a deliberate one, so they never run on it again.
"""

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.compile_stage import CompileStage, compile_stage
from shardir.dialects.dist.collective_base import CommunicationOp
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.module import body_ops, has_all_layouts, states_of
from shardir.dialects.pending import pending_passes
from shardir.passes.inlining.inline import Inline
from shardir.passes.pipeline import Pipeline


def is_lowered(module: ModuleOp) -> bool:
    """Returns whether the program spells out all its communication, as reshards or collectives."""
    return compile_stage(module) >= CompileStage.PLACED or _is_lowered_by_hand(module)


def finishing_part(pipeline: Pipeline) -> Pipeline:
    """Returns the end of the pipeline, which changes how values travel, and never which do."""
    return pipeline.starting_at("lower-reshard").inserted(
        Inline(keep_blocks=True), before="lower-reshard"
    )


def part_to_run_as_written(pipeline: Pipeline, module: ModuleOp) -> Pipeline:
    """Returns the fewest passes after which a lowered program can run.

    For a program without reshards or added passes, that is little more than the check.
    """
    if _has(module, ReshardOp) or pending_passes(module):
        return finishing_part(pipeline)
    return pipeline.only("inline", "verify-sharding", "declare-twins")


def _is_lowered_by_hand(module: ModuleOp) -> bool:
    """Returns whether a program that no pass has marked as placed is complete all the same.

    Such a program has collectives and a layout on every tensor, and leaves no reshard or state to
    the passes.
    """
    if states_of(module) or _has(module, ReshardOp) or not _has(module, CommunicationOp):
        return False
    return has_all_layouts(module)


def _has(module: ModuleOp, kind: type) -> bool:
    return any(isinstance(op, kind) for op in body_ops(module))
