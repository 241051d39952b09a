"""What all the calls of one distributed model, and of its submodules, have in common."""

from collections.abc import Callable
from functools import partial

from shardir.options.definitions import Options
from shardir.session.breaks.breaks import Breaks
from shardir.session.breaks.routes import Forward
from shardir.session.fallback.fallback import Fallback
from shardir.session.model_session import ModelSession
from shardir.session.own_loop.held_memory import HeldMemory


class Loop:
    """The user's loop as a session sees it: its options, its batches, and the memory it holds."""

    def __init__(
        self,
        session: ModelSession,
        options: Options,
        local: bool = False,
        make_part: Callable[..., Forward] | None = None,
    ) -> None:
        """`make_part(loop, module, forward, ends_call)` allows graph breaks: see `session/breaks/`."""
        self.session = session
        self.options = options
        self.is_local = local and not session.world.runs_all_ranks
        """Whether each rank passes its own rows. The simulator's one process has them all."""
        self.held = HeldMemory(session, options)
        self.fallback = Fallback(session, options, self.is_local)
        self.breaks = Breaks(session, options, make_part and partial(make_part, self))
