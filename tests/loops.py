"""One training loop, run twice: in eager PyTorch, and with a compiled step."""

import warnings

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import shardir
from shardir import Mesh
from tests.parity import assert_close

PLAN = {"up": "colwise", "down": "rowwise"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(6, 10), nn.LayerNorm(10), nn.Linear(10, 3)
        self.temperature = 2.0
        self.register_buffer("gain", torch.ones(()))
        self.register_buffer("shift", torch.zeros(3), persistent=False)

    def forward(self, x, y):
        logits = (
            self.down(self.norm(self.up(x)).tanh()) * self.gain / self.temperature
            + self.shift.exp()
        )
        return nn.functional.cross_entropy(logits, y)


def batch(turn, rows=8):
    generator = torch.Generator().manual_seed(turn)
    return torch.randn(rows, 6, generator=generator), torch.randint(3, (rows,), generator=generator)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3)


class EagerStep:
    """What `parallelize` promises to equal."""

    def __init__(self, model, optimizer, loss=None):
        self.model, self.optimizer, self.loss = (
            model,
            optimizer,
            loss or (lambda model, batch: model(*batch)),
        )

    def __call__(self, batch):
        self.model.zero_grad()
        device = next(self.model.parameters()).device
        loss = self.loss(
            self.model, tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)
        )
        loss.backward()
        self.optimizer.step()
        return loss.detach()


class Run:
    """What a loop gets. It calls `start` once it has set things up, and `see` with whatever else must match."""

    def __init__(self, model, mesh=None, **options):
        self.model, self.optimizer, self.step = model, None, None
        self.mesh, self.options, self.seen, self.turn = mesh, options, [], 0

    def start(self, optimizer=None, loss=None, example=None):
        self.optimizer = optimizer or adam(self.model)
        if self.mesh is None:
            self.step = EagerStep(self.model, self.optimizer, loss)
        else:
            keywords = {"optimizer": self.optimizer, "loss": loss, "rng": "exact", **self.options}
            self.step = shardir.parallelize(self.model, example or batch(0), self.mesh, **keywords)

    def train(self, steps=1, make_batch=batch):
        for _ in range(steps):
            self.turn += 1
            torch.manual_seed(self.turn)
            self.see(self.step(make_batch(self.turn)))

    def see(self, *values):
        self.seen += [plain(value) for value in values]


def plain(value):
    return (
        value.full_tensor()
        if hasattr(value, "full_tensor")
        else torch.as_tensor(value).detach().clone()
    ).cpu()


def compare(loop, make_model=Net, mesh=None, **options):
    """Returns the compiled run, which must have given eager's values and no warning."""
    mesh = mesh or Mesh(dp=2, tp=2)
    if make_model is Net and mesh.has("tp"):
        options = {"plan": PLAN, **options}
    runs = []
    for where in (None, mesh):
        torch.manual_seed(0)
        runs.append(run := Run(make_model(), where, **options))
        with warnings.catch_warnings():
            warnings.simplefilter("error", shardir.ShardirWarning)
            loop(run)
        run.see(*run.model.state_dict().values())
    eager, compiled = runs
    assert len(compiled.seen) == len(eager.seen)
    for index, (actual, expected) in enumerate(zip(compiled.seen, eager.seen, strict=True)):
        assert_close(actual, expected, f"value {index} of {len(eager.seen)}")
    return compiled
