"""Turning a trainer that has just been built into a distributed one, in place."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.mesh import Mesh
from shardir.integrations.trainer.methods import OVERRIDDEN, DistributedTrainer
from shardir.integrations.trainer.models import distribute_others, materialize_attributes
from shardir.integrations.trainer.one_device import OneDevice
from shardir.integrations.trainer.preemption import Preemption
from shardir.integrations.trainer.steps import StepMeetings
from shardir.interop.private.patching import required
from shardir.interop.private.transformers_tracing import summing_experts_at_once
from shardir.interop.private.trl_tracing import unchunked_log_probabilities
from shardir.session.fallback.generators import take_rank_0s_generators
from shardir.session.meshes.search import Scope
from shardir.session.own_loop.distribution import session_of


def take_over_trainer(
    trainer: Any, mesh: Mesh | Scope, options: Mapping[str, Any], distribute: Callable[..., object]
) -> None:
    """Distributes the trainer's models, each by `distribute(model, mesh, **options)`."""
    stock = type(trainer)
    _require_overridden_names(stock)
    options = {"device": trainer.args.device, "timeout": trainer.args.ddp_timeout, **options}
    session = session_of(distribute(trainer.model, mesh, **options))
    assert session is not None
    if not isinstance(mesh, Mesh):  # the others never train, so they stay as the model starts
        mesh = session.state.mesh
        if session.state.zero_axes:
            options = {"zero": 3, **options}
    distribute_others(trainer, partial(distribute, mesh=mesh), options)
    materialize_attributes(trainer)

    world = session.world
    trainer._world = world
    trainer._one_device = OneDevice(trainer, world, mesh.size_for(AxisRole.DATA))
    trainer._steps = StepMeetings(world)
    trainer._preemption = Preemption(trainer)
    bases = DistributedTrainer, stock
    trainer.__class__ = type(stock.__name__, bases, {"__module__": stock.__module__})
    take_rank_0s_generators(world)  # some trainers seed by rank


def _require_overridden_names(stock: type) -> None:
    """Raises if a library has dropped a name that we replace, since nothing would call ours."""
    base = next(each for each in stock.__mro__ if each.__module__ == "transformers.trainer")
    for name in OVERRIDDEN:
        required(base, name)
    # These check their names on entry. Inside a trace, that error would only mean op by op.
    with unchunked_log_probabilities(), summing_experts_at_once():
        pass
