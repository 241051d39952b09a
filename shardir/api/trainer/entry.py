"""The one call between building a trainer and `train()`. transformers is imported only when it is made."""

from typing import Any, TypeVar

import torch

from shardir.api.distribute import distribute, distributed
from shardir.api.own_loop.generators import rank_0s_generators
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.mesh import Mesh
from shardir.errors import ShardirError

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
    from shardir.api.trainer.methods import DistributedTrainer
    from shardir.api.trainer.one_device import OneDevice

    options = {"device": own.args.device, "timeout": own.args.ddp_timeout, **options}
    found = distributed(distribute(own.model, mesh, **options))
    assert found is not None
    if isinstance(reference := getattr(own, "ref_model", None), torch.nn.Module):
        distribute(reference, mesh, **options)
    world = own._world = found.sharded.world
    own._one_device = OneDevice(own, world, mesh.size_for(AxisRole.DATA))
    own.__class__ = type(type(own).__name__, (DistributedTrainer, type(own)), {"__module__": type(own).__module__})
    with world.in_step("distribute_trainer"), rank_0s_generators(world, keep=True):  # some trainers seed by rank
        return trainer


def _check(trainer: Any, options: dict[str, Any]) -> None:
    if not any(base.__module__ == "transformers.trainer" for base in type(trainer).__mro__):
        raise ShardirError(f"expected a transformers.Trainer, but got a {type(trainer).__name__}")
    plugins = {"fsdp": trainer.is_fsdp_enabled, "deepspeed": trainer.is_deepspeed_enabled}  # by `accelerate launch`
    for name, advice in _CONFLICTS.items():
        if getattr(trainer.args, name, None) or plugins.get(name):
            raise ShardirError(f"the trainer has {name} set, which conflicts with shardir; leave it out, and {advice}")
    if trainer.model_init is not None:
        raise ShardirError("the trainer has a model_init, which would replace the distributed model; pass model=")
    if getattr(trainer.args, "use_vllm", False):
        raise ShardirError("the trainer has use_vllm set, but vLLM cannot read sharded weights; leave it out")
    if options.get("local"):
        raise ShardirError(
            "distribute_trainer has no local=True: the trainer's loader gives each rank the global batch"
        )
