"""The one call between building a trainer and `train()`. transformers is imported only when it is made."""

from collections.abc import Iterable
from typing import Any, TypeVar

from shardir.api.distribute import distribute, distributed
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.mesh import Mesh
from shardir.integrations.trainer.models import distribute_others, materialize_attributes
from shardir.interop.private.patching import required
from shardir.interop.private.transformers_tracing import summing_experts_at_once
from shardir.interop.private.trl_tracing import unchunked_log_probabilities
from shardir.session.fallback.generators import take_rank_0s_generators
from shardir.support.errors import ShardirError

T = TypeVar("T")

_CONFLICTS = {
    "fsdp": "use zero=3",
    "deepspeed": "use zero=",
    "parallelism_config": "give the mesh those axes",
    "torch_compile": 'use backend="inductor"',
    "auto_find_batch_size": "use memory_limit= or microbatches=",
}
"""Training arguments that would shard or compile the model too, each with what takes its place."""


def distribute_trainer(trainer: T, mesh: Mesh, **options: Any) -> T:
    """Makes a `transformers.Trainer`, or any subclass such as TRL's, train on `mesh`, and returns it.

    The run equals a one-device run whose batch is `per_device_train_batch_size` times the data-parallel size. The
    options are those of `distribute`.
    """
    own: Any = trainer
    _check(own, options)
    from shardir.integrations.preemption import Preemption
    from shardir.integrations.trainer.methods import OVERRIDDEN, DistributedTrainer
    from shardir.integrations.trainer.one_device import OneDevice
    from shardir.integrations.trainer.steps import Steps

    _require_overridden_names(type(own), OVERRIDDEN)
    options = {"device": own.args.device, "timeout": own.args.ddp_timeout, **options}
    found = distributed(distribute(own.model, mesh, **options))
    assert found is not None
    distribute_others(own, mesh, options)
    materialize_attributes(own)
    world = own._world = found.sharded.world
    own._one_device = OneDevice(own, world, mesh.size_for(AxisRole.DATA))
    own._steps = Steps(world)
    own._preemption = Preemption(own)
    own.__class__ = type(
        type(own).__name__, (DistributedTrainer, type(own)), {"__module__": type(own).__module__}
    )
    take_rank_0s_generators(world)  # some trainers seed by rank
    return trainer


def _check(trainer: Any, options: dict[str, Any]) -> None:
    if not any(base.__module__ == "transformers.trainer" for base in type(trainer).__mro__):
        raise ShardirError(f"expected a transformers.Trainer, but got a {type(trainer).__name__}")
    plugins = {
        "fsdp": trainer.is_fsdp_enabled,
        "deepspeed": trainer.is_deepspeed_enabled,
    }  # by `accelerate launch`
    for name, advice in _CONFLICTS.items():
        if getattr(trainer.args, name, None) or plugins.get(name):
            raise ShardirError(
                f"the trainer has {name} set, which conflicts with shardir; leave it out, and {advice}"
            )
    if trainer.model_init is not None:
        raise ShardirError(
            "the trainer has a model_init, which would replace the distributed model; pass model="
        )
    if getattr(trainer.args, "use_vllm", False):
        raise ShardirError(
            "the trainer has use_vllm set, but vLLM cannot read sharded weights; leave it out"
        )
    if options.get("local"):
        raise ShardirError(
            "distribute_trainer has no local=True: the trainer's loader gives each rank the global batch"
        )


def _require_overridden_names(stock: type, names: Iterable[str]) -> None:
    """Raises if a library has dropped a name that shardir replaces. An override that nothing calls is silent."""
    base = next(each for each in stock.__mro__ if each.__module__ == "transformers.trainer")
    for name in names:
        required(base, name)
    with (
        unchunked_log_probabilities(),
        summing_experts_at_once(),
    ):  # a trace that failed would run op by op
        pass
