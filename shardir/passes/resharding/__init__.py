"""Changing a tensor's layout: which collectives do it, what they cost, and the pieces they move.

`plan` and `traffic` are pure functions of two layouts, which propagation, the cost model and the
back end share. The passes `lower-reshard` and `startup-reshard` apply them to a program.
"""

from shardir.passes.resharding.collectives import Collective, bytes_sent, collectives_of
from shardir.passes.resharding.reshard_plan import plan, traffic

__all__ = ["Collective", "bytes_sent", "collectives_of", "plan", "traffic"]
