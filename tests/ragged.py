"""Batches as people have them, and ways to see how much of one a step has computed."""

import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def ragged(rng: random.Random, examples: int, length: int, vocabulary: int, side=None):
    """Returns tokens, a mask and labels: padded, with unlabelled prompts of which some repeat."""
    side = side or rng.choice(["right", "right", "left", "both", "holes"])
    ids = torch.zeros(examples, length, dtype=torch.long)
    mask = torch.zeros_like(ids)
    labels = torch.full_like(ids, -100)
    texts = []
    for row in range(examples):
        text = [rng.randrange(1, vocabulary) for _ in range(rng.randint(2, length))]
        if texts and rng.random() < 0.6:
            other = rng.choice(texts)
            common = rng.choice([len(other), rng.randint(1, len(other)), len(other) - 1])
            text = (other[:common] + text)[: max(len(text), rng.randint(common, length))]
        texts.append(text)
        spare = length - len(text)
        start = {"left": spare, "both": min(spare, 2)}.get(side, 0)
        ids[row, start : start + len(text)] = torch.tensor(text)
        mask[row, start : start + len(text)] = 1
        if side == "holes" and len(text) > 3:
            mask[row, rng.randrange(1, len(text))] = 0
        prompt = rng.choice([0, len(text) // 2, len(text) - 1, len(text) if row else 1])
        labels[row, start + prompt : start + len(text)] = torch.tensor(text[prompt:]).long()
    return ids, mask, labels


def from_examples(examples, left=False):
    """Pads a list of `(prompt, answer)`, of which only the answers have labels."""
    side = "left" if left else "right"

    def padded(rows, fill):
        return torch.nn.utils.rnn.pad_sequence(rows, True, fill, padding_side=side)

    ids = padded([torch.cat(example) for example in examples], 0)
    labels = [torch.cat([torch.full_like(prompt, -100), answer]) for prompt, answer in examples]
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": padded(labels, -100)}


def conversations(prompts=4, answers=1, vocabulary=64, left=False):
    """A padded batch whose longest example is always 32 tokens long."""

    def text(least, most):
        return torch.randint(3, vocabulary, (int(torch.randint(least, most + 1, ())),))

    examples = []
    for _ in range(prompts):
        prompt = text(6, 12)
        examples += [(prompt, text(3, 9)) for _ in range(answers)]
    prompt, _ = examples[0]
    examples[0] = prompt, text(32 - len(prompt), 32 - len(prompt))
    return from_examples(examples, left)


class ProductFlops(TorchDispatchMode):
    """Counts the flops of the matrix products with weights, on this thread."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.__name__.partition(".")[0]
        if name in ("mm", "addmm", "addmm_"):
            self.total += 2 * result.numel() * args[name != "mm"].shape[-1]
        return result


def flops_of(function):
    with ProductFlops() as counter:
        function()
    return counter.total


def share_skipped(step):
    """Reads the report."""
    line = next(line for line in step.report().splitlines() if line.startswith("Rows skipped:"))
    return int(line.split()[2].removesuffix("%")) / 100
