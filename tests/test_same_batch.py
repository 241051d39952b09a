"""Real ranks prove at every call that they have the same batch."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import shardir
from shardir import Mesh, ShardirError
from shardir.comm.in_step.checksums import Checksum, has_own_bits
from shardir.comm.world import connect
from tests.launcher import on_ranks
from tests.parity import assert_close, assert_same_steps, eager_step, parallel_step, seeded, sgd

DP = Mesh(dp=2)
TP = Mesh(tp=2)
DIFFERS = r"batch.* differs between rank 0 and rank 1; .*add local=True"


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 6), nn.Linear(6, 4))

    def forward(self, x):
        return super().forward(x).square().mean()


class Untraceable(Net):
    def forward(self, record):
        loss = super().forward(record.x)
        return loss if loss > 0 else -loss


def rows():
    return torch.randn(4, 4)


def refused(text=DIFFERS):
    return pytest.raises(ShardirError, match=text)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex64], ids=str
)
@pytest.mark.parametrize("columns", [6, 8191])
def test_a_checksum_sees_values_and_order_but_not_strides(dtype, columns):
    x = seeded(lambda: torch.randn(8, columns)).mul(3).round().to(dtype)
    one_changed = x.clone()
    one_changed[3, 2] = not x[3, 2]
    others = [one_changed, x[[2, 1, 0, *range(3, 8)]], x.flip(1), x.view(-1), x.roll(1)]
    assert len({Checksum(each).value for each in [x, *others]}) == 1 + len(others)
    assert Checksum(x.T.contiguous().T).value == Checksum(x).value


def test_a_checksum_takes_any_ordinary_tensor():
    x = seeded(rows)
    tensors = [
        x,
        -x,
        x[0, 0],
        x[:1, 1],
        x[:0],
        x.to_sparse(),
        (2 * x).to_sparse(),
        x[0].expand(4, 4),
        nn.Parameter(x + 1),
    ]
    assert all(map(has_own_bits, tensors))
    assert len({Checksum(each).value for each in tensors}) == len(tensors)


def a_loader_that_one_rank_has_peeked_at(rank, folder):
    step = parallel_step(Net, rows, TP, plan="megatron")
    eager = eager_step(Net)
    loader = DataLoader(torch.randn(12, 4), batch_size=4, shuffle=True)
    for batch in loader:
        assert_close(step(batch), eager(batch))
    if rank == 0:
        next(iter(loader))
    batch = next(iter(loader))
    for call in (step, step.evaluate):
        with refused():
            call(batch)
    with refused("ranks with the same dp coordinate must pass the same rows"):
        step(batch, local=True)
    assert_same_steps(step, eager, rows)  # nothing has changed
    step.save(folder)


def a_sampler_that_was_left_in(rank):
    data = seeded(lambda: torch.randn(8, 4))
    own = next(
        iter(
            DataLoader(data, batch_size=4, sampler=DistributedSampler(data, 2, rank, shuffle=False))
        )
    )
    for kind, wrap in [
        (Net, lambda x: x),
        (Untraceable, lambda x: SimpleNamespace(x=x, rank=rank)),
    ]:
        model = shardir.distribute(seeded(kind), DP)
        for grad_mode in (torch.enable_grad, torch.no_grad):
            with refused(), grad_mode():
                model(wrap(own))
        assert_close(model(wrap(data)), seeded(kind)(wrap(data)))
    step = shardir.Step(
        shardir.export(model := seeded(Net), own, DP, optimizer=sgd(model)),
        state=model.state_dict(),
    )
    with refused():
        step(own)
    assert_close(step(own[:2], local=True), seeded(Net)(data[[0, 2, 1, 3]]))


def a_value_that_has_been_used(rank, folder):
    step = parallel_step(Net, rows, DP)
    step.save(folder)
    step._session.world.expect_equal("the head", torch.tensor([rank, 1 - rank]), "seed it alike")
    with refused("the head differs between rank 0 and rank 1; seed it alike"):
        step.save(folder)
    for call in (lambda: step.save(folder), step.full_state_dict, lambda: step(seeded(rows))):
        with refused("the state is wrong, since the head differs .*; load a checkpoint"):
            call()
    step.load(folder)
    assert_same_steps(step, eager_step(Net), rows)


def all_of_those(rank, folder):
    a_loader_that_one_rank_has_peeked_at(rank, folder)
    a_value_that_has_been_used(rank, folder)
    a_sampler_that_was_left_in(rank)


def test_ranks_with_different_values_all_raise(tmp_path):
    on_ranks(all_of_those, tmp_path)


def in_teams(rank):
    world = connect(Mesh(dp=2, tp=2), "cpu")

    def call(value):
        with world.in_step(
            "call", lambda: world.expect_equal("x", value, "", team=rank // 2) or {}
        ):
            pass

    call(rank // 2)
    with refused("x differs between rank 2 and rank 3"):
        call(rank == 3)
    call(0)


def test_only_ranks_of_one_team_are_compared():
    on_ranks(in_teams, count=4)
