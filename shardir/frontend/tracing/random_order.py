"""The order in which random calls draw from their generators."""

import torch

from shardir.dialects.sizes import Symbolic
from shardir.errors import ShardirError
from shardir.frontend.tracing.tape import RecordedCall
from shardir.interop.private import tracing as internals


class RandomOrder:
    """Finds the order of random calls without generating any numbers.

    Each call moves its generator to a state that stands for "after this call". So code that seeds, saves or restores a
    generator is followed without being intercepted.
    """

    def __init__(self) -> None:
        self.calls: list[RecordedCall] = []
        self._entry = b""
        self._marks: dict[bytes, RecordedCall] = {}
        self._made: dict[object, RecordedCall] = {}

    def place(self, call: RecordedCall, generator: torch.Generator) -> RecordedCall:
        """Sets `call.after`. A call that repeats an earlier one from the same state gives way to that one."""
        with internals.untraced():
            state = state_of(generator)
            generator.manual_seed(int(torch.randint(1 << 62, (), generator=generator, device=generator.device)))
            call.after = self._marks.get(state, state)
            # Recomputed operands are new values, so in a step, where only checkpointing rewinds, they are not compared.
            key = (call.after, call.op, repr([value and value.meta for value in call.results]), _numbers(call))
            if key not in self._made or not (call.origin or _same_operands(call, self._made[key])):
                self._made[key] = call
                self.calls.append(call)
            while self._marks.setdefault(state_of(generator), self._made[key]) is not self._made[key]:
                generator.manual_seed(generator.initial_seed() + 1)
        return self._made[key]

    def of_step(self) -> list[RecordedCall]:
        """The step's random calls. They must follow one another on torch's default generator, as the program's will."""
        for before, call in zip([self._entry, *self.calls], self.calls, strict=False):
            if call.after != before:
                where = f"{call.origin.file}:{call.origin.line}" if call.origin and call.origin.file else None
                advice = "draw from torch's default generator, and seed it outside the step"
                raise ShardirError(f"the forward pass seeds a generator or has one of its own; {advice}", where)
        return self.calls

    def start(self) -> None:
        """Moves torch's generator to a state that no `manual_seed` in the traced code will give."""
        self._entry = state_of(torch.default_generator.manual_seed(0x5EED_0F_7ACE))


def state_of(generator: torch.Generator) -> bytes:
    with internals.untraced():
        return generator.get_state().numpy().tobytes()


def _numbers(call: RecordedCall) -> str:
    return repr([item for item in (*call.args, *call.kwargs.values()) if isinstance(item, int | float | Symbolic)])


def _same_operands(call: RecordedCall, other: RecordedCall) -> bool:
    return call.operands == other.operands
