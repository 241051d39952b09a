"""The one call between building a trainer and `train()`."""

from typing import Any, TypeVar

from shardir.api.distribute import distribute
from shardir.dialects.dist.mesh import Mesh
from shardir.session.meshes.search import Scope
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


def distribute_trainer(trainer: T, mesh: Mesh | None = None, **options: Any) -> T:
    """Makes a `transformers.Trainer`, or any subclass such as TRL's, train on `mesh`.

    The run equals a one-device run whose batch is `per_device_train_batch_size` times the
    data-parallel size. The options are those of `distribute`. Returns the trainer.

    Without a mesh, the data-parallel size is the number of processes. The first step then chooses
    how they divide into `dp` and `ep`, and the ZeRO stage.
    """
    _check(trainer, options)
    # Only now, since it imports transformers, which is optional.
    from shardir.integrations.trainer.takeover import take_over_trainer

    take_over_trainer(trainer, mesh or Scope(max_pp=1, only_data_ranks=True), options, distribute)
    return trainer


def _check(trainer: Any, options: dict[str, Any]) -> None:
    if not any(base.__module__ == "transformers.trainer" for base in type(trainer).__mro__):
        raise ShardirError(f"expected a transformers.Trainer, but got a {type(trainer).__name__}")
    # `accelerate launch` can turn these on without any training argument.
    plugins = {"fsdp": trainer.is_fsdp_enabled, "deepspeed": trainer.is_deepspeed_enabled}
    for name, advice in _CONFLICTS.items():
        if getattr(trainer.args, name, None) or plugins.get(name):
            raise ShardirError(
                f"the trainer has {name} set, which conflicts with shardir; "
                f"leave it out, and {advice}"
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
            "distribute_trainer has no local=True: the trainer's loader gives each rank the "
            "global batch"
        )
