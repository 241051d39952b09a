"""The order in which random calls draw from their generators."""

import torch

from shardir.dialects.sizes import Symbolic
from shardir.frontend.tracing.tape import RecordedCall
from shardir.interop.private import tracing as internals
from shardir.support.errors import ShardirError


class RandomOrder:
    """Finds the order of random calls without generating any numbers.

    Each call moves its generator to a state that stands for "after this call". So code that seeds,
    saves or restores a generator is followed without being intercepted.
    """

    def __init__(self) -> None:
        self.calls: list[RecordedCall] = []
        self._entry = b""
        """The state of the default generator as the trace starts."""
        self._marks: dict[bytes, RecordedCall] = {}
        """The call that each state of a generator comes after."""
        self._made: dict[object, RecordedCall] = {}
        """The calls so far, by what they draw and from which state."""
        self._of_device: torch.Generator | None = None
        self._twins: dict[bytes, torch.Tensor] = {}
        """For each state that the GPU's generator was given, the host's at the same moment."""

    def place_on_default(self, call: RecordedCall, device: torch.device) -> RecordedCall:
        """Like `place`, for a call on the default generator of `device`.

        A program has one sequence of draws. So the host's generator keeps the order for both, and
        the GPU's follows it.
        """
        if self._of_device is not None and device.type != "cpu":
            twin = self._twins.get(state_of(self._of_device))
            if twin is None:  # the model has seeded it, which `of_step` refuses
                return self.place(call, self._of_device)
            torch.default_generator.set_state(twin)
        call = self.place(call, torch.default_generator)
        self._mark_device()
        return call

    def place(self, call: RecordedCall, generator: torch.Generator) -> RecordedCall:
        """Sets `call.after`, and returns the call.

        If it repeats an earlier call from the same state, that one is returned in its place.
        """
        with internals.untraced():
            state = state_of(generator)
            seed = torch.randint(1 << 62, (), generator=generator, device=generator.device)
            generator.manual_seed(int(seed))
            call.after = self._marks.get(state, state)
            metas = repr([value and value.meta for value in call.results])
            key = (call.after, call.op, metas, _numbers(call))
            earlier = self._made.get(key)
            # In a step, whose calls have an origin, only checkpointing rewinds the generator. The
            # recomputed operands are new values, so they are not compared there.
            is_repeat = earlier is not None and (call.origin or call.operands == earlier.operands)
            if not is_repeat:
                self._made[key] = call
                self.calls.append(call)
            placed = self._made[key]
            # Different calls from one state must leave the generator in different states.
            while self._marks.setdefault(state_of(generator), placed) is not placed:
                generator.manual_seed(generator.initial_seed() + 1)
        return placed

    def of_step(self) -> list[RecordedCall]:
        """Returns the step's random calls.

        Raises unless they follow one another on torch's default generator, as the program's will.
        """
        for before, call in zip([self._entry, *self.calls], self.calls, strict=False):
            if call.after != before:
                origin = call.origin
                where = f"{origin.file}:{origin.line}" if origin and origin.file else None
                advice = "draw from torch's default generator, and seed it outside the step"
                raise ShardirError(
                    f"the forward pass seeds a generator or has one of its own; {advice}", where
                )
        return self.calls

    def start(self, device: torch.device) -> None:
        """Moves torch's generators to states that no `manual_seed` in the traced code will give."""
        self._entry = state_of(torch.default_generator.manual_seed(0x5EED_0F_7ACE))
        is_gpu = device.type == "cuda"
        self._of_device = torch.cuda.default_generators[device.index] if is_gpu else None
        self._mark_device()

    def _mark_device(self) -> None:
        """Moves the GPU's generator to a state that stands for the host's present one."""
        if self._of_device is not None:
            self._of_device.manual_seed(torch.default_generator.initial_seed())
            with internals.untraced():
                self._twins[state_of(self._of_device)] = torch.default_generator.get_state()


def state_of(generator: torch.Generator) -> bytes:
    with internals.untraced():
        return generator.get_state().numpy().tobytes()


def _numbers(call: RecordedCall) -> str:
    """Returns the numbers among a call's arguments, such as a probability, as text."""
    arguments = (*call.args, *call.kwargs.values())
    return repr([item for item in arguments if isinstance(item, int | float | Symbolic)])
