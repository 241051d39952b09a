"""A vocabulary-parallel loss, written by hand as a manual region, and checked against one device.

    python examples/vocab_parallel.py                               # simulates the six ranks
    torchrun --nproc-per-node 6 examples/vocab_parallel.py

No rank ever holds a whole row of logits. The batch stays split over `dp`, which the region's layouts
do not name, and so leave to the compiler.
"""

import copy

import torch
from torch import nn

import shardir
from shardir import collectives

VOCABULARY, WIDTH = 96, 32


def losses_from_shard(logits, labels):
    """Returns each token's cross entropy, given this rank's columns of the logits."""
    columns = logits.shape[-1]
    largest = collectives.all_reduce(logits.detach().amax(-1), "tp", op="max")
    logits = logits - largest[..., None]
    own_labels = labels - collectives.axis_index("tp") * columns
    is_own = (own_labels >= 0) & (own_labels < columns)
    picked = logits.gather(-1, own_labels.clamp(0, columns - 1)[..., None])[..., 0]
    total = collectives.all_reduce(logits.exp().sum(-1), "tp")
    return total.log() - collectives.all_reduce(picked * is_own, "tp")


token_losses = shardir.manual(
    losses_from_shard, inputs=["[_, _, tp]", "[_, _]"], outputs=["[_, _]"]
)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def logits(self, ids):
        return self.head(self.mix(self.embed(ids)).tanh())

    def forward(self, ids, labels):
        return token_losses(self.logits(ids), labels).mean()


def main():
    torch.manual_seed(0)
    model = Model()
    reference = copy.deepcopy(model)
    batches = [tuple(torch.randint(VOCABULARY, (2, 4, 16))) for _ in range(3)]

    step = shardir.parallelize(
        model,
        batches[0],
        shardir.Mesh(dp=2, tp=3),
        optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
        plan={"head.weight": "[tp, _]"},
    )
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.5)
    for ids, labels in batches:
        loss = step((ids, labels))
        expected = nn.functional.cross_entropy(
            reference.logits(ids).flatten(0, 1), labels.flatten()
        )
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        print(f"loss {loss.item():.6f}, and on one device {expected.item():.6f}")
        torch.testing.assert_close(loss, expected.detach(), check_device=False)
    weights = dict(step.full_state_dict())
    torch.testing.assert_close(weights, dict(reference.state_dict()), check_device=False)
    print("the weights equal those of eager PyTorch")
    return step


if __name__ == "__main__":
    main()
