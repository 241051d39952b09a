"""What all of one model's calls that run op by op share, those of its submodules too."""

from shardir.frontend.options import PRECISIONS
from shardir.options.definitions import Options
from shardir.session.fallback.low_precision import LowPrecision
from shardir.session.fallback.needs_program import needing_a_program
from shardir.session.fallback.uncompiled import UncompiledTraining
from shardir.session.model_session import ModelSession


class Fallback:
    """Holds a model's options, with what applies or refuses them where there is no program."""

    def __init__(self, session: ModelSession, options: Options, is_local: bool) -> None:
        self.session = session
        self.options = options
        self.is_local = is_local
        self.precision = LowPrecision(session.live, PRECISIONS.get(options.precision or ""))
        self.uncompiled = UncompiledTraining(session, needing_a_program(options, session.backend))
