"""The traits that xDSL lacks, mostly effects that depend on an op's attributes."""

from collections.abc import Set

from xdsl.ir import Operation
from xdsl.traits import EffectInstance, MemoryEffect, MemoryEffectKind, OpTrait

from shardir.dialects.annotations import LAYOUTS, REPLICATED, SITE, STREAM

_NONE = frozenset[EffectInstance]()
_WRITE = frozenset({EffectInstance(MemoryEffectKind.WRITE)})


class Random(MemoryEffect):
    """The op uses random numbers, so two that look alike give different results.

    It has an effect only if it advances a generator that outlives it: the one that all ranks share
    when the op is `replicated`, or the `stream` that `localize` has given it. Otherwise it
    counts as allocating its result, so that xDSL's `dce` may drop it, and its `cse` never merges it.
    """

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance]:
        if _advances_generator(op):
            return _WRITE
        return {EffectInstance(MemoryEffectKind.ALLOC, result) for result in op.results}


class RandomIfMarked(MemoryEffect):
    """Acts as `Random` if the op has a `site` or `random = true`, and else has no effects."""

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance]:
        is_random = SITE.is_on(op) or op.attributes.get("random")
        return Random.get_effects(op) if is_random else _NONE


class Communicates(MemoryEffect):
    """The op exchanges data with other ranks.

    In the program for all ranks it is a pure function of its operands. In one rank's program it has
    an effect, because the other ranks wait for it even if this rank does not use its results.
    """

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance]:
        return _WRITE if LAYOUTS.is_on(op) else _NONE  # only `localize` adds the layouts


class AwaitsAsync(OpTrait):
    """The op may take the results of an async collective, which have not arrived yet."""


def _advances_generator(op: Operation) -> bool:
    return REPLICATED.get(op, False) or STREAM.is_on(op)
