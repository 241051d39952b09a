"""A call that runs op by op drops no option, and only the calls that need to do so run that way."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardir
from shardir import Mesh, ShardirError
from shardir.options.definitions import OPTIONS
from shardir.session.own_loop.distribution import session_of
from shardir.session.own_loop.python_calls import PythonCalls
from shardir.session.traces import untraceable
from tests.loops import PLAN, batch, plain
from tests.models import llama
from tests.parity import assert_close, seeded
from tests.zoo import text


class Net(nn.Module):
    def __init__(self, reads=True):
        super().__init__()
        self.up = nn.Linear(6, 10)
        self.norm = nn.LayerNorm(10)
        self.down = nn.Linear(10, 6)
        self.reads = reads

    def forward(self, x, debug=False):
        if (self.reads or debug) and x.sum().item() > 1e6:
            x = x * 2
        return x + self.down(self.norm(self.up(x)).tanh())


def gradients(model, call):
    model.zero_grad()
    output = call(model)
    output.float().square().mean().backward()
    return [
        plain(output),
        *(plain(each.grad).float() for each in model.parameters() if each.grad is not None),
    ]


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_precision_gives_the_values_of_a_model_that_was_cast(precision, dtype):
    x = batch(0)[0]
    model = shardir.distribute(seeded(Net), Mesh(dp=2), precision=precision, zero=2)
    actual = gradients(model, lambda model: model(x))
    expected = gradients(seeded(Net).to(dtype), lambda model: model(x.to(dtype)))
    assert torch.equal(actual[0], expected[0]) and actual[0].dtype == dtype
    assert_close(actual[1:], expected[1:], rtol=0.01, atol=2 * torch.finfo(dtype).eps)
    assert all(each.dtype == each.grad.dtype == torch.float32 for each in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_updates_add_up_in_master_weights(dtype, tmp_path):
    def start():
        model = shardir.distribute(seeded(Net).to(dtype), Mesh(dp=2), precision="bf16")
        return model, torch.optim.SGD([model.norm.weight], lr=1e-3)

    def train(model, optimizer):
        for _ in range(2):  # each step is under half of bf16's spacing below 1
            optimizer.zero_grad()
            (0 * model(batch(0)[0]).sum() + 0.75 * model.norm.weight.sum()).backward()
            optimizer.step()

    train(*(first := start()))
    shardir.save(tmp_path, *first)
    shardir.load(tmp_path, *(second := start()))
    train(*second)
    assert_close(plain(second[0].norm.weight), torch.full((10,), 0.997, dtype=dtype))


class Regression(nn.Module):
    """Its targets, its running values and its frequencies need all their digits."""

    def __init__(self, reads):
        super().__init__()
        self.net = Net(reads)
        self.norm = nn.BatchNorm1d(6)
        self.register_buffer("seen", torch.full((6,), 1000.0))
        self.register_buffer("frequencies", torch.linspace(100.1, 900.1, 6))

    def forward(self, x, y):
        self.seen = self.seen + 1
        waves = self.frequencies.float().cos().to(self.norm.weight.dtype)
        return functional.mse_loss(self.norm(self.net(x) * waves) + 1000, y)


def test_what_feeds_no_layer_keeps_its_digits_as_in_a_program():
    x = batch(0)[0]
    found = []
    for reads in (False, True):
        model = shardir.distribute(
            seeded(lambda reads=reads: Regression(reads)), Mesh(dp=2), precision="bf16"
        )
        (loss := model(x, x + 1000)).backward()
        found.append([*map(plain, (loss, model.seen, model.norm.running_mean))])
    assert_close(found[1], found[0], rtol=1e-3, atol=1e-3)
    assert found[1][1].tolist() == [1001] * 6


class Odd(nn.Module):
    """A checkpoint, a recurrent layer, a write to a weight, and an inner model that is compiled."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 6, max_norm=1.0)
        self.net = Net(reads=False)
        self.cell = nn.GRU(6, 6)
        self.inner = llama(num_hidden_layers=1)

    def forward(self, x, y):
        mixed = checkpoint(self.net, self.table(y) + self.cell(x)[0], use_reentrant=False)
        return mixed + self.inner(y[:, None]).logits[:, 0, :6]


def test_precision_reaches_checkpoints_writes_and_inner_models():
    x, y = batch(0)
    model = shardir.distribute(seeded(Odd), Mesh(dp=2), precision="bf16", zero=3)
    eager = seeded(Odd).bfloat16()
    actual = gradients(model, lambda model: model(x, y))
    assert_close(
        actual, gradients(eager, lambda model: model(x.bfloat16(), y)), rtol=0.05, atol=0.02
    )
    assert_close(plain(model.table.weight), eager.table.weight.detach().float(), atol=0.01)
    assert session_of(model).programs.compiles >= 1


def test_precision_holds_for_a_submodule_and_in_a_copy():
    model = shardir.distribute(seeded(Net), Mesh(dp=2), precision="bf16")
    x = batch(0)[0]
    assert torch.equal(plain(model.up(x)), seeded(Net).bfloat16().up(x.bfloat16()))
    assert copy.deepcopy(model)(x).dtype == torch.bfloat16


REFUSED = dict(
    sequence_parallel=True,
    context_parallel="ring",
    master_grad=True,
    microbatches=2,
    stages=["down"],
    schedule="gpipe",
    recompute=["up"],
    tiles=2,
    offload=["activations"],
    memory_limit=1000,
    backend="inductor",
    passes="cse",
)
ACCEPTED = dict(
    plan=PLAN,
    inputs={0: "[_, tp]"},
    dynamic=[0],
    zero=3,
    zero_group=2,
    precision="bf16",
    rng="exact",
    time_limit=5,
)
ACCEPTED |= dict(cluster="h100", microbatches=1, tiles=1, recompute=[], skip_rows=False)


def test_every_option_is_tried():
    assert OPTIONS.keys() - REFUSED.keys() - ACCEPTED.keys() == {"clip_grad_norm", "skip_nonfinite"}


@pytest.mark.parametrize("name", REFUSED)
def test_an_option_that_needs_a_program_is_refused_with_the_line(name):
    mesh = Mesh(dp=2, cp=1, tp=1, pp=2)
    model = shardir.distribute(Net(), mesh, **{name: REFUSED[name]})
    with pytest.raises(
        ShardirError, match=rf"test_op_by_op_options.py:\d+: .*op by op, where {name}= cannot"
    ):
        model(batch(0)[0])


def test_training_only_through_submodules_is_refused_under_such_an_option():
    model = shardir.distribute(Net(reads=False), Mesh(dp=2), microbatches=2)
    optimizer = torch.optim.SGD(model.parameters())
    model.up(batch(0)[0]).sum().backward()
    with pytest.raises(
        ShardirError, match=r"test_op_by_op_options.py:\d+: .*only submodules.*microbatches="
    ):
        optimizer.step()
    model(batch(0)[0]).sum().backward()
    optimizer.step()


def test_a_shared_layer_has_the_precision_of_the_model_that_calls_it():
    narrow = seeded(Net)
    wide = seeded(Net)
    wide.up = narrow.up
    shardir.distribute(narrow, Mesh(dp=2), precision="bf16")
    assert_close(
        plain(shardir.distribute(wide, Mesh(dp=2))(batch(0)[0])), seeded(Net)(batch(0)[0]).detach()
    )


def test_the_other_options_are_applied():
    model = shardir.distribute(seeded(Net), Mesh(dp=4, tp=2), **ACCEPTED)
    shards = []
    model.up.register_forward_pre_hook(lambda _, args: shards.append(args[0].to_local().shape))
    model(batch(0)[0]).sum().backward()
    assert shards == [(8, 3)]
    assert "tp" in repr(model.up.weight).split("layout=[")[1].split(",")[0]
    assert "tp" in repr(model.down.weight).split("layout=[")[1].split(",")[1]
    assert model.up.weight.to_local().numel() <= 18


def test_megatrons_plan_goes_by_the_order_of_the_layers():
    model = shardir.distribute(
        seeded(lambda: llama(num_hidden_layers=1)), Mesh(tp=2), plan="megatron"
    )
    attention = model.model.layers[0].self_attn
    assert 2 * attention.q_proj.weight.to_local().shape[0] == attention.q_proj.weight.shape[0]
    assert 2 * attention.o_proj.weight.to_local().shape[1] == attention.o_proj.weight.shape[1]
    assert_close(
        model(**seeded(text)).loss, seeded(lambda: llama(num_hidden_layers=1))(**seeded(text)).loss
    )


@pytest.fixture
def fallbacks(monkeypatch):
    """Has an item for each call that has run op by op."""
    calls = []
    run = PythonCalls.run

    def counted(*args, **kwargs):
        calls.append(None)
        return run(*args, **kwargs)

    monkeypatch.setattr(PythonCalls, "run", counted)
    return calls


def test_only_the_calls_that_need_it_run_op_by_op(fallbacks):
    model = shardir.distribute(seeded(lambda: Net(reads=False)), Mesh(dp=2))
    x = batch(0)[0]
    counts = []
    for debug, model.reads in [
        (True, False),
        (False, False),
        (False, True),
        (False, False),
        (True, False),
    ]:
        assert_close(plain(model(x, debug=debug)), seeded(Net)(x).detach())
        counts.append(len(fallbacks))
    assert counts == [1, 1, 2, 2, 3]


def test_a_refused_call_leaves_the_others_their_options():
    model = shardir.distribute(seeded(lambda: Net(reads=False)), Mesh(dp=2), microbatches=2)
    with pytest.raises(ShardirError, match="microbatches="):
        model(batch(0)[0], debug=True)
    assert_close(plain(model(batch(0)[0])), seeded(Net)(batch(0)[0]).detach())


@pytest.mark.parametrize(("changes", "most"), [(False, 1), (True, 7)])
def test_a_call_that_has_failed_is_seldom_traced_again(changes, most, monkeypatch):
    tries = []
    try_ = untraceable.Untraceable._try

    def counted(self, *args):
        tries.extend([None] * (self._source.part is None))
        return try_(self, *args)

    monkeypatch.setattr(untraceable.Untraceable, "_try", counted)
    monkeypatch.setattr(untraceable, "PATIENCE", 4)
    model = shardir.distribute(Net(), Mesh(dp=2))
    with torch.no_grad():
        for turn in range(20):
            model.reads = 1 + turn * changes
            model(batch(0)[0])
    assert 1 <= len(tries) <= most
