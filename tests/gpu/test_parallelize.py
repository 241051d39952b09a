"""The main job on one device, from tracing to exported weights."""

from functools import partial

import pytest
import torch

import shardir
from shardir import Mesh, ShardirError
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import body_ops
from tests import loops
from tests import test_changing_loops as changing
from tests import test_optimizers as optimizers
from tests import test_own_loop as own_loop
from tests.gpu.cases import Decoder, backends, tokens
from tests.gpu.scenarios import whole_job
from tests.models import Words, llama, words
from tests.parity import (
    Eager,
    adamw,
    assert_close,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)
from tests.test_autocast import EPS, Net, assert_same_changes, rows
from tests.test_debugging import Fragile, examples, paths_in
from tests.zoo import text

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", backends())
def test_parallelize_evaluate_and_resume_with_each_back_end(backend, device, tmp_path, caplog):
    whole_job(Mesh(dp=1), tmp_path, device=device, backend=backend)
    assert device == "cpu" or "without CUDA graphs" not in caplog.text


@pytest.mark.parametrize("backend", backends("eager", "cudagraphs"))
def test_tiles_and_recomputation_by_tensor(backend, device, tmp_path):
    options = dict(tiles=3, recompute="auto", cluster={"base": "h100", "memory": 1})
    step = whole_job(Mesh(dp=1), tmp_path, device=device, backend=backend, **options)
    assert "dist.tiles" in str(step.program) and "shardir.savings" in str(step.program)


@pytest.mark.parametrize("backend", backends())
def test_dynamic_shapes_and_numbers_with_each_back_end(backend, device):
    def batch(rows, length):
        return {**words(rows, length), "count": rows * length}

    def loss(model, batch):
        return model(batch["ids"], batch["labels"]) / batch["count"]

    step = parallel_step(
        Words, partial(batch, 4, 6), Mesh(dp=1), loss=loss, device=device, backend=backend
    )
    eager = eager_step(Words, loss=loss)
    for turn, shape in enumerate(
        [(4, 6), *[(3, 9), (5, 4)] * 4]
    ):  # each comes often enough to be replayed
        assert_same_steps(step, eager, partial(batch, *shape), [turn])
    assert step.compiles == 2


def test_parallelize_a_model_and_a_batch_that_are_on_the_device(device):
    def batch():
        return tuple(tensor.to(device) for tensor in tokens())

    assert_parity(lambda: Decoder().to(device), batch, Mesh(dp=1), device=device)


def test_autocast_has_the_policy_of_the_device(device):
    def loss(model, x):
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            return model(x)

    model, eager = seeded(Net), seeded(Net).to(device)
    step = shardir.parallelize(
        model, rows(), Mesh(dp=2), optimizer=sgd(model), loss=loss, zero=3, device=device
    )
    assert_close(step(rows()), Eager(eager, sgd(eager), loss)(rows().to(device)), rtol=4 * EPS)
    assert_same_changes(model, eager.cpu(), seeded(Net).state_dict())
    softmaxes = {
        tensor_of(op.results[0]).dtype
        for op in body_ops(step.program.module)
        if op.name == "aten._softmax"
    }
    assert softmaxes == {"bf16" if device == "cpu" else "f32"}


def test_parallelize_and_export_a_llama_on_simulated_ranks(device, tmp_path):
    step = assert_parity(
        partial(llama, True), text, Mesh(dp=2, tp=2), plan="megatron", zero=3, device=device
    )
    step.save_pretrained(tmp_path)
    exported, ids = type(llama()).from_pretrained(tmp_path), seeded(text)["input_ids"]
    assert_close(step.evaluate({"input_ids": ids}).logits, exported(ids).logits.detach(), atol=1e-4)


@pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")
@pytest.mark.parametrize("backend", backends("eager", "cudagraphs"))
def test_skipping_anomaly_detection_and_the_profiler(backend, device):
    step = parallel_step(
        Fragile, examples, Mesh(dp=1), adamw, skip_nonfinite=True, device=device, backend=backend
    )
    eager, bad = eager_step(Fragile, adamw), examples(knobs=(0, -1e9))
    assert_same_steps(step, eager, examples, range(3))
    step(bad)
    assert step.skipped
    with (
        torch.autograd.detect_anomaly(),
        pytest.raises(ShardirError, match=r"aten\.log gives NaN .* 'first'"),
    ):
        step(bad)
    with torch.profiler.profile() as profile:
        assert_same_steps(step, eager, examples, [3])
    assert ("module::first" if backend == "eager" else "shardir::rank 0") in paths_in(profile)


def test_a_loop_that_changes_things(device):
    for loop in (
        changing.buffers_filled,
        changing.unfreezing,
        changing.weights_written,
        changing.states_restored,
    ):
        loops.compare(loop, lambda: loops.Net().to(device), Mesh(dp=2), zero=3, device=device)


@pytest.mark.parametrize("name", ["Adafactor", "Muon and AdamW"])
def test_an_optimizers_own_code(name, device, tmp_path):
    placement = {"mesh": Mesh(dp=2), "zero": 1, "device": device}
    optimizers.through_a_checkpoint(
        optimizers.OPTIMIZERS[name], placement, placement | {"zero": 3}, tmp_path
    )


def test_an_own_loop_and_generation(device):
    own_loop.compare(own_loop.plain_loop, zero=1, device=device)
    model, ids = (
        shardir.distribute(seeded(llama), Mesh(tp=2), plan="megatron", device=device),
        seeded(text)["input_ids"],
    )
    tokens = model.generate(ids.to(device), max_new_tokens=4)
    assert torch.equal(tokens.cpu(), seeded(llama).generate(ids, max_new_tokens=4))
