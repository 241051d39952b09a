"""`shardir.start`: this process drives a real worker."""

import copy
import gc
import os
import signal
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from shardir.comm.workers import held
from shardir.comm.world import crews
from shardir.eager.live.tensor import LiveTensor
from shardir.session.own_loop.distribution import session_of
from tests.emulation import start_two
from tests.parity import assert_close, assert_parity, seeded, sgd
from tests.random_loops.programs import check
from tests.random_loops.setups import FOR_TWO_RANKS
from tests.twins import assert_as_eager, backward, mlp, rows, train

pytestmark = pytest.mark.any_device
slow = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module", autouse=True)
def stopped_afterwards():
    yield
    if crews:
        start_two().stop()


@pytest.fixture(autouse=True)
def workers():
    """Keeps the workers of the last test, unless they have died."""
    return start_two(automatic=False)


def on_worker(function):
    return crews[0].gather(lambda rank: rank and function())[1]


def held_by_worker():
    gc.collect()
    return on_worker(lambda: len(held.values))


def test_the_process_sees_one_device_and_no_job():
    assert not dist.is_initialized() and "RANK" not in os.environ
    assert torch.cuda.device_count() == (DEVICE == "cuda")


def test_nothing_listens_beyond_loopback(workers):
    processes = map(psutil.Process, [os.getpid(), *workers.pids])
    sockets = [each for process in processes for each in process.net_connections("inet")]
    addresses = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize(
    "seed", [600, *(pytest.param(seed, marks=slow) for seed in range(601, 660))]
)
def test_random_loops(seed, tmp_path):
    check(seed, tmp_path, FOR_TWO_RANKS, DEVICE)


class Probe(nn.Module):
    """Passes its input through a custom op that this file defines as a script would."""

    def __init__(self, op):
        super().__init__()
        self.layers, self.op = mlp(), op

    def forward(self, x):
        return self.layers(self.op(x)).square().mean()


def custom_op(name, kernel):
    def typed(x: torch.Tensor) -> torch.Tensor:
        return kernel(x)

    op = torch.library.custom_op(f"on_workers::{name}", typed, mutates_args=())
    op.register_fake(torch.empty_like)
    return shardir.sharding_rule("ab->ab")(op)


def probed_step(op, **options):
    model = seeded(partial(Probe, op))
    return shardir.parallelize(model, rows(), Mesh(dp=2), optimizer=sgd(model), **options)


def test_a_worker_runs_the_scripts_op_on_its_own_rows_alone(tmp_path):
    def noting(x):
        (tmp_path / str(os.getpid())).write_text(f"{len(x)} {x.untyped_storage().nbytes()}")
        return x * factors[0]

    factors = [2.0]
    op = custom_op("noting", noting)
    step = assert_parity(partial(Probe, op), partial(rows, count=6), Mesh(dp=2), steps=1)
    (own,) = (file for file in tmp_path.iterdir() if file.name != str(os.getpid()))
    assert own.read_text() == f"3 {3 * 6 * 4}"

    factors[0] = 0.0  # the worker's copy of the kernel must follow
    assert_close(step.evaluate(rows(count=6)), step.evaluate(torch.zeros(6, 6)))


@slow
def test_a_step_follows_an_op_that_is_defined_again():
    custom_op("again", torch.tanh)
    step = probed_step(lambda x: torch.ops.on_workers.again(x))
    step.evaluate(rows())
    custom_op("again", torch.sin)
    assert_close(step.evaluate(rows()), probed_step(torch.sin).evaluate(rows()))


@slow
def test_an_op_from_a_library_object_reaches_the_workers_with_those_that_it_calls():
    library = torch.library.Library("on_workers", "FRAGMENT")
    library.define("halved(Tensor x) -> Tensor")
    inner = custom_op("inner", lambda x: torch.ops.aten.div(x, 2))
    library.impl("halved", torch.empty_like, "Meta")
    torch.library.register_kernel("on_workers::halved", None, lambda x: inner(x), lib=library)
    op = shardir.sharding_rule("ab->ab")(torch.ops.on_workers.halved.default)
    assert_parity(partial(Probe, op), rows, Mesh(dp=2))


def test_each_process_writes_its_own_shards(tmp_path):
    step = probed_step(torch.tanh, zero=3)
    saving = step.save(tmp_path, background=True)
    before = step.full_state_dict()
    step(rows())
    saving.result()
    assert sorted(file.name.split(".")[1] for file in tmp_path.glob("*.distcp")) == ["0", "1"]
    step.load(tmp_path)
    assert_close(step.full_state_dict(), before)


@slow
def test_dropped_models_leave_nothing_on_the_workers():
    def cell():
        model = shardir.distribute(mlp(), Mesh(dp=2), zero=3)
        train(model, torch.optim.Adam(model.parameters()))
        probed_step(torch.tanh)(rows())
        assert held_by_worker() > before

    before = held_by_worker()
    cell()
    assert held_by_worker() == before


def test_settings_reach_the_workers():
    def allows_tf32():
        return torch.get_float32_matmul_precision() == "high"

    torch.set_float32_matmul_precision("high")
    try:
        assert on_worker(allows_tf32)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert not on_worker(allows_tf32)


def test_a_trained_model_is_sharded_at_its_first_call(caplog):
    def loop(_):
        model, teacher = mlp().to(DEVICE), mlp().to(DEVICE)
        optimizer = sgd(model)
        for turn in range(2):
            x = rows(turn).to(DEVICE)
            (model(x) - teacher(x).detach()).square().mean().backward()
            optimizer.step()
        return model, teacher

    expected, _ = seeded(partial(loop, None))
    start_two(mesh=Mesh(dp=2), zero=3)
    model, teacher = seeded(partial(loop, None))
    assert caplog.text.count("sharded Sequential (92 parameters) over <dp = 2>") == 1
    assert model[0].weight.to_local(1).numel() == 24 and not session_of(teacher)
    assert_close(model[0].weight.full_tensor(), expected[0].weight.detach())


@slow
def test_parts_that_the_loop_calls_are_compiled_on_one_mesh(caplog):
    def loop():
        parts = nn.ModuleDict({"first": mlp(), "second": nn.Linear(4, 2)}).to(DEVICE)
        optimizer = sgd(parts)
        for turn in range(2):
            parts["second"](parts["first"](rows(turn).to(DEVICE))).square().sum().backward()
            optimizer.step()
        return parts

    expected = seeded(loop)
    start_two(mesh=Mesh(dp=2), zero=3)
    parts = seeded(loop)
    assert caplog.text.count("sharded ModuleDict") == 1 and session_of(parts).compiles >= 2
    for weight, wanted in zip(parts.parameters(), expected.parameters(), strict=True):
        assert_close(weight.full_tensor(), wanted.detach())


@slow
def test_a_gradient_penalty_needs_no_change_to_the_script():
    def loop():
        critic = mlp().to(DEVICE)
        optimizer = sgd(critic)
        for turn in range(2):
            x = rows(turn).to(DEVICE).requires_grad_()
            (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
            (critic(x.detach()).mean() + (slope.norm(dim=1) - 1).square().mean()).backward()
            optimizer.step()
        return critic

    expected = seeded(loop)
    start_two(mesh=Mesh(dp=2), zero=3)
    critic = seeded(loop)
    assert session_of(critic).compiles
    assert_close(critic[0].weight.full_tensor(), expected[0].weight.detach())


@slow
def test_a_checkpoint_loads_before_the_first_call(tmp_path):
    start_two(mesh=Mesh(dp=2), zero=3)
    saved, resumed = mlp().to(DEVICE), mlp().to(DEVICE)
    train(saved, sgd(saved))
    shardir.save(tmp_path, saved)
    shardir.load(tmp_path, resumed)
    assert resumed[0].weight.to_local(1).numel() == 24
    assert_close(resumed[0].weight.full_tensor(), saved[0].weight.full_tensor())


@slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_cannot_be_sharded_is_left_or_refused():
    start_two(mesh=Mesh(dp=2), zero=3)
    model = nn.Sequential(nn.Embedding(9, 6, sparse=True), mlp())
    optimizer = sgd(model)
    model(torch.arange(4)).sum().backward()
    optimizer.step()
    assert model[0].weight.grad.is_sparse and session_of(model[1])
    with pytest.raises(ShardirError, match="cannot record a distributed model"):
        torch.jit.trace(model[1], rows())
    fresh = mlp()
    fresh.load_state_dict(model[1].state_dict())
    assert_close(torch.jit.trace(fresh, rows())(rows()), model[1](rows()).full_tensor())


@slow
def test_a_lazy_model_and_a_copy_are_sharded_too(caplog):
    start_two(mesh=Mesh(dp=2), zero=3)
    expected = seeded(mlp)(rows())
    with shardir.lazy_init():
        model = seeded(mlp)
    assert_close(model(rows()).full_tensor(), expected.detach())
    assert "frozen" in caplog.text
    average = copy.deepcopy(model)
    assert_close(average(rows()).full_tensor(), expected.detach())
    assert session_of(average).compiles == 1


@slow
@pytest.mark.parametrize("explicit", ["distribute", "parallelize"])
def test_an_explicit_call_wins(explicit):
    def loop(is_sharded):
        model = Probe(torch.tanh).to(DEVICE)
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
        train(model, optimizer)
        assert bool(session_of(model)) == is_sharded
        if is_sharded and explicit == "parallelize":
            step = shardir.parallelize(
                model, rows(), Mesh(dp=2), optimizer=optimizer, zero=3, loss=lambda m, x: m(x) ** 2
            )
            step(rows(1))
            return model
        if is_sharded:
            shardir.distribute(model, Mesh(dp=2), zero=3)
        train(model, optimizer, 1)
        return model

    expected = seeded(partial(loop, False))
    start_two(mesh=Mesh(tp=2))
    weight = seeded(partial(loop, True)).layers[0].weight
    assert weight.to_local(1).numel() == 24
    assert_close(weight.full_tensor(), expected.layers[0].weight.detach())


@slow
def test_check_keeps_its_reference_on_one_device(caplog):
    start_two()
    model = Probe(torch.tanh)
    shardir.check(model, rows(), Mesh(dp=2), optimizer=sgd(model))
    assert "sharded" not in caplog.text and not isinstance(model.layers[0].weight, LiveTensor)


@slow
def test_an_optimizer_with_matrix_products():
    def loop(distribute):
        model = distribute(mlp())
        optimizer = torch.optim.Muon([model[0].weight, model[3].weight], lr=0.01)
        yield from (train(model, optimizer, turn) for turn in range(2))
        yield from model.parameters()

    assert_as_eager(loop, device=DEVICE)


def failing_on_negative_rows(x):
    if bool((x[:, 0] == -7).any()):
        raise ValueError("a bad row")
    return x.clone()


def with_bad_rows(*positions):
    batch = rows()
    batch[list(positions), 0] = -7
    return batch


def test_an_error_on_all_ranks_leaves_the_state_usable():
    step = probed_step(custom_op("everywhere", failing_on_negative_rows))
    with pytest.raises(ShardirError, match="a bad row"):
        step(with_bad_rows(0, 3))
    assert_close(step(rows()), probed_step(torch.clone)(rows()))


@slow
@pytest.mark.parametrize(
    ("row", "message"), [(3, "worker of rank 1 .*a bad row"), (0, "a bad row")]
)
def test_an_error_on_one_rank_is_named(row, message):
    step = probed_step(custom_op("somewhere", failing_on_negative_rows))
    with pytest.raises(ShardirError, match=message):
        step(with_bad_rows(row))
    if DEVICE == "cuda":  # NCCL's kernels have been aborted halfway
        with pytest.raises(ShardirError, match="load a checkpoint"):
            step(rows())
    else:
        assert_close(step(rows()), probed_step(torch.clone)(rows()))


@slow
def test_a_failed_write_refuses_steps_and_saves_until_a_load(tmp_path):
    step = probed_step(torch.tanh)
    step.save(tmp_path)
    crews[0].for_each(lambda rank: 1 / (1 - rank))
    with pytest.raises(ShardirError, match=r"rank 1 .* ZeroDivisionError in an earlier op"):
        step.save(tmp_path)
    for refused in (partial(step.save, tmp_path), partial(step, rows())):
        with pytest.raises(ShardirError, match=r"partly updated.*load a checkpoint"):
            refused()
    step.load(tmp_path)
    assert_close(step(rows()), probed_step(torch.tanh)(rows()))


@slow
def test_ctrl_c_waits_for_the_end_of_the_step():
    script = os.getpid()
    pending = [True]

    def interrupting(x):
        if os.getpid() == script and pending and pending.pop():
            signal.raise_signal(signal.SIGINT)
        return x.clone()

    step, calm = probed_step(custom_op("interrupting", interrupting)), probed_step(torch.clone)
    with pytest.raises(KeyboardInterrupt):
        step(rows())
    calm(rows())
    assert_close(step(rows(1)), calm(rows(1)))
    assert_close(step.full_state_dict(), calm.full_state_dict())


@slow
def test_a_killed_worker_is_named_and_new_ones_can_start(workers):
    def dying(x):
        if os.getpid() == worker:
            os.kill(worker, signal.SIGKILL)
        return x.clone()

    (worker,) = workers.pids
    model = shardir.distribute(Probe(custom_op("dying", dying)), Mesh(dp=2))
    with pytest.raises(ShardirError, match=rf"rank 1 \(process {worker}\) was killed by SIGKILL"):
        backward(model)
    with pytest.raises(ShardirError, match="was killed"):  # rank 0's copy may be half updated
        model.layers[0].weight.full_tensor()
    with pytest.raises(ShardirError, match="was killed"):  # before torch.save opens its file
        model.state_dict()
    start_two(automatic=False)
    assert_parity(partial(Probe, torch.tanh), rows, Mesh(dp=2))


@slow
def test_stopping_waits_for_a_save_and_ends_the_workers(workers, tmp_path):
    with workers:
        step = probed_step(torch.tanh, zero=3)
        expected = step.full_state_dict()
        step.save(tmp_path, background=True)
    assert not any(map(psutil.pid_exists, workers.pids))
    with pytest.raises(ShardirError, match="workers have been stopped"):
        step(rows())
    simulated = probed_step(torch.tanh)
    simulated.load(tmp_path)
    assert_close(simulated.full_state_dict(), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shardir.start(0), "positive integer"),
        (lambda: shardir.start(2, mesh=Mesh(dp=4)), "has 4 ranks, and not 2"),
        (lambda: shardir.start(2, zero=5), "zero=5 is not valid"),
        (lambda: shardir.start(2, clip_grad_norm=1.0), "the loop is yours"),
        (lambda: shardir.distribute(mlp(), Mesh(dp=4)), "4 ranks, but 2 have been started"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(ShardirError, match=message):
        call()
