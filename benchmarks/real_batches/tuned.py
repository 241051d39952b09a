"""What the best trainers do, with code that is written for one architecture and one loss.

It drops padding, runs the head only where there is a label, computes a shared prompt once, and
gives every rank about the same work.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AttentionInterface
from transformers.modeling_outputs import CausalLMOutput

ANSWER_COST = 1.6
"""Of an answer's token, which also goes through the head, over a prompt's."""


def own_examples(examples):
    """This rank's share. The costliest go first, each to the rank with the least work so far."""
    shares = [[] for _ in range(dist.get_world_size())]
    for example in sorted(examples, key=_cost, reverse=True):
        min(shares, key=lambda share: sum(map(_cost, share))).append(example)
    return shares[dist.get_rank()]


def _cost(example):
    return len(example.prompt) + ANSWER_COST * sum(map(len, example.answers))


class Packed(torch.nn.Module):
    """Runs a Llama on one row that has each prompt once, followed by its answers."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        AttentionInterface.register("by_example", _attention_by_example)
        model.config._attn_implementation = "by_example"

    def forward(self, examples, num_items_in_batch):
        ids = [text for prompt, answers in examples for text in (prompt, *answers)]
        hidden = self.model.model(
            torch.cat(ids)[None],
            position_ids=_positions(examples)[None],
            lengths=list(map(_lengths, examples)),
        ).last_hidden_state
        logits = self.model.lm_head(hidden[0, _predicting_rows(examples)])
        targets = torch.cat([answer for example in examples for answer in example.answers])
        total = F.cross_entropy(logits, targets, reduction="sum")
        return CausalLMOutput(total / num_items_in_batch)


def _positions(examples):
    positions = []
    for prompt, answers in examples:
        positions.append(torch.arange(len(prompt)))
        positions += [len(prompt) + torch.arange(len(answer)) for answer in answers]
    return torch.cat(positions)


def _predicting_rows(examples):
    """For each token of each answer, the row before it. The first one's is its prompt's last."""
    rows, start = [], 0
    for prompt, answers in examples:
        start += len(prompt)
        last_of_prompt = start - 1
        for answer in answers:
            rows += [last_of_prompt, *range(start, start + len(answer) - 1)]
            start += len(answer)
    return rows


def _lengths(example):
    """The length of what is shared, and of each answer to it. A lone answer joins its prompt."""
    prompt, answers = len(example.prompt), list(map(len, example.answers))
    return (prompt + answers[0], []) if len(answers) == 1 else (prompt, answers)


def _attention_by_example(module, queries, keys, values, mask, *, lengths, scaling=None, **_):
    """Each prompt attends to itself, and each answer to its prompt and itself."""
    sizes = [size for prompt, answers in lengths for size in (prompt, *answers)]
    texts = zip(*(each.split(sizes, 2) for each in (queries, keys, values)), strict=True)
    options = dict(scale=scaling, enable_gqa=True)
    outputs = []
    for prompt, answers in lengths:
        q, prompt_k, prompt_v = next(texts)
        outputs.append(
            F.scaled_dot_product_attention(q, prompt_k, prompt_v, is_causal=True, **options)
        )
        for answer in answers:
            q, k, v = next(texts)
            k = torch.cat([prompt_k, k], 2)
            v = torch.cat([prompt_v, v], 2)
            visible = torch.ones(answer, prompt + answer, dtype=torch.bool).tril(prompt)
            outputs.append(F.scaled_dot_product_attention(q, k, v, visible, **options))
    return torch.cat(outputs, 2).transpose(1, 2), None
