"""Llama against eager PyTorch in the simulator: meshes, text, ZeRO and low precision."""

import copy
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
import torch

import shardir
from shardir import Mesh, Program, Step
from shardir.dialects.dist.collectives import CommunicationOp
from shardir.dialects.module import steps_of
from tests.models import Weighted, Words, llama, words
from tests.parity import (
    adamw,
    assert_close,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)
from tests.zoo import text

GRID = Mesh(dp=2, tp=2)


@pytest.mark.sampled
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("mesh", "rows"), [(GRID, 4), (Mesh(dp=3), 5)], ids=str)
def test_llama_matches_eager(mesh, rows, tied):
    assert_parity(partial(llama, tied), partial(text, rows), mesh, plan="megatron")


def test_llama_matches_eager_through_text_and_the_command_line():
    eager = eager_step(partial(llama, True))
    program = shardir.export(
        eager.model, text(), GRID, optimizer=eager.optimizer, plan=eager.model.tp_plan
    )
    command = [sys.executable, "-m", "shardir.tools.opt", "--auto-parallel"]
    compiled = subprocess.run(
        command, input=str(program), capture_output=True, text=True, check=True
    ).stdout
    assert_same_steps(Step(Program.parse(compiled), state=eager.model.state_dict()), eager, text)


def test_a_layer_costs_four_all_reduces_and_nothing_else():
    def collectives(layers):
        model = llama(num_hidden_layers=layers)
        program = shardir.export(
            model, text(), Mesh(tp=2), optimizer=sgd(model), plan=model.tp_plan
        )
        (step,) = steps_of(shardir.PassManager.parse("auto-parallel").run(program).module)
        return Counter(
            op.name for op in step.walk() if isinstance(op, CommunicationOp) for _ in op.operands
        )

    assert collectives(2) - collectives(1) == {"dist.all_reduce": 4}


@pytest.mark.sampled
@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize("mesh", [Mesh(dp=3), GRID], ids=str)
def test_zero_with_clipping_and_accumulation_matches_eager(mesh, zero):
    model, batch = (
        (partial(llama, True, num_hidden_layers=1), text) if mesh == GRID else (Words, words)
    )
    options = {"plan": "megatron", "zero": zero, "clip_grad_norm": 0.2, "microbatches": 2}
    assert_parity(model, partial(batch, 7), mesh, optimizer=sgd if zero == 2 else adamw, **options)


class WithMasters:
    """The eager reference for low precision: a bf16 model, whose gradients update fp32 copies."""

    def __init__(self, model, optimizer):
        self.masters, self.model = model, copy.deepcopy(model)
        for parameter in self.model.parameters():
            parameter.data = parameter.data.bfloat16()
        self.optimizer = optimizer(model)

    def __call__(self, batch):
        loss = self.model(**batch).loss
        pairs = list(zip(self.model.parameters(), self.masters.parameters(), strict=True))
        for (_, master), gradient in zip(
            pairs, torch.autograd.grad(loss, [low for low, _ in pairs]), strict=True
        ):
            master.grad = gradient.float()
        self.optimizer.step()
        for low, master in pairs:
            low.data.copy_(master.data)
        return loss.detach()


@pytest.mark.parametrize(("zero", "master_grad"), [(1, False), (2, True), (3, False)])
def test_bf16_tracks_an_eager_model_with_masters(zero, master_grad):
    model = partial(llama, num_hidden_layers=1)
    options = {"plan": "megatron", "precision": "bf16", "zero": zero, "master_grad": master_grad}
    step, eager, start = (
        parallel_step(model, text, GRID, **options),
        WithMasters(seeded(model), sgd),
        seeded(model),
    )
    for batch in (text(), text()):
        assert_close(step(batch), eager(batch), rtol=2e-3)
    for name, weight in step.full_state_dict().items():
        update, expected = (
            w - start.state_dict()[name] for w in (weight, eager.masters.state_dict()[name])
        )
        assert (update - expected).norm() < 0.03 * expected.norm(), name


def test_updates_too_small_for_bf16_add_up_in_the_master():
    model, ones = Weighted(w=[1.0, 1.0, 1.0]), torch.ones(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-12)
    step = shardir.parallelize(
        model, ones, Mesh(dp=2), optimizer=optimizer, precision="bf16", zero=1
    )
    step(ones)
    assert step.local_state()["w"].tolist() == [1.0] * 3
    for _ in range(15):
        step(ones)
    assert (
        step.full_state_dict()["w"].tolist() == step.local_state()["w"].tolist() == [1 - 2**-8] * 3
    )


@pytest.mark.parametrize(("zero", "expected"), [(1, 2 + 12 / 4), (3, 14 / 4)])
def test_a_ranks_bytes_for_each_parameter(zero, expected):
    model = partial(llama, num_hidden_layers=1)
    step = parallel_step(
        model, text, Mesh(dp=4), adamw, plan="megatron", precision="bf16", zero=zero
    )
    step(text())
    for rank in range(4):
        storages = {
            t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
            for t in step.local_state(rank).values()
        }
        assert sum(storages.values()) / model().num_parameters() == pytest.approx(
            expected, rel=0.05
        )
