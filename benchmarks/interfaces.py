"""Our interfaces on all ranks, in the peers' form: each turns a model into a step, `batch -> loss`."""

import torch
import torch.distributed as dist

import shardir
from benchmarks import peers


def mesh_along(axis):
    return shardir.Mesh(**{axis: dist.get_world_size()})


def parallelized(model, batch, axis, optimizer=None, **options):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = optimizer or torch.optim.AdamW(trained, lr=peers.LEARNING_RATE)
    mesh = mesh_along(axis)
    return shardir.parallelize(model, batch, mesh, optimizer=optimizer, device="cpu", **options)


def distributed(model, axis, **options):
    return shardir.distribute(model, mesh_along(axis), device="cpu", **options)


def own_loop(model, axis, **options):
    return peers.training_step(distributed(model, axis, **options))
