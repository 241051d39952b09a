"""The object that users call."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

import torch

from shardir.checkpoint.checkpointer import Checkpointer
from shardir.checkpoint.formats import WeightFormat
from shardir.checkpoint.hooks import CheckpointHooks
from shardir.comm.world import World, connect
from shardir.dialects.convention import convention_of
from shardir.dialects.settings import options_of
from shardir.dialects.verifier import verify
from shardir.ir.program import Program
from shardir.runtime.executable import Executable
from shardir.runtime.hyperparameters import Hyperparameters
from shardir.runtime.sharded_state import ShardedState, listed
from shardir.runtime.signature import Binding, Results, describe
from shardir.runtime.start import start
from shardir.runtime.weight_source import WeightSource
from shardir.session.agreement import batch_details
from shardir.session.compiler import compile_program
from shardir.session.local.batch import LocalBatch
from shardir.session.local.padding import Padding
from shardir.session.same_batch import expect_same_batch
from shardir.session.traces.source import Mode
from shardir.support.errors import ShardirError

if TYPE_CHECKING:
    from shardir.report import Report


class Step:
    """A compiled program with its sharded state. Under `torchrun`, every rank must make the same calls in order.

    Runs whatever passes a copy of `program` still needs; a lowered program runs as written. Parameters come from
    rank 0's `state`, or else from the program's `@startup`.

    With `optimizer`, hyperparameters are read from it at each step, and training carries on from any state that it
    has. `timeout` is the longest that a rank waits for another, in seconds.
    """

    grad_norm: torch.Tensor | None
    """The last step's gradient norm before clipping. None until then, and without `clip_grad_norm`."""
    metrics: Any
    """What `loss=` returned beside the loss in the last step, computed over the global batch. An empty dict if none."""

    def __init__(
        self,
        program: Program,
        *,
        state: Mapping[str, torch.Tensor] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        backend: str = "eager",
        device: torch.device | str | None = None,
        timeout: float | timedelta | None = None,
    ) -> None:
        if not isinstance(program, Program):
            raise ShardirError(
                f"expected a Program, but got a {type(program).__name__}; see export and Program.parse"
            )
        world = connect(program.mesh, device, timeout)
        with world.in_step("Step"):
            verify(program.module)  # it may have been edited in place
            self._build(program.clone(), world, state, optimizer, backend)

    @classmethod
    def _on(cls, world: World, program: Program, *arguments: Any) -> Step:
        """For callers that have connected already, and give up their program."""
        step = cls.__new__(cls)
        step._build(program, world, *arguments)
        return step

    def _build(
        self,
        program: Program,
        world: World,
        weights: Mapping[str, torch.Tensor] | None,
        optimizer: torch.optim.Optimizer | None = None,
        backend: str = "eager",
        weight_format: WeightFormat | None = None,
    ) -> None:
        self._program = program
        self._world = world
        self.grad_norm = None
        self._is_closed, self.metrics = False, {}
        compile_program(program.module, world)
        self._hyperparameters = Hyperparameters(program.module, optimizer)
        self._state = ShardedState(program.module, world.ranks, world.device)
        self._first = start(program.module, world, self._state, weights, optimizer, backend)
        streams, exact = (
            [env.rng for env in self._first.envs.values()],
            options_of(program.module).rng == "exact",
        )
        self._checkpointer = Checkpointer(
            self._state, world, self._hyperparameters, streams, exact, weight_format
        )

    @property
    def program(self) -> Program:
        """A copy of the program for all ranks, after the passes. To run an edited one, give it to a new `Step`."""
        return self._program.clone()

    @property
    def compiles(self) -> int:
        """How many programs the step has compiled."""
        return 1

    def __call__(
        self, *batch: Any, local: bool = False, pad: Mapping[Any, float] | None = None
    ) -> Any:
        """One step on the global batch. Returns the loss, or without an optimizer the model's output, whole.

        With `local`, each rank passes only the rows of its `dp` coordinate; the simulator takes a list of those.
        Where their lengths differ, they are padded at the end: with the values in `pad`, by key or position, or, in a
        batch that has an `attention_mask`, as transformers pads.
        """
        output, self.metrics, self.grad_norm, _ = self._run(_as_one(batch), local, Mode(pad=pad))
        return output

    @property
    def skipped(self) -> torch.Tensor | None:
        """Whether the last step skipped its update. None until then, and without `skip_nonfinite` or fp16."""
        may_skip = options_of(self._program.module).may_skip
        return ~self.grad_norm.isfinite() if may_skip and self.grad_norm is not None else None

    def evaluate(
        self,
        *batch: Any,
        fn: Callable[[Any, Any], Any] | None = None,
        local: bool = False,
        pad: Mapping[Any, float] | None = None,
    ) -> Any:
        """The model's output in eval mode on the current weights, or that of `fn(model, batch)`, as global values.

        Each `fn` has programs of its own. A lambda that is written anew at every call counts as one.
        """
        if fn is None and len(batch) == 2 and callable(batch[1]):
            batch, fn = batch[:1], batch[1]
        if fn is not None and not callable(fn):
            raise ShardirError(f"fn must be a function of (model, batch), not {fn!r}")
        return self._run(_as_one(batch), local, Mode(evaluate=True, fn=fn, pad=pad)).output

    def full_state_dict(self) -> dict[str, torch.Tensor]:
        """Copies of the whole weights and buffers on the CPU, under the model's names; masters where there are any."""
        tensors = {}
        with self._world.in_step("full_state_dict", self._hooks().details, saves=True):
            for value in self._state.weights:
                whole = self._world.whole(
                    value.best.layout, value.best.dtype, self._state.held(value.best)
                )
                tensors |= dict.fromkeys(
                    value.names, whole.to("cpu", copy=not self._world.simulated)
                )
        return tensors

    def load_state_dict(self, state: Mapping[str, torch.Tensor], *, strict: bool = True) -> None:
        """Sets the weights, their masters and the buffers to rank 0's `state`. The optimizer's state stays."""
        self._hooks()
        with self._world.in_step("load_state_dict") as call:
            supply = WeightSource(self._world, self._state.weights, state, "the state dict", strict)
            if supply.on_meta:
                raise ShardirError(
                    f"the state dict has no values for {listed(supply.on_meta)}, which is lazy or on the meta device"
                )
            call.writes = True
            supply.assign(self._state)

    def local_state(self, rank: int | None = None) -> dict[str, torch.Tensor]:
        """The live shards of a rank of this process, by default the first: everything persistent that it holds."""
        ranks = self._world.ranks
        if rank is not None and rank not in ranks:
            here = f"ranks 0 to {ranks[-1]}" if len(ranks) > 1 else f"rank {ranks[0]}"
            raise ShardirError(f"this process has no state of rank {rank!r}; it runs {here}")
        return dict(self._all_state().shards[ranks[0] if rank is None else rank])

    def save(
        self, path: str | os.PathLike[str], *, extras: Any = None, background: bool = False
    ) -> Future[None]:
        """Saves all that training needs to carry on, and rank 0's `extras`, atomically, into a shared folder.

        With `background`, returns once the shards are copied, and the future's `result()` waits for the rest.
        """
        return self._checkpointer.save(path, extras, background, self._hooks())

    def load(
        self, path: str | os.PathLike[str], *, weights_only: bool = False, strict: bool = True
    ) -> Any:
        """Loads a checkpoint from any mesh, FSDP2's weights or a folder of safetensors, and returns its extras.

        `weights_only` leaves the optimizer and the random state as they are. Without `strict`, the model and the
        files may each have weights that the other lacks, and a warning lists them.
        """
        return self._checkpointer.load(path, weights_only, strict, self._hooks())

    def save_pretrained(
        self,
        path: str | os.PathLike[str],
        *,
        dtype: torch.dtype | None = None,
        max_shard_size: int | str = "5GB",
    ) -> None:
        """Writes the weights as safetensors, with a Hugging Face model's configuration, for `from_pretrained`.

        Past `max_shard_size`, they go into several files with an index. A PEFT model writes its adapter alone.
        """
        self._checkpointer.save_pretrained(path, dtype, max_shard_size, self._hooks())

    def report(self) -> Report:
        """Layouts, collectives, memory and predicted time."""
        return self._program.report()

    def close(self) -> None:
        """Waits for a background save, and frees the graphs, threads and buffers. The state can still be read or saved.

        It involves no other rank, and may be called again. A process exits cleanly without it.
        """
        self._is_closed = True
        self._checkpointer.close()
        self._first.close()
        self._world.close()
        gc.collect()  # a torch.fx graph module refers to itself

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<shardir.Step on {self._program.mesh!r}, taking {self._first.signature}>"

    def _run(self, batch: Any, local: bool, mode: Mode) -> Results:
        def details() -> dict[str, object]:
            expect_same_batch(self._world, self._state.mesh, batch, local)
            return batch_details(
                batch, local, None if mode.evaluate else self._hyperparameters, mode.fn
            )

        with self._world.in_step("evaluate" if mode.evaluate else "step", details, numbered=True):
            self._require_open()
            rows = self._local_batch(batch, Padding(mode.pad)) if local else None
            leaves = self._leaves(rows.template if rows else batch, mode)
            return self._execute(self._first, leaves, self._binding(leaves), rows, mode)

    def _local_batch(self, batch: Any, padding: Padding) -> LocalBatch:
        return LocalBatch(batch, self._world, self._program.mesh, self._first.signature, padding)

    def _binding(self, leaves: list[Any]) -> Binding:
        signature = self._first.signature
        binding = signature.bind(leaves)
        if signature.needs_model and any(
            binding.symbols[each.name] != each.example for each in signature.symbols
        ):
            raise ShardirError(
                "this program came from parallelize, which checks some of its guards in Python; for a program that "
                "takes other sizes on its own, use export(..., dynamic=...)"
            )
        return binding

    def _leaves(self, batch: Any, mode: Mode) -> list[Any]:
        signature = self._first.signature
        can_run = not mode.evaluate or not (mode.fn or convention_of(self._program.module).training)
        if can_run and (leaves := signature.leaves(batch)) is not None and signature.fits(leaves):
            return leaves
        wanted = (
            f"the batch is {describe(batch)}"
            if can_run
            else "evaluate needs the model in eval mode"
        )
        raise ShardirError(
            f"{wanted}, but a program has one mode and one shape, and this one takes {signature}; "
            "use parallelize, which keeps the model, or export another program, with dynamic= for sizes that vary"
        )

    def _execute(
        self,
        executable: Executable,
        leaves: list[Any],
        binding: Binding,
        rows: LocalBatch | None,
        mode: Mode,
    ) -> Results:
        cut = rows.cutter(leaves, binding.inputs) if rows else None
        return executable.run(
            leaves, binding, {} if mode.evaluate else self._hyperparameters.current(), cut
        )

    def _require_open(self) -> None:
        if self._is_closed:
            raise ShardirError(
                "the step is closed; its state can still be read and saved, but it cannot run"
            )

    def _all_state(self) -> ShardedState:
        return self._state

    def _hooks(self) -> CheckpointHooks:
        """For one use of the state, which is then up to date with whatever the loop has done."""
        return CheckpointHooks()


def _as_one(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if len(arguments) == 1 else arguments
