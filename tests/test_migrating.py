"""A loop that was written for DDP works with only the wrapper replaced, and what cannot work is refused."""

import copy
import io
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import shardir
from shardir import Mesh, ShardirError
from tests.launcher import on_ranks
from tests.loops import PLAN, adam, batch, plain
from tests.models import llama
from tests.parity import assert_close, seeded
from tests.zoo import text


class Net(nn.Module):
    def __init__(self, norm=nn.Identity, reads=False):
        super().__init__()
        self.up = nn.Linear(6, 10)
        self.norm = norm(10)
        self.down = nn.Linear(10, 3)
        self.scale = nn.Parameter(torch.zeros(()))
        self.reads = reads

    def forward(self, x, y=None):
        if self.reads and x.sum().item() > 1e6:
            x = x * 2
        logits = self.down(self.norm(self.up(x)).tanh())
        return (
            (logits, self.scale.exp())
            if y is None
            else (functional.cross_entropy(logits, y), logits)
        )


def own_part(tensors, counts, position, device="cpu"):
    return [tensor.split(counts)[position].to(device) for tensor in tensors]


def weights(model):
    return {name: plain(value) for name, value in model.state_dict().items()}


def ddp_loop(model, take):
    """Accumulates under `no_sync`, with a loss on the rank's own targets. `take` gives its rows of a batch."""
    optimizer = adam(model)
    for turn in range(4):
        x, y = take(batch(turn))
        with getattr(model, "no_sync", nullcontext)() if turn % 2 == 0 else nullcontext():
            logits, scale = model(x)
            logits /= 2
            (functional.cross_entropy(logits * scale, y) / 2).backward()
        if turn % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()


def trains_as_one_device(position, mesh, counts, make_model=Net, device="cpu", **options):
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(seeded(make_model))
    model = shardir.distribute(synced, mesh, local=True, device=device, **options)
    eager = seeded(make_model).to(device)  # "cuda" now means this rank's GPU
    ddp_loop(eager, lambda tensors: [tensor.to(device) for tensor in tensors])
    ddp_loop(model, lambda tensors: own_part(tensors, counts, position, device))
    assert_close(weights(model.module), weights(eager))
    return model


def chained_models(rank):
    """One model's own rows go into another, and into a submodule."""
    found = []
    for is_split in (False, True):
        models = [seeded(lambda: nn.Linear(6, 6)), seeded(Net)]
        first, second = (
            (shardir.distribute(each, Mesh(dp=2), local=True) for each in models)
            if is_split
            else models
        )
        x, y = own_part(batch(0), [5, 3], rank) if is_split else batch(0)
        hidden = first(x)
        (second(hidden, y)[0] + second.up(hidden).square().mean()).backward()
        found.append([plain(first.weight.grad), plain(second.up.weight.grad)])
    assert_close(*found)


def small():
    return seeded(lambda: llama(num_hidden_layers=1))


def generation(rank):
    model = shardir.distribute(small(), Mesh(dp=2), local=True)
    settings = dict(
        max_new_tokens=3, min_new_tokens=3, pad_token_id=0, num_beams=2, num_return_sequences=2
    )
    for rows, length in [(2 - rank, 5), (2, 5 - rank)]:
        ids = seeded(lambda rows=rows, length=length: text(rows, length), rank)["input_ids"]
        own = dict(attention_mask=torch.ones_like(ids), **settings)
        assert torch.equal(model.module.generate(ids, **own), small().generate(ids, **own))


def padded_lengths_and_a_cache(rank):
    model = shardir.distribute(small(), Mesh(dp=2), local=True)
    ids = seeded(lambda: text(2, 6 - 2 * rank), rank)["input_ids"]
    logits = model(ids, attention_mask=torch.ones_like(ids)).logits
    assert_close(logits, small()(ids).logits)
    with torch.no_grad():
        cache = model(ids[:, :3], use_cache=True).past_key_values
        assert_close(model(ids[:, 3:4], past_key_values=cache).logits, logits[:, 3:4])


class Tokens(nn.Module):
    """It returns its rows flattened, and with time first, beside a weight that has none."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 8)

    def forward(self, x):
        hidden = self.layer(x.view(-1, 3, 2))
        return (
            hidden.flatten(0, 1),
            hidden.transpose(0, 1).contiguous(),
            self.layer.weight.T @ self.layer.weight,
        )


def other_shapes_of_outputs(rank):
    x, _ = own_part(batch(0), [4, 4], rank)
    assert_close(shardir.distribute(seeded(Tokens), Mesh(dp=2), local=True)(x), seeded(Tokens)(x))


class Pairs(nn.Linear):
    """With 8 rows, all dims are 8 long: those of rows, of pairs of rows, and of features alone."""

    def forward(self, x):
        hidden = super().forward(x)
        return hidden, hidden @ hidden.T, hidden.softmax(1).mean(0), hidden.cumsum(0).T


def sizes_that_equal_the_batchs(rank):
    x, _ = batch(0)
    eager = seeded(lambda: Pairs(6, 8))
    model = shardir.distribute(seeded(lambda: Pairs(6, 8)), Mesh(dp=2), local=True)
    spans = slice(0, 5), slice(5, 8)
    own = spans[rank]
    hidden, pairs, means, sums = eager(x)
    found = model(x[own])
    assert_close(found, (hidden[own], pairs[own, own], means, sums[:, own]))

    def loss(pairs, means):
        return functional.cross_entropy(pairs, torch.arange(len(pairs))) + means.square().sum()

    loss(found[1], found[2]).backward()
    sum(len(x[span]) / 8 * loss(pairs[span, span], means) for span in spans).backward()
    assert_close(plain(model.weight.grad), eager.weight.grad)


def scaled_and_logged(rank):
    """With autocast, a scaler that skips a step for one rank's overflow, and a loss that is reduced for the log."""
    model = shardir.distribute(seeded(Net), Mesh(dp=2), local=True)
    optimizer = adam(model)
    scaler = torch.amp.GradScaler("cpu")
    x, y = own_part(batch(0), [4, 4], rank)
    with torch.autocast("cpu", torch.bfloat16):
        loss = functional.cross_entropy(model(x)[0], y)
    scaler.scale(loss * (torch.inf if rank else 1)).backward()
    scaler.step(optimizer)
    dist.all_reduce(total := loss.detach())
    assert_close(total / 2, seeded(Net)(*batch(0))[0].detach(), rtol=0.01)
    assert_close(weights(model), weights(seeded(Net)))


def a_head_outside(rank):
    model = shardir.distribute(seeded(lambda: nn.Linear(6, 6)), Mesh(dp=2), local=True)
    head = seeded(lambda: nn.Linear(6, 1))
    x, _ = own_part(batch(0), [4, 4], rank)
    head(model(x)).mean().backward()
    adam(head).step()
    with pytest.raises(ShardirError, match="Make it a part of the model"):
        model(x)


def loops_for_ddp(rank):
    model = trains_as_one_device(rank, Mesh(dp=2), [4, 4], lambda: Net(nn.BatchNorm1d))
    loss, logits = model(*own_part(batch(0), [4, 4], rank))
    assert type(logits) is torch.Tensor
    logits.retain_grad()
    with pytest.raises(ShardirError, match="stays inside the compiled backward pass"):
        loss.backward()
    trains_as_one_device(rank, Mesh(dp=2), [3, 5], zero=3)
    trains_as_one_device(rank, Mesh(dp=2), [4, 4], lambda: Net(reads=True), zero=3)
    chained_models(rank)
    other_shapes_of_outputs(rank)
    sizes_that_equal_the_batchs(rank)
    scaled_and_logged(rank)
    a_head_outside(rank)


def test_a_loop_for_ddp_trains_as_one_device():
    on_ranks(loops_for_ddp)


def language_models(rank):
    generation(rank)
    padded_lengths_and_a_cache(rank)


@pytest.mark.slow
def test_each_rank_generates_from_its_own_prompts():
    on_ranks(language_models)


def other_axes(rank):
    model = trains_as_one_device(rank // 2, Mesh(dp=2, tp=2), [4, 4], plan={"down": "colwise"})
    logits = model(own_part(batch(0), [4, 4], rank // 2)[0])[0].detach()
    assert torch.equal(torch.tensor(logits.tolist()), logits) and logits.shape == (4, 3)
    trains_as_one_device(rank // 2, Mesh(dp=2, tp=2), [1, 7], plan=PLAN)
    trains_as_one_device(rank // 2, Mesh(dp=2, pp=2), [4, 4], microbatches=2)


@pytest.mark.slow
def test_own_rows_beside_other_axes():
    on_ranks(other_axes, count=4)


def refusals(rank):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    data = TensorDataset(*batch(0, rows=13))
    for wrap in (DistributedDataParallel, accelerator.prepare):
        with pytest.raises(ShardirError, match=r"DistributedDataParallel.*local=True"):
            shardir.distribute(wrap(Net()), Mesh(dp=2))
        with pytest.raises(ShardirError, match=r"DistributedDataParallel.*local=True"):
            wrap(shardir.distribute(Net(), Mesh(dp=2)))
    gathers_only_what_is_right(accelerator, accelerator.prepare(DataLoader(data, 4)), data)
    for loader in (
        accelerator.prepare(DataLoader(data, 4)),
        DataLoader(data, 4, sampler=DistributedSampler(data)),
    ):
        with pytest.raises(ShardirError, match="local=True"):
            shardir.distribute(Net(), Mesh(dp=2))(*next(iter(loader)))
    dist.barrier()


@torch.no_grad()
def gathers_only_what_is_right(accelerator, loader, data):
    model = shardir.distribute(seeded(Net), Mesh(dp=2), local=True)
    losses = []
    for index, (x, y) in enumerate(loader):
        loss, logits = model(x, y)
        losses.append(
            accelerator.gather_for_metrics(functional.cross_entropy(logits, y, reduction="none"))
        )
        with (
            pytest.raises(ShardirError, match="padded with repeated rows")
            if index
            else nullcontext()
        ):
            accelerator.gather_for_metrics(loss.repeat(4))
    assert_close(torch.cat(losses).mean(), seeded(Net)(*data.tensors)[0])


def test_wrappers_sharded_loaders_and_padded_losses_are_refused():
    on_ranks(refusals)


def sharded_by_torch(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    devices = init_device_mesh("cpu", (2,))
    with pytest.raises(ShardirError, match=r"FSDPModule.*leave the wrapper out"):
        shardir.distribute(fully_shard(nn.Linear(6, 6), mesh=devices), Mesh(dp=2))
    with pytest.raises(ShardirError, match="leave the wrapper out"):
        fully_shard(shardir.distribute(nn.Linear(6, 6), Mesh(dp=2)), mesh=devices)(batch(0)[0])


@pytest.mark.slow
def test_fsdp_is_refused():
    on_ranks(sharded_by_torch)


def test_data_parallel_is_refused_before_and_after():
    with pytest.raises(ShardirError, match="wrapped in DataParallel"):
        shardir.distribute(nn.Sequential(nn.DataParallel(Net())), Mesh(dp=2))
    with pytest.raises(ShardirError, match="wrapped in DataParallel"):
        shardir.parallelize(nn.DataParallel(Net()), batch(0), Mesh(dp=2))
    with pytest.raises(ShardirError, match="wrapped in DataParallel"):
        nn.DataParallel(shardir.distribute(Net(), Mesh(dp=2)))


def test_the_wrappers_attributes_survive_copies_and_leave_pickles():
    model = shardir.distribute(seeded(Net), Mesh(dp=2), local=True)
    assert isinstance(model.module, Net) and not hasattr(model.module, "module")
    for copied in (copy.deepcopy(model), copy.deepcopy(model.module)):
        assert copied.module.up is copied.up is not model.up
        assert_close(copied(*batch(0))[0], model.module(*batch(0))[0])
    for saved in (model, model.module):
        torch.save(saved, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert type(loaded) is Net and not {"module", "no_sync"} & vars(loaded).keys()
