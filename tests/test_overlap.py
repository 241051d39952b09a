"""What `overlap` makes of a whole training step. The parity tests check that the answer stays."""

import functools

import pytest
import torch

import shardir
from shardir.backend.compile import compile_rank
from shardir.backend.env import Env
from shardir.comm.simulation.simulator import Simulator
from shardir.dialects.dist.collectives import (
    AllGatherOp,
    AllReduceOp,
    CommunicationOp,
    ReduceScatterOp,
)
from shardir.dialects.module import body_ops
from shardir.passes.cost import estimate

LAYERS, WIDTH = 16, 64
WEIGHT = 4 * WIDTH * WIDTH
MESH = shardir.Mesh(dp=2)


def make_model():
    layers = (
        layer for _ in range(LAYERS) for layer in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())
    )
    return torch.nn.Sequential(*layers)


def options(model):
    return {
        "optimizer": torch.optim.SGD(model.parameters()),
        "loss": lambda m, x: m(x).square().mean(),
        "plan": {},
    }


@functools.cache
def exported(zero):
    model = make_model()
    return shardir.export(model, torch.ones(4, WIDTH), MESH, zero=zero, **options(model))


def compiled(zero, pipeline="auto-parallel"):
    program = exported(zero).clone()
    shardir.PassManager.parse(pipeline).run(program)
    return program


def count(program, kind):
    return sum(isinstance(op, kind) for op in body_ops(program.module))


def test_gradients_and_the_loss_share_one_bucket_which_the_matmuls_write():
    program = compiled(0)
    assert count(program, CommunicationOp) == count(program, AllReduceOp) == 1
    graph = compile_rank(
        program.module, 0, Env(torch.device("cpu"), comm=Simulator(MESH).comm(0))
    ).graph
    assert sum(node.target is torch.mm and "out" in node.kwargs for node in graph.nodes) == LAYERS


def test_a_kept_loss_does_not_keep_its_bucket():
    model = make_model()
    step = shardir.parallelize(
        model, batch := torch.ones(4, WIDTH), MESH, device="cpu", **options(model)
    )
    assert step(batch).untyped_storage().nbytes() == 4


@pytest.mark.parametrize("zero", [1, 3])
def test_zero_is_bucketed_and_a_second_run_changes_nothing(zero):
    program = compiled(zero)
    assert count(program, ReduceScatterOp) < LAYERS * 2 // 3
    assert count(program, AllGatherOp) < LAYERS * 4 // 3
    assert str(compiled(zero, "auto-parallel,overlap")) == str(program)


def test_zero_3_holds_few_whole_weights_and_fewer_under_a_limit():
    free = estimate(compiled(3).module)
    assert free.peak_bytes == pytest.approx(
        385_560, rel=0.01
    )  # measured on two gloo ranks, with the buckets' buffers
    assert free.memory["gathered"] <= LAYERS * WEIGHT // 4
    limit = free.peak_bytes - 2 * WEIGHT
    assert (
        estimate(compiled(3, f"auto-parallel{{memory_limit={limit}}}").module).peak_bytes <= limit
    )
