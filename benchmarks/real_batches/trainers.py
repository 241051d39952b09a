"""Real batches on one device: TRL's trainers under `distribute_trainer`, beside the stock ones.

python -m benchmarks.real_batches.trainers
"""

import tempfile

import torch
import trl
from datasets import Dataset

import shardir
from benchmarks.race import TOLERANCE, median, print_table
from benchmarks.real_batches import arguments
from benchmarks.real_batches.examples import KINDS, LLAMA, examples
from benchmarks.trainer_race import quiet_arguments, reward, saved, text, tokenizer, trainer_laps

NEW_TOKENS = 16


def sft(path, data, **settings):
    """A dataset of prompts and completions has its loss on the completions alone."""
    rows = [{"prompt": text(prompt), "completion": text(answer)} for prompt, (answer,) in data]
    config = trl.SFTConfig(per_device_train_batch_size=KINDS["chat"].prompts, **settings)
    return trl.SFTTrainer(path, args=config, **_reading(rows))


def dpo(path, data, **settings):
    rows = [
        {"prompt": text(prompt), "chosen": text(chosen), "rejected": text(rejected)}
        for prompt, (chosen, rejected) in data
    ]
    config = trl.DPOConfig(per_device_train_batch_size=KINDS["preference"].prompts, **settings)
    return trl.DPOTrainer(path, args=config, **_reading(rows))


def grpo(path, data, **settings):
    group = KINDS["group"]
    config = trl.GRPOConfig(
        per_device_train_batch_size=group.prompts * group.answers,
        num_generations=group.answers,
        max_completion_length=NEW_TOKENS,
        **settings,
    )
    rows = [{"prompt": text(example.prompt)} for example in data]
    return trl.GRPOTrainer(path, reward, args=config, **_reading(rows))


def _reading(rows):
    return dict(train_dataset=Dataset.from_list(rows), processing_class=tokenizer(LLAMA.vocabulary))


TRAINERS = {"chat": sft, "preference": dpo, "group": grpo}


def make_trainer(kind, folder, steps, seed=0, **settings):
    """A stock trainer with data for that many steps."""
    data = [example for turn in range(steps) for example in examples(kind, seed, turn)]
    settings = quiet_arguments(folder) | dict(max_steps=steps, **settings)
    return TRAINERS[kind](saved(LLAMA.model(), folder), data, **settings)


def compare(kind, options):
    """The table's row for one kind of batch. A compile after the warm-up shows in the total."""
    steps = options.warm_up + options.rounds
    with tempfile.TemporaryDirectory() as folder:
        stock, ours = (
            make_trainer(kind, folder, steps, options.seed, bf16=options.bf16) for _ in range(2)
        )
        shardir.distribute_trainer(ours, shardir.Mesh(dp=1))
        tolerance = torch.finfo(torch.bfloat16).eps if options.bf16 else TOLERANCE
        times = trainer_laps({"stock": stock, "ours": ours}, options.warm_up, tolerance)
    theirs, own = map(median, times.values())
    their_total, own_total = (sum(took.wall for took in each) for each in times.values())
    ratios = (own.wall / theirs.wall, own_total / their_total, own.cpu / theirs.cpu)
    milliseconds = (f"{1e3 * took.wall:.0f}" for took in (own, theirs))
    return kind, type(stock).__name__, *milliseconds, *(f"{ratio:.2f}" for ratio in ratios)


def main():
    options = arguments.parse(__doc__)
    torch.set_num_threads(1)
    header = ("trainer", "ours, ms", "stock, ms", "over stock", "in total", "in CPU time")
    rows = [compare(kind, options) for kind in options.only]
    print_table((f"batch, seed {options.seed}", *header), rows)


if __name__ == "__main__":
    main()
