"""Trains a small Llama with data and tensor parallelism, beside eager PyTorch. It downloads nothing.

python examples/quickstart.py                          all four ranks, simulated in one process
torchrun --nproc-per-node 4 examples/quickstart.py     four real ones
"""

import copy
import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardir

VOCABULARY = 97


def counting(rows=8, length=32):
    """Each row counts up from a random start, which the model can learn in a few steps."""
    ids = (torch.randint(VOCABULARY, (rows, 1)) + torch.arange(length)) % VOCABULARY
    return {"input_ids": ids, "labels": ids}


def main():
    torch.manual_seed(0)  # every rank makes the same global batches
    sizes = dict(
        hidden_size=64, intermediate_size=176, num_attention_heads=4, num_key_value_heads=2
    )
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))
    eager = copy.deepcopy(model)
    optimizer, eager_optimizer = (
        torch.optim.AdamW(m.parameters(), lr=3e-3) for m in (model, eager)
    )

    ranks = int(os.environ.get("WORLD_SIZE", 4))
    mesh = shardir.Mesh(dp=ranks // 2, tp=2) if ranks % 2 == 0 else shardir.Mesh(dp=ranks)
    step = shardir.parallelize(model, counting(), mesh, optimizer=optimizer, plan="megatron")

    say = print if os.environ.get("RANK", "0") == "0" else lambda *_: None
    say(step.report())
    say(f"\nstep  loss on {mesh!r}  eager")
    for number in range(1, 21):
        batch = counting()
        loss = step(batch)

        expected = eager(**batch).loss
        expected.backward()
        eager_optimizer.step()
        eager_optimizer.zero_grad()
        say(f"{number:4}  {loss.item():<{len(repr(mesh)) + 8}.5f}  {expected.item():.5f}")
        torch.testing.assert_close(loss.cpu(), expected.detach(), rtol=2e-4, atol=0)
    say("The losses match eager PyTorch.")


if __name__ == "__main__":
    main()
