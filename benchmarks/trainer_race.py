"""Timing Hugging Face's trainers in turns, step by step, and what they need to run on random tokens.

A trainer owns its loop, so each runs in a thread, and only one thread runs at a time.
"""

import math
import queue
import threading
from pathlib import Path

import datasets
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState, PartialState
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.race import TOLERANCE, Stopwatch, mean_over_ranks

_PAD, _END = "<pad>", "<end>"


def tokenizer(vocabulary):
    """The first token pads and the last one ends a text. Each other word is its token's number."""
    words = [_PAD, *map(str, range(1, vocabulary - 1)), _END]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, _END))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=_PAD, eos_token=_END, model_input_names=names
    )


def text(ids):
    return "".join(f"{token} " for token in ids.tolist())


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def saved(model, folder):
    """The path of the model as if it were pretrained, which includes a cache for `generate`."""
    transformers.logging.disable_progress_bar()
    path = str(Path(folder) / "model")
    model.config.use_cache = model.generation_config.use_cache = True
    model.save_pretrained(path)
    if dist.is_initialized():
        dist.barrier()
    return path


def quiet_arguments(folder):
    """The training arguments of a run on the CPU that writes nothing."""
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    return dict(
        output_dir=str(folder),
        log_level="error",
        log_level_replica="error",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        save_strategy="no",
    )


def trainer_laps(trainers, warm_up, tolerance=TOLERANCE):
    """What each trainer's steps took after the warm-up. Their mean losses must agree."""
    runs = {name: _Run(trainer) for name, trainer in trainers.items()}
    times = {name: [] for name in runs}
    (steps,) = {trainer.args.max_steps for trainer in trainers.values()}
    for turn in range(steps):
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            stopwatch = Stopwatch()
            runs[name].advance()
            times[name].append(stopwatch.stop())
    losses = {name: mean_over_ranks(run.advance().training_loss) for name, run in runs.items()}
    if not math.isclose(
        min(losses.values()), max(losses.values()), rel_tol=tolerance, abs_tol=tolerance
    ):
        raise SystemExit(f"the losses differ: {losses}")
    return {name: each[warm_up:] for name, each in times.items()}


class _Run(transformers.TrainerCallback):
    """A call of `train` that pauses after each step."""

    def __init__(self, trainer):
        self._may_go = threading.Semaphore(0)
        self._outcomes = queue.SimpleQueue()
        self._globals = _Globals()
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(self)
        threading.Thread(target=self._train, args=(trainer,), daemon=True).start()

    def advance(self):
        """Runs one step, or after the last one returns what `train` does."""
        outside = _Globals()
        self._globals.restore()
        self._may_go.release()
        outcome = self._outcomes.get()
        self._globals = _Globals()
        outside.restore()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def on_step_end(self, *_, **__):
        self._outcomes.put(None)
        self._may_go.acquire()

    def _train(self, trainer):
        self._may_go.acquire()
        try:
            self._outcomes.put(trainer.train())
        except BaseException as error:
            self._outcomes.put(error)


class _Globals:
    """A copy of what a trainer keeps for the whole process: the generator and accelerate's state."""

    def __init__(self):
        self._generator = torch.get_rng_state()
        shared = (kind._shared_state for kind in (PartialState, AcceleratorState, GradientState))
        self._states = [(state, dict(state)) for state in shared]

    def restore(self):
        torch.set_rng_state(self._generator)
        for state, copy in self._states:
            state.clear()
            state.update(copy)
