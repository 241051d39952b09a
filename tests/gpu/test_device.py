"""A trace sees the device that its step runs on."""

import os

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardir
from shardir import Mesh, ShardirError
from tests.launcher import on_processes
from tests.parity import Eager, assert_close, assert_same_steps, seeded, sgd

pytestmark = pytest.mark.gpu


class Through(nn.Module):
    """A layer, and then a function of its result."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.layer(x)).square().mean()


def rows(count=8):
    return torch.randn(count, 8).cuda()


def on_gpu(make):
    return seeded(make).cuda()


def assert_as_eager(make, make_batch=rows, **options):
    """The model is on the host when shardir gets it, and eager PyTorch's copy is on the GPU."""
    model, eager = seeded(make), on_gpu(make)
    step = shardir.parallelize(model, make_batch(), Mesh(dp=2), optimizer=sgd(model), **options)
    assert_same_steps(step, Eager(eager, sgd(eager)), make_batch, range(2))
    assert_close(step.evaluate(batch := make_batch()), eager.eval()(batch))
    return step


def assert_distributed_as_eager(make, make_batch=rows):
    model, eager = shardir.distribute(on_gpu(make), Mesh(dp=2)), on_gpu(make)
    assert_same_steps(Eager(model, sgd(model)), Eager(eager, sgd(eager)), make_batch, range(2))


def guarded(y):
    assert y.is_cuda and y.device == torch.device("cuda", torch.cuda.current_device())
    with torch.cuda.device(y.device):
        return y + torch.arange(8, device=y.get_device()) * torch.tensor([0.5], device="cuda")


def by_host(y):
    there = y.cpu() * torch.arange(8.0)
    back = there.to(y.device, non_blocking=True)
    devices = [
        there,
        there[0],
        there.sum(),
        torch.zeros_like(y, device="cpu"),
        back,
        y * there.sum(),
        y.new_ones(1),
    ]
    return back * sum(0.1 * place * x.is_cuda for place, x in enumerate(devices))


class Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * (3 if grad.is_cuda else 0.5)


FUNCTIONS = {
    "branch": lambda y: y * (2 if y.is_cuda else 1),
    "guard": guarded,
    "host": by_host,
    "loss on the host": lambda y: Backward.apply(Backward.apply(y).cpu()),
    "counts": lambda y: y * torch.histc(y.argmax(1).int(), 8, 0, 7),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_step_takes_the_gpus_branches(name):
    step = assert_as_eager(lambda: Through(FUNCTIONS[name]))
    assert "cuda" not in str(step.program)


def test_a_distributed_call_takes_the_gpus_branches(caplog):
    assert_distributed_as_eager(lambda: Through(lambda y: by_host(guarded(y))))
    assert "op by op" not in caplog.text


def test_op_by_op_takes_the_gpus_branches(caplog):
    assert_distributed_as_eager(
        lambda: Through(lambda y: by_host(guarded(y)) if y.sum() < 1e9 else y)
    )
    assert "op by op" in caplog.text


class Logging(Through):
    def forward(self, x):
        y = self.layer(x)
        self.last = y.detach().cpu()
        return {"on_gpu": y, "on_host": y.cpu().square()}


def test_a_step_gives_back_on_the_host_what_the_model_put_there():
    def loss(model, x):
        output = model(x)
        return output["on_gpu"].sum(), {"metric": output["on_host"].sum()}

    model, eager = seeded(lambda: Logging(None)), on_gpu(lambda: Logging(None))
    step = shardir.parallelize(model, x := rows(), Mesh(dp=2), optimizer=sgd(model), loss=loss)
    torch.testing.assert_close(step.evaluate(x), eager(x))
    assert step(x).is_cuda and step.metrics["metric"].is_cpu
    torch.testing.assert_close(model.last, eager.last)


def test_a_distributed_call_gives_back_on_the_host_what_the_model_put_there():
    def loss(model, x):
        return (model(x)["on_host"] * torch.arange(8.0)).mean()

    model, eager = (
        shardir.distribute(on_gpu(lambda: Logging(None)), Mesh(dp=2)),
        on_gpu(lambda: Logging(None)),
    )
    assert_same_steps(
        Eager(model, sgd(model), loss), Eager(eager, sgd(eager), loss), rows, range(2)
    )
    torch.testing.assert_close(model.last, eager.last)


def test_a_cpu_step_takes_the_cpus_branches():
    model, eager = (seeded(lambda: Through(FUNCTIONS["branch"])) for _ in range(2))
    step = shardir.parallelize(model, rows().cpu(), Mesh(dp=2), optimizer=sgd(model), device="cpu")
    assert_same_steps(step, Eager(eager, sgd(eager)), lambda: rows().cpu(), range(1))


@pytest.mark.parametrize(("device", "factor"), [("cpu", 1), ("cuda", 2)])
def test_export_traces_where_the_model_is(device, factor):
    model, x = seeded(lambda: Through(FUNCTIONS["branch"])).to(device), rows().to(device)
    program = shardir.export(model, x, Mesh(dp=2))
    step = shardir.Step(program, state=model.state_dict(), device="cpu")
    assert_close(step(x.cpu()), (model.layer(x) * factor).square().mean())


def test_a_tensor_that_stayed_on_the_host_is_accepted():
    table = torch.arange(8.0)
    model, eager = (
        seeded(lambda: Through(lambda y: y * table)),
        on_gpu(lambda: Through(lambda y: y * table.cuda())),
    )
    step = shardir.parallelize(model, rows(), Mesh(dp=2), optimizer=sgd(model))
    assert_same_steps(step, Eager(eager, sgd(eager)), rows, range(1))


def test_values_of_a_plain_attribute_on_the_gpu_are_read():
    table = torch.arange(8.0).cuda()
    assert_as_eager(
        lambda: Through(lambda y: y * table.tolist()[1] * float(table.cpu().numpy()[2]) / 4)
    )


class Layers(nn.Module):
    """Torch has kernels for each of these that only CUDA runs."""

    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(8, 8), nn.GRU(8, 8, batch_first=True)
        self.norms = nn.Sequential(
            nn.RMSNorm(8), nn.BatchNorm1d(8), nn.LayerNorm(8), nn.Dropout(0.25)
        )

    def forward(self, x):
        self.gru.flatten_parameters()
        hidden, cell = self.lstm(x, self.lstm(x))
        y = self.norms(self.gru(torch.stack([hidden, cell], 1))[0][:, 1]).view(-1, 1, 2, 4)
        y = functional.scaled_dot_product_attention(y, y, y)
        return (y * y.half().softmax(-1, dtype=torch.float32)).square().mean()


def test_cudas_own_kernels_give_the_program_that_the_cpu_gets():
    model, eager = (seeded(Layers) for _ in range(2))
    step = shardir.parallelize(model, rows(), Mesh(dp=2), optimizer=sgd(model), rng="exact")
    assert_same_steps(step, Eager(eager, sgd(eager)), lambda: torch.randn(8, 8), range(1))
    assert "aten.call" not in str(step.program) and "aten.attention" in str(step.program)


def replayed(y):
    """Restores only the GPU's generator, as reversible layers do."""
    state = torch.cuda.get_rng_state()
    first = functional.dropout(y)
    torch.cuda.set_rng_state(state)
    return y + 100 * (functional.dropout(y) - first)


def test_restoring_the_gpus_generator_repeats_a_draw():
    assert_as_eager(lambda: Through(replayed))


def test_a_checkpoint_repeats_its_dropout():
    def make(wrap):
        return seeded(lambda: Through(lambda y: wrap(lambda y: functional.dropout(y).sin(), y)))

    model, eager = make(lambda f, y: checkpoint(f, y, use_reentrant=True)), make(lambda f, y: f(y))
    step = shardir.parallelize(model, rows(), Mesh(dp=2), optimizer=sgd(model), rng="exact")
    assert_same_steps(step, Eager(eager, sgd(eager)), lambda: torch.randn(8, 8), range(2))


def test_seeding_the_gpus_generator_is_refused_and_undone():
    def seeding(y):
        torch.cuda.manual_seed(1)
        return functional.dropout(y)

    model, x = Through(seeding), rows()
    before = torch.cuda.get_rng_state()
    with pytest.raises(ShardirError, match="seeds a generator"):
        shardir.parallelize(model, x, Mesh(dp=2), optimizer=sgd(model))
    assert torch.equal(torch.cuda.get_rng_state(), before)


def train_on_own_gpu():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    assert_as_eager(lambda: Through(lambda y: by_host(guarded(y))))


@pytest.mark.emulated_gpu
def test_ranks_on_different_gpus_compile_one_program():
    on_processes(train_on_own_gpu)
