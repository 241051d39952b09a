"""Offloading on a GPU: the memory that it saves, and copies that run beside the step."""

import gc
from functools import partial

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh
from shardir.backend import host_link
from shardir.interop.host_tensor import HostTensor, on_device, to_host
from shardir.passes.cost import estimate
from shardir.passes.unfolding import unfold_stacks
from shardir.session.own_loop.distribution import session_of
from tests.launcher import on_ranks
from tests.loops import plain
from tests.parity import adamw, assert_close, assert_same_steps, eager_step, parallel_step, seeded

pytestmark = pytest.mark.gpu

WIDTH, DEPTH = 256, 24


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
            for _ in range(DEPTH)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x) / 4
        return x.square().mean()


class Broken(Deep):
    """Has graph breaks, and a weight that only its Python reads."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.eye(WIDTH))

    def forward(self, x):
        return super().forward(x @ self.mix / x.max().item())


def rows(count=16):
    return torch.randn(count, WIDTH)


WEIGHTS = 4 * DEPTH * 2 * WIDTH * (WIDTH + 1)
LIMIT = 4 * WEIGHTS // 3
"""A third of the weights, their gradients and Adam's two moments."""


def in_use():
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize("large_bytes", [0, 1 << 40], ids=["folded", "flat"])
@pytest.mark.parametrize("limit", [LIMIT, LIMIT // 4], ids=["a third", "a twelfth"])
def test_a_model_trains_within_a_limit_that_its_state_exceeds(limit, large_bytes, monkeypatch):
    monkeypatch.setattr(unfold_stacks, "LARGE_BYTES", large_bytes)
    before = in_use()
    step = parallel_step(Deep, rows, Mesh(dp=1), adamw, memory_limit=limit, device="cuda")
    eager = eager_step(Deep, adamw)
    for turn in range(3):
        batch = seeded(rows, turn)
        assert_close(step(batch), eager(batch))
    peak = torch.cuda.max_memory_allocated() - before
    assert peak <= limit
    assert peak == pytest.approx(estimate(step.program.module).peak_bytes, rel=0.05)
    assert_close(dict(step.full_state_dict()), dict(eager.full_state_dict()))
    assert ("weights" in str(step.report())) == (limit < WEIGHTS)


@pytest.mark.parametrize(
    "make_optimizer",
    [adamw, lambda m: torch.optim.NAdam(m.parameters(), eps=1e-4)],
    ids=["adamw", "nadam"],
)
@pytest.mark.parametrize(
    "limit",
    [LIMIT // 2, pytest.param(2 * WEIGHTS, marks=pytest.mark.slow)],
    ids=["all state", "the optimizer's"],
)
def test_an_own_loop_stays_within_the_limit(make_optimizer, limit):
    before = in_use()
    model = seeded(Deep)
    optimizer, eager = make_optimizer(model), eager_step(Deep, make_optimizer, clip_grad_norm=0.1)
    shardir.distribute(model, Mesh(dp=1), memory_limit=limit, device="cuda")
    for turn in range(3):
        batch = seeded(rows, turn)
        (loss := model(batch.cuda())).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        assert_close(loss.detach().cpu(), eager(batch))
    assert torch.cuda.max_memory_allocated() - before <= limit
    for ours, theirs in zip(model.parameters(), eager.model.parameters(), strict=True):
        assert_close(ours.detach().cpu(), theirs.detach())


def train_broken(model, optimizer, counts):
    eager = eager_step(Broken, adamw)
    for turn, count in enumerate(counts):
        batch = seeded(partial(rows, count), turn)
        (loss := model(batch.cuda())).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_close(loss.detach().cpu(), eager(batch))
    return eager


@pytest.mark.slow
@pytest.mark.parametrize(
    ("share", "counts", "offloaded"),
    [
        (5, (16, 16), ()),
        (2, (16, 16), ("optimizer",)),
        (0.7, (16, 16), ("optimizer", "weights")),
        (4.3, (16, 256, 256), ("optimizer",)),
        (1.3, (256, 256), ("optimizer", "weights")),
    ],
    ids=["nothing", "optimizer", "weights", "for a later batch", "during the first call"],
)
def test_with_graph_breaks_a_limit_offloads_what_it_must(share, counts, offloaded):
    limit = int(share * WEIGHTS)
    before = in_use()
    model = shardir.distribute(seeded(Broken), Mesh(dp=1), memory_limit=limit, device="cuda")
    eager = train_broken(model, adamw(model), counts)
    assert torch.cuda.max_memory_allocated() - before <= limit
    assert session_of(model).state.offloaded == offloaded
    assert_close(*(list(map(plain, each.parameters())) for each in (model, eager.model)))


@pytest.mark.slow
def test_a_batch_that_graph_breaks_refuse_leaves_the_state_on_the_device():
    model = shardir.distribute(seeded(Broken), Mesh(dp=1), memory_limit=5 * WEIGHTS, device="cuda")
    with pytest.raises(shardir.ShardirError, match="memory_limit"):
        model(rows(1 << 14).cuda())
    train_broken(model, adamw(model), [16])
    assert not session_of(model).state.offloaded


def offloads_while_it_trains(rank, path):
    def distributed(limit):
        model = shardir.distribute(seeded(Broken), Mesh(dp=2), memory_limit=limit)
        return model, adamw(model)

    model, optimizer = distributed(int(2.2 * WEIGHTS))
    eager = train_broken(model, optimizer, (16, 512))
    assert session_of(model).state.offloaded == ("optimizer",)
    shardir.save(path, model, optimizer)
    model, optimizer = distributed(WEIGHTS // 2)
    shardir.load(path, model, optimizer)
    batch = seeded(rows)
    model(batch.cuda()).backward()
    optimizer.step()
    eager(batch)
    assert "weights" in session_of(model).state.offloaded
    assert_close(*(list(map(plain, each.parameters())) for each in (model, eager.model)))


@pytest.mark.slow
@pytest.mark.emulated_gpu
def test_with_graph_breaks_all_processes_offload_together(tmp_path):
    on_ranks(offloads_while_it_trains, str(tmp_path))


@pytest.mark.slow
@pytest.mark.emulated_gpu
def test_with_graph_breaks_a_worker_offloads_too(tmp_path, two_workers):
    offloads_while_it_trains(0, tmp_path)


@pytest.mark.parametrize("calls", [1, 2])
def test_the_limit_of_an_own_loop_covers_the_update_of_its_largest_weight(calls):
    def distributed(limit):
        layers = (nn.Linear(128, 128) for _ in range(8))
        model = nn.Sequential(nn.Embedding(2000, 128), *layers)
        return shardir.distribute(model, Mesh(dp=1), memory_limit=limit, device="cuda")

    ids = torch.randint(1000, (4, 3), device="cuda")
    with pytest.raises(shardir.ShardirError, match="no plan fits"):
        distributed(3_200_000)(ids)
    before = in_use()
    model = distributed(4_400_000)
    optimizer = adamw(model)
    for _ in range(3):
        sum(model(ids).square().mean() for _ in range(calls)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert torch.cuda.max_memory_allocated() - before <= 4_400_000


def test_activations_go_to_the_host_when_nothing_else_is_enough():
    many = partial(rows, 2048)
    borders = DEPTH * 2048 * WIDTH * 4  # which recomputing each layer would still keep
    before = in_use()
    step = parallel_step(Deep, many, Mesh(dp=1), memory_limit=borders * 3 // 4, device="cuda")
    assert_same_steps(step, eager_step(Deep), many, range(1))
    assert torch.cuda.max_memory_allocated() - before <= borders * 3 // 4
    assert "activations, in up to" in str(step.report())


@pytest.mark.emulated_gpu
def test_a_copy_that_is_read_before_its_wait_would_be_noticed(monkeypatch):
    def never_waits(target, source, device, way, after=None):
        return start(target, source, device, way, after)[0], lambda result: [result]

    start = host_link._start
    monkeypatch.setattr(host_link, "_start", never_waits)
    step = parallel_step(Deep, rows, Mesh(dp=1), offload=["weights"], device="cuda")
    assert step(rows()).isnan()
    torch.cuda.synchronize()


def test_a_host_tensor_acts_as_the_tensor_that_it_stands_for():
    usual = [torch.randn(4, 6, device="cuda") for _ in range(2)]
    resting = list(map(to_host, usual))
    for tensors in (usual, resting):
        tensors[0][1:, ::2].mul_(3).add_(tensors[1][:3, :3])
        torch._foreach_add_(tensors, [tensor.clone() for tensor in tensors[::-1]], alpha=2)
        tensors[1].T[2].copy_(torch.arange(4))
        torch.mul(tensors[0], 2, out=tensors[0])
    assert all(isinstance(each, HostTensor) for each in (*resting, torch.zeros_like(resting[0])))
    assert_close(list(map(on_device, resting)), usual)
    assert_close(torch._foreach_norm(resting), torch._foreach_norm(usual))
