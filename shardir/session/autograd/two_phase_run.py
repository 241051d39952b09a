"""One run of a program that is a call of a model: its forward pass, and later its backward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardir.dialects.dist.layout import Layout
from shardir.eager.live.operands import expect_same
from shardir.runtime.executable import Cutter, Executable
from shardir.runtime.sharded_state import on_processes
from shardir.runtime.shards import Shards, shards_in
from shardir.runtime.signature import Binding


class Gradients(NamedTuple):
    inputs: Sequence[Shards]
    parameters: dict[str, Shards]


class CallRun:
    """A program that yields waits here for its seeds. Any other takes `seeds` at once, and runs to its end."""

    def __init__(
        self,
        executable: Executable,
        leaves: Sequence[torch.Tensor],
        binding: Binding,
        seeds: Sequence[torch.Tensor],
        cut: Cutter | None,
    ) -> None:
        self._executable, self._binding, signature = executable, binding, executable.signature
        self.are_read: Sequence[bool] = ()
        """For each output, whether the backward pass has yet to read its memory."""
        self._paused, self._rest = None, list[Shards]()
        if signature.yielded:
            self._outputs, self.are_read, self._paused = executable.begin(leaves, binding, cut)
        else:
            typed = (
                seed.to(dtype) for seed, dtype in zip(seeds, signature.seed_dtypes, strict=True)
            )
            results = list(executable.run([*leaves, *typed], binding, {}, cut).sharded)
            self._outputs, self._rest = results[: signature.stored], results[signature.stored :]

    @property
    def has_fp16_gradients(self) -> bool:
        """Whether it has computed any already."""
        return any(shards.dtype == torch.float16 for shards in self._rest)

    def take_outputs(self) -> list[Shards]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def finish(
        self, seeds: Sequence[torch.Tensor], guessed: torch.Tensor | None = None
    ) -> Gradients:
        """Collective. `guessed` is the seed that a program which cannot pause was run with, if not the true one."""
        for seed in seeds:
            expect_same(self._executable.world, "the gradient of the model's output", seed)
        results, self._rest = self._rest, []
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
        return (
            shards_in(seed, on_processes(layout), self._executable.world)
            .cast(seed.dtype)
            .contiguous()
        )


def _rescale(gradients: Sequence[Shards], factor: torch.Tensor) -> None:
    if not (factor.is_cpu and factor == 1):
        for shards in gradients:
            for shard in shards.tensors.values():
                shard.mul_(factor)
