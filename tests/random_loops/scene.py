"""The objects that one run of a random program works on."""

import copy
import random
from pathlib import Path

import torch

import shardir
from tests.loops import batch, plain
from tests.random_loops.setups import SOURCES, Net


class Scene:
    """Without `is_sharded` it is plain PyTorch. Both kinds draw the same choices from `rng`."""

    def __init__(self, setup, seed, is_sharded, device, folder):
        self.setup = setup
        self.rng = random.Random(seed)
        self.is_sharded = is_sharded
        self.device = device
        self.folder = Path(folder)
        self.knob = setup.knob()
        self.draw = SOURCES[setup.source]()
        self.script = []
        """What has been done, for the message of a failure."""
        self.seen = []
        """The values that both runs must agree on, each with the length that the script had."""
        self.build(setup.placements[0])

    def build(self, placement):
        """Starts with new models and optimizers, as a new process would."""
        setup = self.setup
        trunks = (
            [setup.make_trunk()] * 2
            if setup.shares_trunk
            else [setup.make_trunk(), setup.make_trunk()]
        )
        self.models = [
            Net(trunk, self.knob.read, self.draw).to(self.device)
            for trunk in trunks[: setup.models]
        ]
        owners = [self.models] if setup.shares_optimizer else [[model] for model in self.models]
        self.optimizers = [setup.make_optimizer(models) for models in owners]
        self.handles = []
        self.saved = None
        self.aliases = [self.parameter().data]
        self.hook_calls = []
        self.steps = [self._shard(index, placement) for index in range(setup.models)]

    def _shard(self, index, placement):
        model = self.models[index]
        options = dict(device=self.device, rng="exact", **placement)
        if self.is_sharded and self.setup.is_own_loop:
            shardir.distribute(model, **options)
        elif self.is_sharded:
            example = [tensor.to(self.device) for tensor in batch(0)]
            return shardir.parallelize(
                model, example, optimizer=self.optimizer_of(index), loss=loss_of, **options
            )

    def optimizer_of(self, index):
        return self.optimizers[0 if self.setup.shares_optimizer else index]

    def index(self):
        return self.rng.randrange(len(self.models))

    def model(self):
        return self.models[self.index()]

    def parameter(self):
        name, parameter = self.rng.choice(list(self.model().named_parameters()))
        self.script.append(f"  on {name}")
        return parameter

    def factor(self):
        return self.rng.choice([0.5, 0.75, 1.25])

    def batch(self):
        rows = self.rng.choice([8] * 7 + [5])
        return [tensor.to(self.device) for tensor in batch(self.rng.randrange(1000), rows)]

    def see(self, *values):
        self.seen += [
            (len(self.script), None if value is None else plain(value)) for value in values
        ]

    def see_all(self):
        for model in self.models:
            self.see(*model.state_dict().values())
        self.see(*self.aliases, len(self.hook_calls), torch.rand(()), self.draw and self.draw())

    def save(self):
        """Uses shardir's checkpoints, unless an optimizer belongs to no one model."""
        if not self.is_sharded or self.setup.shares_optimizer:
            self.saved = copy.deepcopy(
                [each.state_dict() for each in (*self.models, *self.optimizers)]
            )
            return
        self.saved = [
            self.folder / f"{len(self.script)}.{index}" for index in range(len(self.models))
        ]
        for path, step, model, optimizer in zip(
            self.saved, self.steps, self.models, self.optimizers, strict=True
        ):
            step.save(path) if step else shardir.save(path, model, optimizer)

    def load(self, saved):
        if not isinstance(saved[0], Path):
            for each, state in zip(
                (*self.models, *self.optimizers), copy.deepcopy(saved), strict=True
            ):
                each.load_state_dict(state)
        else:
            for path, step, model, optimizer in zip(
                saved, self.steps, self.models, self.optimizers, strict=True
            ):
                step.load(path) if step else shardir.load(path, model, optimizer)
        torch.manual_seed(len(self.script))  # only shardir's checkpoints have the generator


def loss_of(model, batch):
    return model(*batch)["loss"]
