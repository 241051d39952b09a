"""One run of a program that is a call of a model: its forward pass, and later its backward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardir.dialects.dist.layout import Layout
from shardir.eager.live.operands import expect_same
from shardir.runtime.executable import Form
from shardir.runtime.sharded_state import on_processes
from shardir.runtime.shards import Shards, shards_in, update_all


class Gradients(NamedTuple):
    """What a backward pass gives: for the inputs in order, and for the parameters by name."""

    inputs: Sequence[Shards]
    parameters: dict[str, Shards]


class TwoPhaseRun:
    """Runs the forward pass when it is made, and the backward pass in `finish`.

    A program that yields waits between the two for its seeds, the gradients of its outputs. Any
    other takes guessed `seeds` at once and runs to its end, and `finish` rescales its gradients.
    """

    def __init__(self, form: Form, seeds: Sequence[torch.Tensor]) -> None:
        executable, leaves, binding, cut = form
        signature = executable.signature
        self._executable = executable
        self._binding = binding
        self.are_read: Sequence[bool] = ()
        """For each output, whether the backward pass has yet to read its memory."""
        self._paused = None
        self._gradients: list[Shards] = []
        if signature.yielded:
            self._outputs, self.are_read, self._paused = executable.begin(leaves, binding, cut)
        else:
            typed = (
                seed.to(dtype) for seed, dtype in zip(seeds, signature.seed_dtypes, strict=True)
            )
            results = list(executable.run([*leaves, *typed], binding, {}, cut).sharded)
            self._outputs = results[: signature.stored]
            self._gradients = results[signature.stored :]

    @property
    def has_fp16_gradients(self) -> bool:
        """Whether it has already computed gradients in fp16, from the guessed seed."""
        return any(shards.dtype == torch.float16 for shards in self._gradients)

    def take_outputs(self) -> list[Shards]:
        """Returns the forward pass's results, and lets go of them."""
        outputs = self._outputs
        self._outputs = []
        return outputs

    def finish(
        self, seeds: Sequence[torch.Tensor], guessed: torch.Tensor | None = None
    ) -> Gradients:
        """Returns the gradients for these seeds. Collective.

        `guessed` is the seed that a program which cannot pause was run with, if not the true one.
        """
        for seed in seeds:
            expect_same(self._executable.world, "the gradient of the model's output", seed)
        results = self._gradients
        self._gradients = []
        if self._paused is not None:
            wanted = ((index, layout) for index, layout in enumerate(self._binding.seeds) if layout)
            placed = {index: self._placed(seeds[index], layout) for index, layout in wanted}
            results = self._executable.resume(self._paused, placed, self._binding)
        elif guessed is not None:
            _rescale(results, seeds[0] / guessed.to(seeds[0]))
        names = self._executable.signature.gradients
        inputs = len(results) - len(names)
        return Gradients(results[:inputs], dict(zip(names, results[inputs:], strict=True)))

    def _placed(self, seed: torch.Tensor, layout: Layout) -> Shards:
        shards = shards_in(seed, on_processes(layout), self._executable.world)
        return shards.cast(seed.dtype).contiguous()


def _rescale(gradients: Sequence[Shards], factor: torch.Tensor) -> None:
    is_known_to_be_one = factor.is_cpu and factor == 1  # reading a GPU's value would wait for it
    if not is_known_to_be_one:
        update_all("mul_", gradients, factor)
