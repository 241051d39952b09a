"""What all the calls of one distributed model, and of its submodules, have in common."""

from shardir.options.definitions import Options
from shardir.session.fallback.fallback import Fallback
from shardir.session.model_session import ModelSession
from shardir.session.own_loop.held_memory import HeldMemory


class Loop:
    """The user's loop as a session sees it: its options, its batches, and the memory it holds."""

    def __init__(self, session: ModelSession, options: Options, local: bool = False) -> None:
        self.session = session
        self.options = options
        self.is_local = local and not session.world.simulated
        """Whether each rank passes its own rows. The simulator's one process has them all."""
        self.held = HeldMemory(session, options)
        self.fallback = Fallback(session, options, self.is_local)
