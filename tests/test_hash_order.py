"""Ranks whose Python loops over a set in different orders run one program, and get the one-device answer."""

import os

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from shardir.comm.op_order import order_free_fingerprint
from shardir.options.definitions import Options
from shardir.session.traces.cache import TraceCache
from shardir.session.traces.source import Mode, SourceModel
from tests.launcher import on_hash_seeds, on_processes
from tests.loops import batch, compare
from tests.parity import assert_close
from tests.zoo import GQA, text

ORDERS = ("abc", "cab")
SCALES = {name: torch.tensor(scale) for name, scale in zip("abc", (0.5, 1.5, 2.5), strict=True)}


class Heads(nn.Module):
    """`order` stands for that of a set in one process."""

    def __init__(self, order, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(6, 6)
        self.heads = nn.ModuleDict({name: nn.Linear(6, 3) for name in "abc"})
        self.order = order
        self.dropout = dropout
        for name in order or ORDERS[0]:
            self.register_buffer(f"shift_{name}", SCALES[name] / 10, persistent=False)

    def forward(self, x, y):
        hidden = self.body(x).tanh()
        logits = {
            name: self.heads[name](nn.functional.dropout(hidden, self.dropout))
            for name in self.order
        }
        self.last = {name: value.detach() for name, value in logits.items()}
        return {
            name: nn.functional.cross_entropy(value, y) * SCALES[name] + self.shift_a
            for name, value in logits.items()
        }


def total(model, batch):
    losses = model(*batch)
    return sum(losses.values()), losses


def in_a_chain(model, batch):
    hidden = batch[0]
    for name in model.order:
        hidden = model.heads[name](hidden).repeat(1, 2)
    return hidden.sum()


def by_position(model, batch):
    return sum(weight * loss for weight, loss in enumerate(model(*batch).values()))


def with_one_mask(model, batch):
    first, second = torch.rand(8, 6), torch.rand(8, 6)
    return (
        model.body(batch[0] * first) * (first if model.order == ORDERS[0] else second) + second
    ).sum()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore::shardir.ShardirWarning")
@pytest.mark.parametrize(
    ("loss", "agree"),
    [(total, True), (in_a_chain, False), (by_position, False), (with_one_mask, False)],
)
@pytest.mark.parametrize("rng", ["exact", Options().rng])
def test_orders_agree_only_if_they_compute_the_same(loss, agree, rng):
    names, programs = set(), set()
    for model in (Heads(order, dropout=0.5) for order in ORDERS):
        source = SourceModel(model, Options(rng=rng), [sgd(model)], loss, torch.device("cpu"))
        names.add(TraceCache(source, batch(0)).select(batch(0), Mode()).guard.digest)
        program = shardir.export(
            model, batch(0), Mesh(dp=2), optimizer=sgd(model), loss=loss, rng=rng
        )
        programs.add(order_free_fingerprint(program.module))
    assert len(names) == len(programs) == (1 if agree else 2)


def test_an_order_that_the_loop_changes_draws_as_one_device_does():
    def loop(run):
        run.start(loss=lambda model, batch: total(model, batch)[0])
        for run.model.order in (*ORDERS, *ORDERS):
            run.train()

    assert compare(loop, lambda: Heads("abc", dropout=0.5), Mesh(dp=2)).step.compiles == 2


def own_loop(model):
    optimizer, seen = sgd(model), []
    for turn, rows in enumerate((8, 8, 6)):
        torch.manual_seed(turn)
        losses = model(*batch(turn, rows))
        (losses["a"] + 2 * losses["b"] + 3 * losses["c"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(
            [losses[name].item() for name in "abc"]
            + [model.last[name].sum().item() for name in "abc"]
        )
    return torch.tensor(seen), [
        torch.tensor(parameter.tolist()) for parameter in model.parameters()
    ]


def in_other_orders():
    def loop(run):
        run.model.order = own if run.mesh else ORDERS[0]
        run.start(loss=total if run.mesh else lambda model, batch: total(model, batch)[0])
        for rows in (8, 8, 6):
            run.train(make_batch=lambda turn, rows=rows: batch(turn, rows))
            run.see(*(run.model.last[name] for name in "abc"))

    own = ORDERS[int(os.environ["RANK"])]
    compare(loop, lambda: Heads("", dropout=0.3), Mesh(dp=2), zero=3)
    distributed = shardir.distribute(Heads(own, dropout=0.3), Mesh(dp=2), zero=3, rng="exact")
    assert_close(own_loop(distributed), own_loop(Heads(ORDERS[0], dropout=0.3)))
    model = Heads(own)
    with pytest.raises(ShardirError, match="PYTHONHASHSEED"):
        shardir.parallelize(model, batch(0), Mesh(dp=2), optimizer=sgd(model), loss=in_a_chain)


def test_ranks_with_other_orders_train_as_rank_0_would_alone():
    on_processes(in_other_orders)


def gemma():
    import transformers

    kinds = ["sliding_attention", "full_attention"]
    config = transformers.Gemma3TextConfig(
        **GQA, head_dim=16, layer_types=kinds, sliding_window=8, attention_dropout=0.1
    )
    print("first kind:", next(iter(set(kinds))), flush=True)

    def loop(run):
        def make_batch(turn):
            torch.manual_seed(turn)
            return text(length=16)

        run.start(loss=lambda model, batch: model(**batch).loss, example=make_batch(0))
        run.train(2, make_batch)

    compare(loop, lambda: transformers.Gemma3ForCausalLM(config), Mesh(tp=2), plan="megatron")


@pytest.mark.slow
def test_gemma_3_trains_under_two_hash_seeds():
    assert on_hash_seeds(__name__).count("first kind: full") == 1


if __name__ == "__main__":
    gemma()
