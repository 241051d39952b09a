"""The order in which random calls draw from their generators."""

import torch

from shardir.dialects.sizes import Symbolic
from shardir.frontend.tracing.tape import RecordedCall
from shardir.interop.private import tracing as internals
from shardir.support.errors import ShardirError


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
        self._of_device: torch.Generator | None = None
        self._twins: dict[bytes, torch.Tensor] = {}
        """For each state that the GPU's generator was given, that of the host's at the same moment."""

    def place_on_default(self, call: RecordedCall, device: torch.device) -> RecordedCall:
        """Like `place`, for a call on the default generator of `device`.

        A program has one sequence of draws. So the host's generator keeps the order for both, and the GPU's follows it.
        """
        if self._of_device is not None and device.type != "cpu":
            if (twin := self._twins.get(state_of(self._of_device))) is None:
                return self.place(
                    call, self._of_device
                )  # the model has seeded it, which `of_step` refuses
            torch.default_generator.set_state(twin)
        call = self.place(call, torch.default_generator)
        self._mark_device()
        return call

    def place(self, call: RecordedCall, generator: torch.Generator) -> RecordedCall:
        """Sets `call.after`. A call that repeats an earlier one from the same state gives way to that one."""
        with internals.untraced():
            state = state_of(generator)
            generator.manual_seed(
                int(torch.randint(1 << 62, (), generator=generator, device=generator.device))
            )
            call.after = self._marks.get(state, state)
            # Recomputed operands are new values, so in a step, where only checkpointing rewinds, they are not compared.
            key = (
                call.after,
                call.op,
                repr([value and value.meta for value in call.results]),
                _numbers(call),
            )
            if key not in self._made or not (call.origin or _same_operands(call, self._made[key])):
                self._made[key] = call
                self.calls.append(call)
            while (
                self._marks.setdefault(state_of(generator), self._made[key]) is not self._made[key]
            ):
                generator.manual_seed(generator.initial_seed() + 1)
        return self._made[key]

    def of_step(self) -> list[RecordedCall]:
        """The step's random calls. They must follow one another on torch's default generator, as the program's will."""
        for before, call in zip([self._entry, *self.calls], self.calls, strict=False):
            if call.after != before:
                where = (
                    f"{call.origin.file}:{call.origin.line}"
                    if call.origin and call.origin.file
                    else None
                )
                advice = "draw from torch's default generator, and seed it outside the step"
                raise ShardirError(
                    f"the forward pass seeds a generator or has one of its own; {advice}", where
                )
        return self.calls

    def start(self, device: torch.device) -> None:
        """Moves torch's generators to states that no `manual_seed` in the traced code will give."""
        self._entry = state_of(torch.default_generator.manual_seed(0x5EED_0F_7ACE))
        self._of_device = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else None
        )
        self._mark_device()

    def _mark_device(self) -> None:
        if self._of_device is not None:
            self._of_device.manual_seed(torch.default_generator.initial_seed())
            with internals.untraced():
                self._twins[state_of(self._of_device)] = torch.default_generator.get_state()


def state_of(generator: torch.Generator) -> bytes:
    with internals.untraced():
        return generator.get_state().numpy().tobytes()


def _numbers(call: RecordedCall) -> str:
    return repr(
        [
            item
            for item in (*call.args, *call.kwargs.values())
            if isinstance(item, int | float | Symbolic)
        ]
    )


def _same_operands(call: RecordedCall, other: RecordedCall) -> bool:
    return call.operands == other.operands
