"""Resharding as pure functions of two layouts: the collectives, what they cost, and the pieces that they move."""

from shardir.passes.resharding.collectives import Collective, bytes_sent, collectives_of
from shardir.passes.resharding.planning import plan, traffic

__all__ = ["Collective", "bytes_sent", "collectives_of", "plan", "traffic"]
