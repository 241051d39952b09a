"""A model from `distribute` with a plain loop around it, behind the interface of a `Step`."""

from contextlib import nullcontext

import torch

import shardir
from shardir.checkpoint.live import LiveHooks
from shardir.session.own_loop.distribution import session_of
from tests.parity import seeded


class OwnLoop:
    def __init__(
        self, make_model, mesh, optimizer, *, lazy, clip_grad_norm, skip_nonfinite, **options
    ):
        assert not skip_nonfinite
        with shardir.lazy_init() if lazy else nullcontext():
            self.model = seeded(make_model)
        self.optimizer, self.clip, self.grad_norm, self.program = (
            optimizer(self.model),
            clip_grad_norm,
            None,
            None,
        )
        self.session = session_of(shardir.distribute(self.model, mesh, **options))
        self.scaler = torch.amp.GradScaler(
            options["device"], enabled=options["precision"] == "fp16"
        )

    def __call__(self, batch):
        self.model.train().zero_grad()
        self.scaler.scale(loss := self.model(**batch)).backward()
        self.program = self.program or shardir.Program(
            next(reversed(self.session.programs._programs.values())).module
        )
        self.scaler.unscale_(self.optimizer)
        trained = [
            parameter for group in self.optimizer.param_groups for parameter in group["params"]
        ]
        self.grad_norm = self.clip and torch.nn.utils.clip_grad_norm_(trained, self.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.detach()

    @torch.no_grad()
    def evaluate(self, ids):
        return _whole(self.model.eval()(ids))

    def save(self, path, **options):
        return shardir.save(path, self.model, self.optimizer, **options)

    def load(self, path):
        return shardir.load(path, self.model, self.optimizer)

    def full_state_dict(self):
        """In the dtype that is stored, as `Step.full_state_dict` gives them."""
        dtypes = {
            name: weight.best.dtype
            for weight in self.session.state.weights
            for name in weight.names
        }
        return {
            name: _whole(tensor).to(dtypes[name])
            for name, tensor in self.model.state_dict().items()
        }

    def local_state(self, rank):
        hooks = LiveHooks(self.session.live, [self.optimizer])
        return hooks.before_save(self.session.state, {}).shards[rank]


def _whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
