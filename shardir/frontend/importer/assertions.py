"""Imports the checks that `tracing/assertions.py` has recorded."""

from xdsl.ir import SSAValue

from shardir.dialects.dist.types import Tensor
from shardir.frontend.importer.core import CoreBuilder
from shardir.frontend.importer.rewrites import Args, rewrite


@rewrite("shardir.assertion")
def _assertion(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    return b.aten("assert", args["self"], error=args["error"], message=args["message"])
