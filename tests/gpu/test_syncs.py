"""How often a step makes the host wait for the GPU."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import shardir
from shardir import Mesh
from tests.experts import Routed, routed
from tests.gpu.kernel_checks import assert_trains_as_eager
from tests.gpu.test_attention_kernels import language_model, padded, tokens
from tests.parity import adamw, assert_same_steps, call, eager_step, parallel_step, seeded
from tests.zoo import ZOO

pytestmark = [pytest.mark.gpu, pytest.mark.emulated_gpu]

BATCHES = {
    "no mask": tokens,
    "padding": lambda: padded((0, 12), (0, 5), (3, 10), (0, 11)),
    "documents": lambda: tokens(
        position_ids=torch.arange(12) % torch.tensor([[5], [9], [12], [7]])
    ),
}


def parallelized(make_model, batch, mesh, **options):
    return parallel_step(make_model, lambda: batch, mesh, adamw, device="cuda", **options)


def distributed(make_model, batch, mesh, **options):
    model = shardir.distribute(seeded(make_model), mesh, device="cuda", **options)
    optimizer = adamw(model)

    def step(batch):
        output = call(model, batch)
        getattr(output, "loss", output).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.fixture
def syncs_of(counting_syncs):
    def measure(step, batch):
        """In a step after the compile. The simulator's checks for races are left out: real ranks make none."""
        step(batch)
        with counting_syncs() as syncs:
            step(batch)
        return Counter(
            {
                (what, line): count
                for (what, line), count in syncs.items()
                if "simulated_comm" not in line
            }
        )

    return measure


@pytest.mark.parametrize("entry", [parallelized, distributed])
@pytest.mark.parametrize("kind", BATCHES)
def test_a_batch_on_the_cpu_costs_none_and_one_on_the_gpu_one(kind, entry, syncs_of):
    batch = BATCHES[kind]()
    step = entry(language_model(window=4), batch, Mesh(dp=2), precision="bf16")
    assert not syncs_of(step, batch)
    assert syncs_of(step, tree_map(torch.Tensor.cuda, batch)).total() == 1


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (Mesh(pp=2), {"microbatches": 2, "precision": "bf16"}),
        (
            Mesh(dp=1),
            {
                "microbatches": 3,
                "recompute": ["model.layers.*"],
                "dynamic": True,
                "precision": "bf16",
            },
        ),
        (Mesh(tp=2), {"plan": "megatron", "sequence_parallel": True}),
        (Mesh(cp=2), {"context_parallel": "ring", "precision": "bf16"}),
        (Mesh(cp=2), {"context_parallel": "ulysses", "microbatches": 2, "precision": "bf16"}),
    ],
    ids=["pp", "microbatches", "tp in fp32", "ring", "ulysses"],
)
@pytest.mark.parametrize("kind", [pytest.param("padding", marks=pytest.mark.slow), "documents"])
def test_masks_from_the_cpu_cost_none_on_other_meshes(kind, mesh, options, syncs_of):
    batch = BATCHES[kind]()
    assert not syncs_of(parallelized(language_model(), batch, mesh, **options), batch)


def test_the_gpu_never_reads_the_users_own_memory(monkeypatch):
    """A queued copy would see what the user writes there after the call."""

    def to(tensor, *arguments, original=torch.Tensor.to, **options):
        if options.get("non_blocking") and tensor.is_cpu:
            sources.append(tensor)
        return original(tensor, *arguments, **options)

    batch, sources = BATCHES["padding"](), []
    step = parallelized(language_model(), batch, Mesh(dp=1))
    monkeypatch.setattr(torch.Tensor, "to", to)
    step(batch)
    memory = [
        {x.untyped_storage().data_ptr() for x in tensors} for tensors in (sources, batch.values())
    ]
    assert len(sources) >= len(batch) and set.isdisjoint(*memory)


class TwoRoutes(Routed):
    def forward(self, x, choices):
        for index, layer in enumerate(self.layers):
            x = x + layer(x, choices.roll(index, 1))[0]
        return x.square().mean()


@pytest.mark.parametrize("entry", [parallelized, pytest.param(distributed, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("axis", "precision", "each"),
    [("ep", "bf16", 1), ("ep", None, 1), ("dp", "bf16", 0), ("dp", None, 1)],
)
def test_a_layer_of_experts_costs_one_at_most(axis, precision, each, entry, syncs_of):
    batch = seeded(routed())
    step = entry(TwoRoutes, batch, Mesh(**{axis: 2}), precision=precision)
    assert syncs_of(step, batch).total() == each * 2 * 2  # for two layers on two ranks


def checkpointed():
    model = ZOO["mixtral"][0]()
    model.config.use_cache = False
    for layer in model.model.layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return model


@pytest.mark.parametrize(
    ("make_model", "make_batch", "options"),
    [(TwoRoutes, routed(), {"recompute": ["layers.*"]}), (checkpointed, ZOO["mixtral"][1], {})],
    ids=["recompute", "checkpoint"],
)
def test_a_recomputed_layer_of_experts_keeps_its_route(make_model, make_batch, options, syncs_of):
    batch = seeded(make_batch)
    step = parallel_step(make_model, lambda: batch, Mesh(ep=2), device="cuda", **options)
    assert_same_steps(step, eager_step(make_model), lambda: batch, turns=[0])
    assert syncs_of(step, batch).total() == 2 * 2


@pytest.mark.parametrize("card", [(8, 0), (9, 0)], ids=["A100", "H100"])
def test_experts_use_the_grouped_kernel_where_the_card_has_it(card, syncs_of, monkeypatch):
    """On other cards, torch's stand-in for it would wait at each product."""

    def grouped_mm(*arguments, **options):
        calls.append(arguments)
        return torch.nn.functional.grouped_mm(*arguments, **options)

    batch, calls = seeded(routed(choices=[0, 1, 4])), []
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: card)
    monkeypatch.setattr("shardir.backend.kernels.experts.grouped_mm", grouped_mm)
    step = parallel_step(TwoRoutes, lambda: batch, Mesh(ep=2), device="cuda", precision="bf16")
    assert_trains_as_eager(step, eager_step(TwoRoutes), batch)
    assert syncs_of(step, batch).total() == 2 * 2 and bool(calls) == (card == (9, 0))
