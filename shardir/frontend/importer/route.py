"""The route from a trace to the importer: through torch-mlir, or where that is not possible, directly."""

import logging
from collections.abc import Sequence
from functools import cache
from types import ModuleType

from xdsl.ir import SSAValue

from shardir.frontend.importer.importer import Importer
from shardir.frontend.tracing.tape import RecordedCall, Value
from shardir.interop.assumptions import is_symbolic_trace

logger = logging.getLogger("shardir")


def import_calls(b: Importer, calls: Sequence[RecordedCall], known: dict[Value, SSAValue]) -> None:
    """Imports `calls`, and adds their results to `known`. Both routes end in the same importer, so they agree."""
    # torch-mlir's types would forget which of the symbolic sizes are equal.
    if is_symbolic_trace() or (through_mlir := _through_mlir()) is None:
        return b.splice(calls, known)
    try:
        through_mlir.import_calls(b, calls, known)
    except through_mlir.NotExpressibleError as error:
        logger.warning("shardir: torch-mlir cannot express this trace (%s); importing it directly", error)
        b.splice(calls, known)


@cache
def _through_mlir() -> ModuleType | None:
    try:
        from shardir.frontend.importer import through_mlir
    except ImportError as error:
        logger.warning("shardir: torch-mlir cannot be imported (%s); importing traces directly", error)
        return None
    return through_mlir
