"""Fine-tunes SmolLM2 with LoRA through TRL's SFTTrainer. Two lines tell it from the stock script.

torchrun --nproc-per-node 2 examples/trl_sft.py
torchrun --nproc-per-node 2 examples/trl_sft.py --text book.txt --steps 500
"""

import argparse
import os
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import shardir

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder"
)
parser.add_argument(
    "--text", type=Path, default=Path(__file__), help="one example a line; by default this script"
)
parser.add_argument("--out", default="adapter")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--fp32", action="store_true", help="on a GPU, compute in fp32 and not in bf16")
args = parser.parse_args()

lines = [line for line in args.text.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
has_gpu = torch.cuda.is_available()
config = SFTConfig(
    args.out,
    max_steps=args.steps,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    logging_steps=1,
    bf16=has_gpu and not args.fp32,
    use_cpu=not has_gpu,
)
with shardir.lazy_init():  # no weights are read yet; later, each rank reads its own slices
    trainer = SFTTrainer(
        model=args.model,
        args=config,
        train_dataset=Dataset.from_dict({"text": lines}),
        peft_config=LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    )
shardir.distribute_trainer(trainer, shardir.Mesh(dp=int(os.environ.get("WORLD_SIZE", 2))), zero=3)
trainer.train()
trainer.save_model()
