"""What rests on the host gives the one-device answer. `gpu/test_offload.py` measures the memory."""

from functools import partial

import pytest

import shardir
from shardir import Mesh, PassManager, Program, ShardirError, ir
from shardir.passes.cost import estimate
from shardir.passes.unfolding import unfold_stacks
from tests.deep import STACKS, Stack, points
from tests.parity import (
    adamw,
    assert_close,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
)
from tests.test_blocks import big_llama

ALL = ["optimizer", "weights", "activations"]
CASES = {
    "one device": dict(mesh=Mesh(dp=1), clip_grad_norm=0.05),
    "zero1": dict(mesh=Mesh(dp=2), zero=1),
    "zero3": dict(mesh=Mesh(dp=2, tp=2), zero=3, plan="megatron", recompute=["layers.*"]),
    "stages": dict(mesh=Mesh(pp=2), microbatches=2),
}


def host_states(program):
    return {state.role for state in ir.states_of(program.module).values() if state.is_on_host}


@pytest.mark.any_device
@pytest.mark.sampled(count=2)
@pytest.mark.parametrize("large_bytes", [0, 1 << 40], ids=["folded", "flat"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["dropout", "tied", "alternating"])
def test_offloading_everything_matches_eager(name, case, large_bytes, monkeypatch):
    monkeypatch.setattr(unfold_stacks, "LARGE_BYTES", large_bytes)
    rng = "shard" if case == "stages" else "exact"
    make = Stack if case == "stages" and name == "dropout" else STACKS[name][0]
    step = assert_parity(make, points, optimizer=adamw, offload=ALL, rng=rng, **CASES[case])
    assert host_states(step.program) == {"parameter", "moment"}
    assert "optimizer, weights, activations, in up to" in str(step.report())


@pytest.mark.any_device
def test_a_checkpoint_moves_between_the_host_and_the_device(tmp_path):
    eager = eager_step(Stack, adamw)
    step = parallel_step(Stack, points, Mesh(dp=2), adamw, offload=ALL, zero=3)
    for turn, options in enumerate([{}, {"offload": ["optimizer", "weights"]}]):
        assert_same_steps(step, eager, partial(points, 5 + turn), [turn])
        step.save(tmp_path / str(turn))
        step = parallel_step(Stack, points, Mesh(tp=2), adamw, plan="megatron", **options)
        step.load(tmp_path / str(turn))
    assert_same_steps(step, eager, points, [2])
    assert_close(step.evaluate(x := points(3)), eager.model.eval()(x).detach())


@pytest.mark.slow
def test_a_limit_offloads_only_what_it_must():
    program = big_llama(8, Mesh(dp=1))  # with 1 GB of weights, and 6 GB for the optimizer
    chosen = []
    for limit in ("60GB", "6GB", "3.2GB"):
        compiled = PassManager.parse(f"auto-parallel{{memory_limit={limit}}}").run(program.clone())
        chosen.append(host_states(Program.parse(str(compiled))))
        assert estimate(compiled.module).peak_bytes <= ir.options_of(compiled.module).memory_limit
    assert chosen == [set(), {"master", "moment"}, {"master", "moment", "parameter"}]


def test_a_limit_on_the_cpu_offloads_nothing():
    with pytest.raises(ShardirError, match="no plan fits"):
        parallel_step(Stack, points, Mesh(dp=1), adamw, memory_limit=9000, device="cpu")
    model = seeded(Stack)
    program = shardir.export(model, points(), Mesh(dp=1), optimizer=adamw(model), memory_limit=9000)
    assert "Offloaded" in str(program.report())


def test_an_unknown_kind_is_refused():
    with pytest.raises(ShardirError, match="offload must be a list of 'optimizer', 'weights'"):
        parallel_step(Stack, points, Mesh(dp=1), offload=["gradients"])
