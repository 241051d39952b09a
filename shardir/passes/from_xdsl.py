"""xDSL's own general passes, which work on shardir's ops through their traits."""

from dataclasses import dataclass

from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination
from xdsl.transforms.dead_code_elimination import DeadCodeElimination


@dataclass(frozen=True)
class Cse(CommonSubexpressionElimination):
    """xDSL's common subexpression elimination, which also drops unused ops.

    Works at any stage. It merges ops with the same operands, types and attributes. `origin` is one
    of those, so in a traced program both must come from one phase, module and line. Random ops are
    never merged, nor are the collectives of one rank's program.
    """


@dataclass(frozen=True)
class Dce(DeadCodeElimination):
    """xDSL's dead-code elimination, which keeps the same ops as `dead-code`."""
