import sys
from pathlib import Path

import torch
from trl import GRPOConfig, GRPOTrainer

from tests.scripts.text import OPTIMIZER, QUIET, numbers_in, pretrained, sentences

folder = Path(sys.argv[1])


def reward(completions, **_):
    with (folder / "rewarded.txt").open("a") as file:
        file.writelines(f"{completion}\n" for completion in completions)
    return [sum(map(ord, completion)) % 7 / 7 for completion in completions]


sampling = dict(num_generations=2, max_completion_length=4, beta=0.1)
trainer = GRPOTrainer(
    model=pretrained(folder / "pretrained"),
    reward_funcs=reward,
    args=GRPOConfig(
        str(folder), max_steps=2, per_device_train_batch_size=4, **sampling, **OPTIMIZER, **QUIET
    ),
    train_dataset=sentences("prompt"),
)
trainer.train()
assert len((folder / "rewarded.txt").read_text().splitlines()) == 2 * 4
torch.save(numbers_in(trainer.state.log_history), folder / "losses.pt")
