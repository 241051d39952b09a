"""A small Llama, and prompts and answers of log-normal lengths to tune it on."""

import random
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.models import Workload

SHORTEST, LONGEST = 4, 256
PADDING, NO_LABEL = 0, -100

LLAMA = Workload("llama", 256, 768, heads=8, groups=4, vocabulary=8192, length=2 * LONGEST)
"""Its head is about 40% of the products, as in models of 0.5 to 1 billion parameters."""


class Kind(NamedTuple):
    prompts: int
    answers: int
    """For each prompt."""
    prompt_length: int
    """The median, as is the next."""
    answer_length: int


KINDS = {
    "chat": Kind(16, 1, 48, 48),
    "preference": Kind(8, 2, 96, 40),
    "group": Kind(2, 8, 160, 32),
}


class Example(NamedTuple):
    prompt: torch.Tensor
    answers: list[torch.Tensor]


def examples(name, seed, turn):
    """The global batch of one step, before it is collated."""
    kind = KINDS[name]
    lengths = random.Random(1000 * seed + turn)
    tokens = torch.Generator().manual_seed(1000 * seed + turn)

    def text(median):
        length = min(LONGEST, max(SHORTEST, int(lengths.lognormvariate(0, 0.7) * median)))
        return torch.randint(PADDING + 1, LLAMA.vocabulary, (length,), generator=tokens)

    return [
        Example(text(kind.prompt_length), [text(kind.answer_length) for _ in range(kind.answers)])
        for _ in range(kind.prompts)
    ]


def padded(examples):
    """What a collator makes of the examples: a row for each answer, and labels only there."""
    pairs = [(prompt, answer) for prompt, answers in examples for answer in answers]
    rows = [torch.cat(pair) for pair in pairs]
    labels = [torch.cat([torch.full_like(prompt, NO_LABEL), answer]) for prompt, answer in pairs]
    ids = pad_sequence(rows, batch_first=True, padding_value=PADDING)
    return {
        "input_ids": ids,
        "attention_mask": (ids != PADDING).long(),
        "labels": pad_sequence(labels, batch_first=True, padding_value=NO_LABEL),
    }


def label_count(examples):
    return sum(len(answer) for example in examples for answer in example.answers)
