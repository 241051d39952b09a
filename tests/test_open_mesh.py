"""Calls that leave the mesh out choose one, say which, and give the one-device result."""

import logging
import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import shardir
from shardir import Cluster, Mesh, ShardirError
from shardir.dialects.fingerprint import fingerprint
from shardir.passes.planning.search import PlanSearch
from shardir.session.meshes.hardware import cluster_at_hand
from shardir.session.own_loop.distribution import session_of
from tests import test_random_options as random_options
from tests.launcher import on_processes
from tests.loops import plain
from tests.models import Words, llama, words
from tests.parity import adamw, assert_close, assert_parity, call, parallel_step, seeded, sgd
from tests.placed import Placed, tokens
from tests.zoo import text

SLOW_MATH = {"base": "h100", "single_flops": 1e6, "launch": 0, "latency": 0, "node_hop": 0}
"""Hardware on which even a tiny model is worth splitting."""


@contextmanager
def world_of(size):
    """Has the simulator stand for a job of that many processes."""
    with (
        mock.patch("shardir.api.parallelize.world_size", lambda: size),
        mock.patch("shardir.api.distribute.world_size", lambda: size),
    ):
        yield


@contextmanager
def choices():
    """Gives a list that gets the keywords of each logged choice, as Python reads them."""
    found = []

    class Reader(logging.Handler):
        def emit(self, record):
            if keywords := record.getMessage().partition("chose ")[2]:
                found.append(eval(f"dict({keywords})", {"shardir": shardir}))

    logging.getLogger("shardir").addHandler(reader := Reader())
    try:
        yield found
    finally:
        logging.getLogger("shardir").removeHandler(reader)


class Wide(nn.Module):
    """Its weights are so large beside its batch that `tp` sends less than `dp`."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(30, 62), nn.Linear(62, 30)

    def forward(self, x):
        return self.down(self.up(x).tanh()).square().mean()


def wide_rows(rows=4):
    return torch.randn(rows, 30)


def train(model, optimizer, batches):
    seen = []
    for batch in batches:
        optimizer.zero_grad()
        output = call(model, batch)
        loss = getattr(output, "loss", output)
        loss.backward()
        optimizer.step()
        seen.append(plain(loss))
    return seen + [plain(value) for value in model.state_dict().values()]


def assert_same_loop(make_model, batches, **options):
    """Evaluates, trains and evaluates beside eager PyTorch, and returns the distributed model."""
    results = []
    for prepare in (lambda model: model, partial(shardir.distribute, **options)):
        model = seeded(make_model)
        optimizer = adamw(model)
        prepare(model)
        results.append(train(model, optimizer, batches))
    assert_close(*reversed(results))
    return model


def test_one_process_gets_a_mesh_of_one():
    with choices() as logged:
        step = assert_parity(Wide, wide_rows, None, steps=1, device="cpu")
    assert step.program.mesh.size == 1
    assert logged[0]["cluster"]["base"] == "cpu" and logged[0]["cluster"]["node_size"] == 1


def test_the_logged_arguments_give_the_same_program():
    with world_of(2), choices() as logged:
        step = assert_parity(Wide, wide_rows, None, steps=2, cluster=SLOW_MATH)
    (arguments,) = logged
    assert arguments["mesh"] == Mesh(pp=1, dp=1, tp=2)
    assert step.local_state()["up.weight"].shape == (31, 30)
    again = parallel_step(Wide, wide_rows, cluster=SLOW_MATH, **arguments)
    assert fingerprint(again.program.module) == fingerprint(step.program.module)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 4, 64])
def test_the_choice_is_the_best_of_the_whole_ranking(rows):
    model = seeded(Words)
    batch = words(rows)
    ranking = shardir.rank_meshes(model, batch, 4, optimizer=sgd(model), cluster=SLOW_MATH)
    with world_of(4), choices() as logged:
        assert_parity(Words, partial(words, rows), None, cluster=SLOW_MATH)
    assert logged[0]["mesh"] == ranking[0].mesh


@pytest.mark.slow
def test_a_device_that_is_too_small_gets_zero_and_savings():
    cluster = SLOW_MATH | {"memory": 150e3}
    with world_of(4), choices() as logged:
        step = assert_parity(Words, partial(words, 64, 16), None, 2, adamw, cluster=cluster)
    assert logged[0]["memory_limit"] == 150e3
    assert shardir.passes.cost.estimate(step.program.module).peak_bytes <= 150e3


@pytest.mark.slow
def test_the_winners_plan_is_not_searched_again():
    meshes = []
    search = PlanSearch.__init__

    def noting(self, module, *arguments):
        meshes.append(shardir.ir.mesh_of(module))
        search(self, module, *arguments)

    with world_of(2), mock.patch.object(PlanSearch, "__init__", noting):
        parallel_step(partial(llama, num_hidden_layers=1), text, None, memory_limit="1GB")
    assert meshes and len(meshes) == len(set(meshes))


@pytest.mark.parametrize("memory", [80e9, 60e3], ids=["whole at first", "spread at first"])
def test_the_first_training_call_moves_the_state_to_its_mesh(memory):
    batches = [seeded(partial(wide_rows, rows), rows) for rows in (4, 4, 5)]
    with world_of(2), choices() as logged:
        model = assert_same_loop(Wide, batches, cluster=SLOW_MATH | {"memory": memory})
    state = session_of(model).state
    assert [each["mesh"] for each in logged] == [state.mesh] == [Mesh(pp=1, dp=1, tp=2)]
    assert state.shards[0]["up.weight"].shape == (31, 30)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, dict(precision="bf16"), dict(memory_limit="1GB")])
def test_a_run_resumes_and_evaluates_before_its_mesh_is_chosen(tmp_path, options):
    batches = [seeded(wide_rows, turn) for turn in range(4)]
    first = shardir.distribute(seeded(Wide), Mesh(tp=2), plan="megatron", **options)
    train(first, optimizer := adamw(first), batches[:2])
    shardir.save(tmp_path, first, optimizer)
    with torch.no_grad():
        evaluated = plain(first(batches[0]))
    expected = train(first, optimizer, batches[2:])

    with world_of(2), choices() as logged:
        model = shardir.distribute(seeded(Wide, 1), cluster=SLOW_MATH, **options)
        shardir.load(tmp_path, model, optimizer := adamw(model))
        tolerances = dict(rtol=0.02, atol=2e-3) if "precision" in options else {}
        with torch.no_grad():
            assert_close(plain(model(batches[0])), evaluated, **tolerances)
        assert_close(train(model, optimizer, batches[2:]), expected, **tolerances)
    assert [each["mesh"].size_of("tp") for each in logged] == [1, 2]


@pytest.mark.slow
def test_a_plan_that_splits_an_axis_serves_later_shapes():
    batches = [{key: x[:1, :length] for key, x in seeded(text).items()} for length in (6, 6, 5)]
    with world_of(4):
        make_model = partial(llama, num_hidden_layers=1)
        model = assert_same_loop(make_model, batches, cluster=SLOW_MATH)
    assert session_of(model).state.mesh.size == 4


@pytest.mark.slow
def test_manual_regions_are_traced_for_the_mesh_that_runs():
    with world_of(2):
        assert_parity(Placed, tokens, None, steps=2, cluster=SLOW_MATH)
        assert_same_loop(Placed, [seeded(tokens)] * 2, cluster=SLOW_MATH)


@pytest.mark.parametrize("options", [dict(plan={"up": "colwise"}), dict(stages=["down"])])
def test_options_of_one_mesh_need_that_mesh(options):
    for start in (partial(shardir.parallelize, batch=wide_rows()), shardir.distribute):
        with pytest.raises(ShardirError, match="belongs to one mesh; leave it out, or pass a mesh"):
            start(Wide(), **options)


def test_a_gpu_is_described_by_its_properties():
    def described(**properties):
        world = SimpleNamespace(
            device=torch.device("cuda", 0),
            run=lambda function: list(map(function, range(4))),
            all_gather_object=lambda value: [value],
        )
        found = SimpleNamespace(**properties)
        with mock.patch("torch.cuda.get_device_properties", lambda _: found):
            return cluster_at_hand(world)

    h100 = described(
        name="NVIDIA H100 80GB HBM3", major=9, multi_processor_count=132, total_memory=85e9
    )
    assert h100 == {"base": "h100", "memory": 76_500_000_000, "node_size": 4}
    small = Cluster.of(
        described(name="NVIDIA L4", major=8, multi_processor_count=58, total_memory=24e9)
    )
    assert small.half_flops < Cluster.of("a100").half_flops and small.node_bandwidth < 1e11


def _on_two_ranks():
    is_first = os.environ["RANK"] == "0"
    searches = mock.patch.object(PlanSearch, "trials", autospec=True, side_effect=PlanSearch.trials)
    with choices() as logged, searches as trials:
        assert_parity(Words, words, None, steps=2)
        step = assert_parity(Wide, wide_rows, None, steps=2, cluster=SLOW_MATH)
        batches = [seeded(wide_rows, turn) for turn in range(2)]
        model = assert_same_loop(Wide, batches, cluster=SLOW_MATH | {"memory": 60e3})
    assert step.program.mesh == session_of(model).state.mesh == Mesh(pp=1, dp=1, tp=2)
    assert len(logged) == 3 * is_first and trials.called == is_first
    assert not is_first or logged[0]["cluster"]["node_size"] == 2

    eager = seeded(Wide)
    model = shardir.distribute(seeded(Wide), local=True, cluster=SLOW_MATH)
    own = [batch.chunk(2)[not is_first] for batch in batches]
    assert_close(train(model, sgd(model), own), train(eager, sgd(eager), batches))


@pytest.mark.slow
@pytest.mark.any_device
def test_on_real_processes():
    on_processes(_on_two_ranks)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "dpo"])
def test_a_trainer_has_a_batch_for_each_process(tmp_path, name):
    from tests.trainers import CASES, make_trainer, on_one_device, outcome

    expected = on_one_device(name, tmp_path)
    path = str(tmp_path / "model")
    trainer = make_trainer(name, path, tmp_path / "open", 2, **CASES.get(name, {}))
    with world_of(2), choices() as logged:
        assert_close(outcome(shardir.distribute_trainer(trainer)), expected)
    assert logged[-1]["mesh"] == Mesh(pp=1, dp=2, tp=1)


large_bytes_is_restored = random_options.large_bytes_is_restored

OF_ANY_MESH = (
    *("master_grad", "skip_rows", "lazy", "batch_on", "shape", "own_loop", "dynamic", "passes"),
    *("background", "around", "time_limit", "tiles", "large_layers"),
)
PLACEMENT = {
    "reads_values": [False],
    **{name: random_options.PLACEMENT[name] for name in OF_ANY_MESH},
    "mesh": [None],
    "local": [False],
    "plan": ["auto", "megatron"],
    "zero": [None, None, 0, 1, 3],
    "microbatches": [None, None, 2, "auto"],
    "recompute": [None, ["blocks.*"]],
    "cluster": [None, SLOW_MATH, SLOW_MATH | {"node_bandwidth": 1e5}],
    "memory_limit": [None, "1GB"],
}


@pytest.mark.slow
@pytest.mark.any_device
@pytest.mark.parametrize("seed", range(14))
def test_random_options_without_a_mesh(seed, tmp_path):
    """Trains on two shapes, saves, and goes on in a job of another size."""
    draw = random_options.draw
    training = draw(seed, random_options.TRAINING, real=False, slow=False, pairs=False)
    reference = random_options.Reference(training)
    for turn, size in enumerate((2 + seed % 3, 2 + (seed + 1) % 3)):
        drawn = draw(f"{seed} {turn}", PLACEMENT, **vars(training))
        print(f"on {size} ranks: {vars(drawn)}")
        with world_of(size):
            step = random_options.step_of(drawn)
        if turn:
            step.load(tmp_path)
        rows, length = drawn.shape
        random_options.train(step, drawn, reference, (rows, length), 2 * turn)
        random_options.train(step, drawn, reference, (rows + 1, length + 1), 2 * turn + 1)
        random_options.evaluate(step, reference, drawn.shape)
        step.save(tmp_path).result()
