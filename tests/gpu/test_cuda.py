"""Saved programs on CUDA, beside eager PyTorch on the CPU. These need only torch and xdsl.

Without a card or the emulator, the same programs run on the CPU.
"""

import random

import pytest
import torch
import torch.distributed as dist

import shardir
from shardir.comm.simulation.simulator import Simulator
from shardir.comm.world import connect
from tests import reshard_cases
from tests.gpu.cases import CASES, backends, step_of
from tests.parity import assert_close, assert_same_steps, eager_step, seeded
from tests.test_backend import ATTENTIONS, check_attention

EXACT = [name for name in CASES if name != "convnet"]


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def check(name, **options):
    """Trains with a falling learning rate."""
    case = CASES[name]
    (step, optimizer), eager = (
        step_of(name, **options),
        eager_step(case.model, case.optimizer, **case.options),
    )
    tolerances = {"rtol": 2e-2, "atol": 4e-3} if "precision" in case.options else {}
    for turn in range(4):
        assert_same_steps(step, eager, case.batch, [turn], **tolerances)
        for group in (*optimizer.param_groups, *eager.optimizer.param_groups):
            group["lr"] *= 0.7


@pytest.mark.parametrize("name", EXACT)
def test_the_saved_programs_are_current(name):
    check(name, device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXACT)
def test_simulated_ranks_on_one_card(name):
    check(name, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", backends())
@pytest.mark.parametrize("name", ["decoder", "decoder_fp16"])
def test_one_rank_with_nccl(name, backend, nccl, caplog):
    check(name, backend=backend)
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_inductor_between_collectives():
    check("decoder_dp2_tp2", backend="inductor")


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_a_cuda_graph_draws_the_same_masks_and_follows_any_hyperparameter(caplog):
    (plain, first), (replayed, second) = (
        step_of("convnet"),
        step_of("convnet", backend="cudagraphs"),
    )
    for turn in range(6):
        batch = seeded(CASES["convnet"].batch, turn)
        assert_close(replayed(batch), plain(batch), f"step {turn}")
        first.param_groups[0]["momentum"] = second.param_groups[0]["momentum"] = (
            0.9 if turn < 3 else 0.5
        )
    assert_close(replayed.full_state_dict(), plain.full_state_dict())
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("backend", backends("eager", "cudagraphs"))
@pytest.mark.parametrize("name", ["decoder_fp16", "convnet"])
def test_a_checkpoint_rewinds_a_step_on_nccl(name, backend, nccl, tmp_path):
    step, _ = step_of(name, backend=backend)
    first, *later = (seeded(CASES[name].batch, turn) for turn in range(4))
    step(first)
    saving = step.save(tmp_path, extras={"row": 1}, background=True)
    losses, weights = [step(batch) for batch in later], step.full_state_dict()
    saving.result()
    assert step.load(tmp_path) == {"row": 1}
    assert_close([step(batch) for batch in later], losses)
    assert_close(step.full_state_dict(), weights)


@pytest.mark.gpu
def test_state_moves_between_meshes_and_devices(tmp_path):
    (sharded, _), (plain, _) = (
        step_of("decoder_dp2_tp2", device="cuda"),
        step_of("decoder", device="cpu"),
    )
    first, second = (seeded(CASES["decoder"].batch, turn) for turn in range(2))
    sharded(first)
    sharded.save(tmp_path / "checkpoint")
    plain.load(tmp_path / "checkpoint")
    parts = list(zip(*(rows.split([3, 1]) for rows in second), strict=True))
    assert_close(sharded(parts, local=True), plain(second))
    sharded.save_pretrained(tmp_path / "weights")
    fresh, _ = step_of("decoder_dp2_tp2", device="cuda")
    fresh.load(tmp_path / "weights")
    assert_close(fresh.full_state_dict(), plain.full_state_dict())


@pytest.mark.gpu
def test_every_collective_runs_on_nccl(nccl):
    group, x = (
        connect(shardir.Mesh(dp=1)).comm(0).world,
        torch.arange(6.0, device="cuda").bfloat16(),
    )
    outs = [x.clone(), x.clone(), *(torch.empty_like(x) for _ in range(3))]
    group.all_reduce(outs[0], "sum")()
    group.broadcast(outs[1], 0)()
    group.all_gather(outs[2], x, [6])()
    group.reduce_scatter(outs[3], x, [6], "max")()
    group.all_to_all(outs[4], x, [6], [6])()
    assert all(torch.equal(out, x) for out in outs)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
def test_random_reshards_on_one_card(seed):
    mesh = reshard_cases.random_mesh(random.Random(seed))
    reshard_cases.check_in(
        Simulator(mesh, torch.device("cuda", 0)), reshard_cases.cases_on(mesh, seed)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("case", ATTENTIONS, ids=str)
def test_attention_on_cuda(case):
    check_attention(case, "cuda")
