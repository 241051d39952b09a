"""Random models on random ragged batches, always packed, beside eager PyTorch in float64.

The layers and losses include those that mix rows, so that a row which was wrongly skipped or shared shows.
`python -m tests.test_random_rows FIRST STOP` runs a range of seeds.
"""

import copy
import random
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardir
from shardir import Mesh
from tests.parity import assert_close, seeded
from tests.ragged import ragged

QUICK, LONG = 6, 604
VOCABULARY, WIDTH, HEADS, LONGEST = 23, 12, 2, 16
LOWEST = torch.finfo(torch.float64).min


class Attention(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.kind = rng.choice(
            ["fused"] * 4 + ["bias", "added", "subtracted", "filled", "filled with -1e9", "sinks"]
        )
        self.terms = [term for term in ("causal", "padding") if rng.random() < 0.8]
        self.terms += [term for term in ("window", "documents") if rng.random() < 0.15]
        self.is_cross = rng.random() < 0.1
        self.scales_to_one, self.reads_columns = rng.random() < 0.2, rng.random() < 0.1
        self.q, self.kv = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.bias = nn.Embedding(2 * LONGEST, HEADS)

    def forward(self, x, batch):
        source = batch["memory"] if self.is_cross else x
        q = self.q(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        k, v = self.kv(source).unflatten(-1, (2, HEADS, -1)).permute(2, 0, 3, 1, 4)
        keys = torch.arange(source.shape[1], device=x.device)
        queries = torch.arange(x.shape[1], device=x.device)[:, None]
        seen = self.seen(queries, keys, batch)
        if self.kind == "fused":
            out = F.scaled_dot_product_attention(q, k, v, seen)
        elif self.kind == "bias":
            bias = self.bias(queries - keys + LONGEST).permute(2, 0, 1)
            bias = bias if seen is None else bias.masked_fill(~seen, -1e30)
            out = F.scaled_dot_product_attention(q, k, v, bias.expand(len(x), -1, -1, -1))
        elif self.kind == "sinks":
            scores = self.hidden(q @ k.transpose(2, 3) / 2, seen)
            sinks = self.bias.weight[0].view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, sinks], -1)
            out = (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v
        else:
            scores = q @ k.transpose(2, 3) / 2
            if self.kind == "subtracted" and not self.is_cross:
                scores = scores - (1 - batch["mask"][:, None, None].double()) * 1e9
            weights = self.hidden(scores, seen).softmax(-1)
            out = (weights.mT if self.reads_columns and not self.is_cross else weights) @ v
        if self.scales_to_one and "padding" not in self.terms:  # every query sees a key
            out = out / out.norm(dim=-1, keepdim=True)
        return x + self.out(out.transpose(1, 2).flatten(2))

    def hidden(self, scores, seen):
        if seen is None:
            return scores
        if self.kind == "added":
            return scores + torch.where(seen, scores.new_zeros(()), scores.new_full((), LOWEST))
        return scores.masked_fill(~seen, LOWEST if self.kind == "filled" else -1e9)

    def seen(self, queries, keys, batch):
        if self.is_cross:
            return batch["memory_mask"].bool()[:, None, None]
        documents = batch["documents"]
        terms = {
            "causal": keys <= queries,
            "padding": batch["mask"].bool()[:, None, None],
            "window": keys > queries - 3,
            "documents": documents[:, None, :, None] == documents[:, None, None],
        }
        seen = None
        for name in self.terms:
            seen = terms[name] if seen is None else seen & terms[name]
        return seen


def masked_mean(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


BY_ROW = {
    "mlp": lambda m, x, b: x + m.linear(F.gelu(m.norm(x))),
    "sequence first": lambda m, x, b: m.linear(x.transpose(0, 1)).tanh().transpose(0, 1),
    "masked": lambda m, x, b: m.linear(x) * b["mask"][..., None],
    "log": lambda m, x, b: (m.linear(x).square() + x.square().sum(-1, keepdim=True)).log(),
    "unit": lambda m, x, b: m.linear(x / x.norm(dim=-1, keepdim=True).clamp(min=1e-3)),
    "by example": lambda m, x, b: m.linear(x) * (1 + b["weights"][:, None, None]),
    "dropout": lambda m, x, b: x + F.dropout(m.linear(x), 0.3),
}
MIXING = {
    "mean": lambda m, x, b: x + m.linear(x.mean(1, keepdim=True)),
    "masked mean": lambda m, x, b: x * m.linear(masked_mean(x, b["mask"]))[:, None].sigmoid(),
    "convolution": lambda m, x, b: x + m.convolution(x.transpose(1, 2)).transpose(1, 2),
    "running sum": lambda m, x, b: x + m.linear(x).cumsum(1) / 4,
    "shift": lambda m, x, b: x + F.pad(m.linear(x[:, 1:] - x[:, :-1]), (0, 0, 1, 0)),
    "flip": lambda m, x, b: x + m.linear(x).flip(1),
    "softmax over positions": lambda m, x, b: x + m.linear(x).softmax(1),
    "deviation": lambda m, x, b: m.linear(x / (x + b["features"]).std(1, keepdim=True)),
    "flat": lambda m, x, b: F.normalize(m.linear(x).flatten(1)).view_as(x),
    "batch norm": lambda m, x, b: m.batch_norm(x.transpose(1, 2)).transpose(1, 2),
    "other example": lambda m, x, b: x + m.linear(x).roll(1, 0),
    "mean of the batch": lambda m, x, b: x - m.linear(x).mean((0, 1)),
}


class Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.batch_norm = nn.BatchNorm1d(WIDTH, track_running_stats=False)

    def forward(self, x, batch):
        return (BY_ROW | MIXING)[self.kind](self, x, batch)


def answers(head, x, b):
    """The log probability of each next token, and whether it has a label."""
    labels = b["labels"][:, 1:]
    picked = head(x)[:, :-1].log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])
    return picked[..., 0], labels != -100


def preference(head, x, b):
    log_p, counts = answers(head, x, b)
    totals = (log_p * counts).sum(1)
    return -F.logsigmoid((totals - totals.flip(0)) / 4).mean() - totals.mean() / 8


def clipped(head, x, b):
    log_p, counts = answers(head, x, b)
    ratio, advantage = (log_p - log_p.detach()).exp(), b["weights"][:, None]
    gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return -((gain * counts).sum(1) / counts.sum(1).clamp(min=1)).mean()


def weighted(head, x, b):
    losses = F.cross_entropy(head(x).transpose(1, 2), b["labels"], reduction="none")
    return (losses.sum(1) * b["weights"]).mean()


def last_token(head, x, b):
    last = (b["mask"] * torch.arange(x.shape[1], device=x.device)).argmax(1)
    return head(x[torch.arange(len(x), device=x.device), last]).square().mean()


def contrastive(head, x, b):
    vectors = F.normalize(head(masked_mean(x, b["mask"])), dim=-1)
    return (vectors @ vectors.T).logsumexp(1).mean()


def many_labels(head, x, b):
    is_label = b["features"].repeat(1, 1, 2)[..., :VOCABULARY] > 0.5
    return -(head(x).log_softmax(-1) * is_label).mean()


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


LOSSES = {
    "tokens": lambda head, x, b: entropy(head(x), b["labels"]),
    "next tokens": lambda head, x, b: entropy(head(x)[:, :-1], b["labels"][:, 1:]),
    "sliced first": lambda head, x, b: entropy(head(x[:, :-1]), b["labels"][:, 1:]),
    "sum": lambda head, x, b: entropy(head(x), b["labels"], reduction="sum") / 20,
    "smoothed": lambda head, x, b: entropy(head(x), b["labels"], label_smoothing=0.1),
    "last three": lambda head, x, b: entropy(head(x[:, -3:]), b["ids"][:, -3:]),
    "first token": lambda head, x, b: (head(x[:, 0]).tanh().sum(1) * b["weights"]).mean(),
    "every position": lambda head, x, b: head(x).square().mean(),
    "plain sum": lambda head, x, b: head(x).sum() / 400,
    "where": lambda head, x, b: torch.where(b["labels"] >= 0, head(x).exp().sum(-1), 0).mean() / 9,
    "maximum": lambda head, x, b: (
        head(x).masked_fill(b["mask"][..., None] == 0, -9).amax(1).square().mean()
    ),
    "many labels": many_labels,
    "preference": preference,
    "clipped": clipped,
    "weighted": weighted,
    "last token": last_token,
    "contrastive": contrastive,
}


class Drawn(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.places = rng.choice(["none", "counted", "counted", "from the mask", "floats"])
        self.embed, self.place = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        kinds = [*BY_ROW, "mlp", "mlp"] + [None] * 12 + [*MIXING] * (rng.random() < 0.4)
        drawn = [rng.choice(kinds) for _ in range(rng.randint(1, 4))]
        self.layers = nn.ModuleList(Layer(kind) if kind else Attention(rng) for kind in drawn)
        if rng.random() < 0.6:  # as in most models, every attention is alike
            attentions = [layer for layer in self.layers if isinstance(layer, Attention)]
            for layer in attentions:
                layer.kind, layer.terms = attentions[0].kind, attentions[0].terms
        self.losses = rng.sample(list(LOSSES), rng.choice([1, 1, 1, 2]))
        self.checkpoints = rng.random() < 0.15
        self.returns_rows = rng.random() < 0.2

    def forward(self, **batch):
        x = self.embed(batch["ids"])
        if self.places == "counted":
            x = x + self.place(torch.arange(x.shape[1], device=x.device))
        elif self.places == "from the mask":
            x = x + self.place(batch["mask"].cumsum(1) % LONGEST)
        elif self.places == "floats":
            x = x + batch["features"]
        for layer in self.layers:
            x = (
                checkpoint(layer, x, batch, use_reentrant=False)
                if self.checkpoints
                else layer(x, batch)
            )
        loss = sum(LOSSES[name](self.head, x, batch) for name in self.losses)
        rows = x.sum(-1).masked_fill(batch["mask"] == 0, 0) if self.returns_rows else loss.detach()
        return {"loss": loss, "rows": rows.detach(), "hidden": x}

    def __str__(self):
        layers = [
            (layer.kind, getattr(layer, "terms", ""), getattr(layer, "is_cross", ""))
            for layer in self.layers
        ]
        return f"{self.places} {layers} {self.losses} {self.checkpoints=} {self.returns_rows=}"


def batch_of(rng, examples, length):
    ids, mask, labels = ragged(rng, examples, length, VOCABULARY)
    labels[0, -1] = 1  # so that there is a loss, and padding sometimes has a label
    starts = torch.rand(examples, length) < 0.2
    memory_mask = torch.arange(5) < torch.randint(1, 6, (examples, 1))
    return {
        "ids": ids,
        "mask": mask,
        "labels": labels,
        "documents": starts.cumsum(1) % rng.choice([99, 99, 2]),
        "weights": torch.randn(examples).double() * (torch.rand(examples) < 0.7),
        "features": torch.randn(examples, length, WIDTH).double(),
        "memory": torch.randn(examples, 5, WIDTH).double(),
        "memory_mask": memory_mask.long(),
    }


MESHES = [{"dp": 1}] * 3 + [{"dp": 2}] * 4 + [{"dp": 3}, {"cp": 2}, {"dp": 2, "cp": 2}]


def without_hidden(model, batch):
    output = model(**batch)
    return output["loss"], {"rows": output["rows"]}


def trainer_for(model, batch, mesh, in_own_loop, options):
    """Returns a function that takes a step and gives the outputs, and one that gives the weights."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    if mesh and not in_own_loop:
        step = shardir.parallelize(
            model, batch, mesh, optimizer=optimizer, loss=without_hidden, **options
        )
        return lambda batch: {"loss": step(batch), **step.metrics}
    if mesh:
        shardir.distribute(model, mesh, **options)

    def train(batch):
        output = model(**batch)
        output["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        return output

    return train


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def run(seed):
    rng = random.Random(f"{seed} run")
    model = seeded(lambda: Drawn(seed).double(), seed)
    reference = copy.deepcopy(model)
    mesh, in_own_loop = Mesh(**rng.choice(MESHES)), rng.random() < 0.3
    mixes_examples = any(layer.kind in [*MIXING][-3:] for layer in model.layers)
    microbatches = rng.choice([None, None, None, None if mixes_examples else 2])
    shape = rng.choice([1, 2, 4, 5, 6, 8]), rng.choice([6, 8, 11, 12])
    print(f"seed {seed}: {model} on {mesh}, {shape} {in_own_loop=} {microbatches=}", flush=True)
    shapes = [shape, shape, *[(shape[0] + rng.choice([0, 1]), shape[1] + 2)] * (seed % 2)]
    batches = [seeded(lambda: batch_of(rng, *each), seed + at) for at, each in enumerate(shapes)]  # noqa: B023
    options = {"rng": "exact", "microbatches": microbatches, "device": "cpu"}
    eager = trainer_for(reference, batches[0], None, True, {})
    train = trainer_for(model, batches[0], mesh, in_own_loop, options)
    for turn, batch in enumerate(batches):
        expected = seeded(lambda: eager(batch), turn)  # noqa: B023
        for name, value in seeded(lambda: train(batch), turn).items():  # noqa: B023
            if name != "hidden" or turn == 1:  # which is read only after the update
                assert_close(whole(value), expected[name].detach(), name, rtol=1e-8, atol=1e-10)
        weights = {name: whole(value) for name, value in model.state_dict().items()}
        assert_close(weights, dict(reference.state_dict()), "weights", rtol=1e-8, atol=1e-10)


def run_packed(seed):
    with (
        mock.patch("shardir.session.packing.forms.repays_packing", return_value=True),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "every row will be computed")
        run(seed)


def test_the_fillers_of_a_cross_attention_add_nothing_to_its_keys_gradients():
    run_packed(503)


@pytest.mark.parametrize("seed", range(QUICK))
def test_a_few_models(seed):
    run_packed(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(QUICK, QUICK + LONG))
def test_many_models(seed):
    run_packed(seed)


if __name__ == "__main__":
    for each in range(int(sys.argv[1]), int(sys.argv[2])):
        run_packed(each)
