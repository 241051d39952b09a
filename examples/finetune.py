"""Fine-tunes a pretrained Hugging Face model with tensor parallelism, and saves it for `from_pretrained`.

torchrun --nproc-per-node 2 examples/finetune.py --compare
torchrun --nproc-per-node 2 examples/finetune.py --compare --model distilbert/distilgpt2
torchrun --nproc-per-node 2 examples/finetune.py --lazy --text book.txt --steps 500
"""

import argparse
import os
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardir

IS_FIRST = os.environ.get("RANK", "0") == "0"
TEXT = """\
A mesh arranges devices in a grid, and each axis of the grid splits a different part of the work.
Tensor parallelism splits the columns of one matrix and the rows of the next, so that a block needs one sum.
A pipeline gives each device some of the layers, and keeps them all busy by cutting the batch into microbatches.
"""


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the Hub, or a folder",
    )
    parser.add_argument("--text", type=Path, help="a file to train on; by default three sentences")
    parser.add_argument("--out", type=Path, default=Path("finetuned"))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument(
        "--lazy", action="store_true", help="read only each rank's own slices of the weights"
    )
    parser.add_argument(
        "--compare", action="store_true", help="then train again in eager PyTorch, and compare"
    )
    return parser.parse_args()


def make_batches(tokenizer, args):
    tokens = torch.tensor(
        tokenizer(args.text.read_text() if args.text else TEXT, verbose=False).input_ids
    )
    starts = torch.randint(
        len(tokens), (args.steps, args.rows, 1), generator=torch.Generator().manual_seed(0)
    )
    return [
        {"input_ids": ids, "labels": ids}
        for ids in tokens[(starts + torch.arange(args.length)) % len(tokens)]
    ]


def make_optimizer(model, args):
    # With Adam's default eps, rounding noise in a gradient near zero becomes a whole step, and no two runs agree.
    return torch.optim.AdamW(model.parameters(), lr=args.lr, eps=1e-5)


def pretrained(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()


def make_step(folder, batch, args):
    if args.lazy:
        config = AutoConfig.from_pretrained(folder)
        with shardir.lazy_init():
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    else:
        model = pretrained(folder)
    step = shardir.parallelize(
        model,
        batch,
        shardir.Mesh(tp=int(os.environ.get("WORLD_SIZE", 2))),
        optimizer=make_optimizer(model, args),
        plan=model.tp_plan or "megatron",  # GPT-2 has no plan of its own
        clip_grad_norm=1.0,
        rng="exact" if args.compare else "shard",  # so that dropout draws eager's masks
    )
    if args.lazy:
        step.load(folder)
    return step


def train(step, batches, title):
    torch.manual_seed(0)
    losses, progress = [], tqdm(batches, title, unit="step", disable=not IS_FIRST)
    for batch in progress:
        losses.append(step(batch).item())
        progress.set_postfix(loss=f"{losses[-1]:.4f}")
    return torch.tensor(losses)


def compare(folder, batches, losses, args):
    model = pretrained(folder)
    optimizer = make_optimizer(model, args)

    def step(batch):
        # The model's own loss, but in float64: the CPU's softmax loses digits on a whole
        # vocabulary, more than on the parts that the ranks hold.
        logits = model(batch["input_ids"]).logits[:, :-1].double()
        loss = torch.nn.functional.cross_entropy(logits.mT, batch["labels"][:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    expected = train(step, batches, "eager")
    optimizer.state.clear()
    ours, theirs = pretrained(args.out).state_dict(), model.state_dict()
    print(
        f"The losses differ by at most {((losses - expected) / expected).abs().max():.1e} (relative),",
        end=" ",
    )
    print(f"the weights by {max((ours[name] - theirs[name]).abs().max() for name in theirs):.1e}.")
    torch.testing.assert_close(losses, expected, rtol=2e-4, atol=0)
    torch.testing.assert_close(ours, theirs, rtol=2e-4, atol=1e-5)


def main():
    args = parse_arguments()
    files = ["*.json", "*.txt", "*.model", "*.safetensors"]
    folder = (
        args.model
        if Path(args.model).is_dir()
        else snapshot_download(args.model, allow_patterns=files)
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    batches = make_batches(tokenizer, args)
    step = make_step(folder, batches[0], args)
    losses = train(step, batches, "shardir")
    step.save_pretrained(args.out)
    del step
    if IS_FIRST:
        tokenizer.save_pretrained(args.out)
        print(
            f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}. The model is in {args.out}."
        )
        if args.compare:
            compare(folder, batches, losses, args)


if __name__ == "__main__":
    main()
