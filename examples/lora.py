"""Trains LoRA on a pretrained model that no rank ever holds whole, and saves the adapter for PEFT.

torchrun --nproc-per-node 2 examples/lora.py --check
torchrun --nproc-per-node 8 examples/lora.py --model path/to/a/large/model --text book.txt --steps 500
"""

import argparse
import os
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardir

IS_FIRST = os.environ.get("RANK", "0") == "0"
RANKS = int(os.environ.get("WORLD_SIZE", 2))


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the Hub, or a folder",
    )
    parser.add_argument(
        "--text",
        type=Path,
        default=Path(__file__),
        help="a file to train on; by default this script",
    )
    parser.add_argument("--out", type=Path, default=Path("adapter"))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument(
        "--check",
        action="store_true",
        help="then load the model whole on rank 0, and compare a loss",
    )
    return parser.parse_args()


def make_batches(folder, args):
    """One row for each rank."""
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(folder)(args.text.read_text(), verbose=False).input_ids
    )
    starts = torch.randint(
        len(tokens), (args.steps, RANKS, 1), generator=torch.Generator().manual_seed(0)
    )
    return [
        {"input_ids": ids, "labels": ids}
        for ids in tokens[(starts + torch.arange(args.length)) % len(tokens)]
    ]


def make_step(folder, batch):
    config = AutoConfig.from_pretrained(folder)
    with shardir.lazy_init():  # the weights have shapes, but no memory
        base = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        model = get_peft_model(
            base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        )
    total = sum(parameter.nbytes for parameter in model.parameters())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    # ZeRO 3 also splits the frozen weights, and gathers each only while its layer runs.
    step = shardir.parallelize(model, batch, shardir.Mesh(dp=RANKS), optimizer=optimizer, zero=3)
    step.load(folder)  # each rank reads its own slices
    shards = step.local_state()
    held = sum(shards[name].nbytes for name, _ in model.named_parameters())
    log(f"Rank 0 holds {held / 1e6:.0f} MB of the model's {total / 1e6:.0f} MB.")
    return step


def check(step, folder, batch, args):
    loss = step(
        batch
    ).cpu()  # a step's loss is that of the weights before it, which are the saved ones
    if IS_FIRST:
        model = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), args.out
        )
        torch.testing.assert_close(loss, model(**batch).loss, rtol=2e-4, atol=0)
        log("PEFT loads the adapter, and gives the same loss.")


def log(message):
    if IS_FIRST:
        print(message, flush=True)


def main():
    args = parse_arguments()
    files = ["*.json", "*.txt", "*.model", "*.safetensors"]
    folder = (
        args.model
        if Path(args.model).is_dir()
        else snapshot_download(args.model, allow_patterns=files)
    )
    batches = make_batches(folder, args)
    step = make_step(folder, batches[0])
    for number, batch in enumerate(batches, 1):
        log(f"step {number}: loss {step(batch).item():.4f}")
    step.save_pretrained(args.out)
    log(f"The adapter is in {args.out}.")
    if args.check:
        check(step, folder, batches[0], args)


if __name__ == "__main__":
    main()
