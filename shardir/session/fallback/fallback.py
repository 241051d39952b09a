"""What all of one model's calls that run op by op share, those of its submodules too."""

from shardir.frontend.options import PRECISIONS
from shardir.options.definitions import Options
from shardir.passes.remarks import remark_at
from shardir.session.fallback.low_precision import LowPrecision
from shardir.session.fallback.needs_program import needing_a_program
from shardir.session.fallback.uncompiled import UncompiledTraining
from shardir.session.model_session import ModelSession
from shardir.support.errors import ShardirError


class Fallback:
    """Holds a model's options, with what applies or refuses them where there is no program."""

    def __init__(self, session: ModelSession, options: Options, is_local: bool) -> None:
        self.session = session
        self.options = options
        self.is_local = is_local
        self.precision = LowPrecision(session.live, PRECISIONS.get(options.precision or ""))
        self.uncompiled = UncompiledTraining(session, needing_a_program(options, session.backend))
        self._remarked: set[str | None] = set()

    def remark(self, reason: ShardirError, has_parts: bool) -> None:
        """Tells the user of a call that had no program for this `reason`, once a place."""
        if reason.where not in self._remarked:
            self._remarked.add(reason.where)
            cause = reason.message.partition(";")[0]
            how = "but for its submodules, which are compiled" if has_parts else "which is slower"
            remark_at(
                reason.where, f"this call runs op by op, {how}, since it cannot be traced: {cause}"
            )
