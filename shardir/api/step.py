"""The object that users call."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Self

import torch

from shardir.comm.world import connect
from shardir.dialects.settings import options_of
from shardir.dialects.verifier import verify
from shardir.ir.program import Program
from shardir.passes.cost import estimate
from shardir.report import Report
from shardir.session.steps.program_steps import ProgramSteps
from shardir.session.steps.steps import Steps
from shardir.session.traces.source import Mode
from shardir.support.errors import ShardirError


class Step:
    """A compiled program with its sharded state. Every rank must make the same calls in order.

    Runs whatever passes a copy of `program` still needs; a lowered program runs as written.
    Parameters come from rank 0's `state`, or else from the program's `@startup`.

    With `optimizer`, hyperparameters are read from it at each step, and training carries on from
    any state that it has. `timeout` is the longest that a rank waits for another, in seconds.
    """

    grad_norm: torch.Tensor | None
    """The last step's gradient norm before clipping. None before, and without `clip_grad_norm`."""
    metrics: Any
    """What `loss=` returned beside the last loss, over the global batch, or else an empty dict."""

    def __init__(
        self,
        program: Program | Steps,
        *,
        state: Mapping[str, torch.Tensor] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        backend: str = "eager",
        device: torch.device | str | None = None,
        timeout: float | timedelta | None = None,
    ) -> None:
        if isinstance(program, Steps):  # from `parallelize`, which has compiled them
            self._steps = program
        elif isinstance(program, Program):
            world = connect(program.mesh, device, timeout)
            with world.in_step("Step"):
                verify(program.module)  # it may have been edited in place
                self._steps = ProgramSteps(program.clone().module, world, state, optimizer, backend)
        else:
            kind = type(program).__name__
            raise ShardirError(
                f"expected a Program, but got a {kind}; see export and Program.parse"
            )
        self._session = self._steps.session
        self._program = Program(self._session.first.module)
        self.grad_norm = None
        self.metrics = {}

    @property
    def program(self) -> Program:
        """A copy of the program for all ranks, after the passes. A new `Step` can run an edit."""
        return self._program.clone()

    @property
    def compiles(self) -> int:
        """How many programs the step has compiled."""
        return self._session.compiles

    def __call__(
        self, *batch: Any, local: bool = False, pad: Mapping[Any, float] | None = None
    ) -> Any:
        """Runs one step on the global batch. Returns the loss, or with no optimizer the output.

        With `local`, each rank passes only the rows of its `dp` coordinate; the simulator takes a
        list of those. Where their lengths differ, they are padded at the end: with the values in
        `pad`, by key or position, or, in a batch with an `attention_mask`, as transformers pads.
        """
        results = self._steps.run(_as_one(batch), Mode(), local, pad)
        self.metrics = results.metrics
        self.grad_norm = results.grad_norm
        return results.output

    @property
    def skipped(self) -> torch.Tensor | None:
        """Whether the last step skipped its update. None before, and if it cannot skip one."""
        if self.grad_norm is None or not options_of(self._program.module).may_skip:
            return None
        return ~self.grad_norm.isfinite()

    def evaluate(
        self,
        *batch: Any,
        fn: Callable[[Any, Any], Any] | None = None,
        local: bool = False,
        pad: Mapping[Any, float] | None = None,
    ) -> Any:
        """Returns the model's output in eval mode, or that of `fn(model, batch)`, as global values.

        Each `fn` has programs of its own. A lambda that is written anew at each call counts as one.
        """
        if fn is None and len(batch) == 2 and callable(batch[1]):
            fn = batch[1]
            batch = batch[:1]
        if fn is not None and not callable(fn):
            raise ShardirError(f"fn must be a function of (model, batch), not {fn!r}")
        return self._steps.run(_as_one(batch), Mode(evaluate=True, fn=fn), local, pad).output

    def full_state_dict(self) -> dict[str, torch.Tensor]:
        """Returns copies of the whole weights and buffers on the CPU, under the model's names.

        A weight that has a master copy comes in the master's precision.
        """
        return self._session.whole_weights()

    def load_state_dict(self, state: Mapping[str, torch.Tensor], *, strict: bool = True) -> None:
        """Sets the weights, their masters and the buffers to rank 0's `state`.

        The optimizer's state stays as it is.
        """
        self._session.assign_weights(state, strict)

    def local_state(self, rank: int | None = None) -> dict[str, torch.Tensor]:
        """Returns all the shards that a rank of this process keeps, by default the first rank."""
        ranks = self._session.world.ranks
        if rank is not None and rank not in ranks:
            here = f"ranks 0 to {ranks[-1]}" if len(ranks) > 1 else f"rank {ranks[0]}"
            raise ShardirError(f"this process has no state of rank {rank!r}; it runs {here}")
        return dict(self._steps.persistent_state().shards[ranks[0] if rank is None else rank])

    def save(
        self, path: str | os.PathLike[str], *, extras: Any = None, background: bool = False
    ) -> Future[None]:
        """Saves all that training needs to carry on, and rank 0's `extras`, into a shared folder.

        The save is atomic. With `background`, this returns once the shards are copied, and the
        future's `result()` waits for the rest.
        """
        hooks = self._steps.checkpoint_hooks()
        return self._session.checkpointer.save(path, extras, background, hooks)

    def load(
        self, path: str | os.PathLike[str], *, weights_only: bool = False, strict: bool = True
    ) -> Any:
        """Loads a checkpoint from any mesh, FSDP2's weights or safetensors, and returns its extras.

        `weights_only` leaves the optimizer and the random state as they are. Without `strict`, the
        model and the files may each have weights that the other lacks, and a warning lists them.
        """
        hooks = self._steps.checkpoint_hooks()
        return self._session.checkpointer.load(path, weights_only, strict, hooks)

    def save_pretrained(
        self,
        path: str | os.PathLike[str],
        *,
        dtype: torch.dtype | None = None,
        max_shard_size: int | str = "5GB",
    ) -> None:
        """Writes the weights as safetensors, with the model's configuration, for `from_pretrained`.

        Past `max_shard_size`, they go into several files with an index. A PEFT model writes its
        adapter alone.
        """
        hooks = self._steps.checkpoint_hooks()
        self._session.checkpointer.save_pretrained(path, dtype, max_shard_size, hooks)

    def report(self) -> Report:
        """Returns the layouts, the collectives, the memory, the predicted time and what is skipped.

        All but the last are those of a batch with no row to skip.
        """
        module = self._program.module
        skipped = str(self._steps.savings) if options_of(module).skip_rows else None
        return Report.of(estimate(module), skipped)

    def close(self) -> None:
        """Waits for a background save, and frees the graphs, threads and buffers.

        The state can still be read or saved. This involves no other rank, and may be called again.
        A process exits cleanly without it.
        """
        self._steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<shardir.Step on {self._program.mesh!r}, taking {self._session.first.signature}>"


def _as_one(arguments: tuple[Any, ...]) -> Any:
    """Returns the batch that `step(batch)` or `step(x, y)` was given."""
    return arguments[0] if len(arguments) == 1 else arguments
