"""Real processes over gloo. `tests/ranks.py` has the checks that they run."""

import pytest

from shardir import Mesh
from tests.launcher import finish, free_port, script_on_processes, start_torchrun
from tests.models import Words, words
from tests.parity import adamw, assert_same_steps, eager_step, parallel_step, seeded


def test_two_processes(tmp_path):
    step, eager = (
        parallel_step(Words, words, Mesh(dp=2, tp=2), adamw, plan="megatron"),
        eager_step(Words, adamw),
    )
    step(seeded(words))
    step.save(tmp_path / "simulated")
    checks = [
        "llamas",
        "rank_0s_weights",
        "disagreements",
        "results_are_the_callers_own",
        "local_rows",
    ]
    checks += ["a_solver_out_of_time", "checkpoints", "fsdp2s_checkpoint"]
    output = script_on_processes("tests.ranks", 2, tmp_path, *checks, timeout=600)
    assert output.count(" passed on rank") == 2 * len(checks) and "simulating" not in output
    step.load(tmp_path / "real")
    eager(seeded(words))
    eager(seeded(words, 100))
    assert_same_steps(step, eager, words)


@pytest.mark.slow
def test_two_nodes(tmp_path):
    flags = ["--nnodes=2", "--nproc-per-node=1", f"--master-port={free_port()}"]
    nodes = [
        start_torchrun("tests.ranks", tmp_path, "through_text", flags=[*flags, f"--node-rank={n}"])
        for n in range(2)
    ]
    for rank, node in enumerate(nodes):
        assert f"passed on rank {rank}" in finish(node)
