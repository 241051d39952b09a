"""Real ranks over NCCL: on a GPU each, or else sharing those that there are. scenarios.py has what they run."""

import json

import pytest

from tests.launcher import finish, free_port, script_on_processes, start_torchrun, torchrun

pytestmark = pytest.mark.gpu

SCRIPT = "tests.gpu.scenarios"
SECONDS = 180
"""Well under NCCL's timeout, so a launch that waits for it fails."""


@pytest.fixture
def run(device, tmp_path):
    """Runs a scenario. One that is about how the job ends needs `launcher=torchrun`, which is slower to start."""

    def run(scenario, ranks=2, check=True, launcher=script_on_processes, **options):
        arguments = (scenario, device, tmp_path, json.dumps(options))
        output = launcher(SCRIPT, ranks, *arguments, timeout=SECONDS, check=check)
        assert output.count("passed on rank") == ranks * check, output
        assert not check or "destroy_process_group() was not called" not in output
        return output

    return run


@pytest.fixture
def cuda_only(device):
    if device == "cpu":
        pytest.skip("has no counterpart on the CPU")


def test_2_ranks_dp(run):
    run("train", axes={"dp": 2}, zero=0)


def test_2_ranks_zero_3(run):
    run("train", axes={"dp": 2}, zero=3)


def test_2_ranks_tp(run):
    run("train", axes={"tp": 2})


def test_2_ranks_pp(run):
    run("train", axes={"pp": 2}, microbatches=2)


def test_2_ranks_zero_bubble(run):
    run("train", axes={"pp": 2}, microbatches=4, schedule="zero-bubble")


@pytest.mark.parametrize("method", ["ring", "ulysses"])
def test_2_ranks_cp(run, method):
    run("train", axes={"cp": 2}, zero=1, context_parallel=method)


def test_2_ranks_ep(run):
    run("experts")


def test_4_ranks_dp_and_tp(run):
    run("train", 4, axes={"dp": 2, "tp": 2}, zero=3, sequence_parallel=True)


def test_4_ranks_dp_and_pp(run):
    run("train", 4, axes={"dp": 2, "pp": 2}, zero=1, microbatches=2)


def test_4_ranks_zero_groups(run):
    run("train", 4, axes={"dp": 4}, zero=3, zero_group=2, microbatches=2)


@pytest.mark.real_gpu
def test_2_ranks_with_cuda_graphs_alive_at_exit(run, device):
    output = run("train", axes={"dp": 2}, zero=3, backend="cudagraphs", launcher=torchrun)
    assert device == "cpu" or "without CUDA graphs" not in output


def test_2_ranks_with_complex_parameters_under_zero(run):
    run("complex_parameters")


@pytest.mark.real_gpu
def test_2_ranks_step_without_a_host_sync(run, cuda_only):
    run("no_host_sync")


def test_ranks_out_of_step_all_raise(run):
    run("out_of_step")


def test_a_crash_on_one_rank_ends_the_job(run):
    assert "no room" in run("crash", check=False, launcher=torchrun)


def test_a_caught_error_on_one_rank_wakes_the_other(run):
    run("caught_crash")


@pytest.mark.real_gpu
def test_a_failed_capture_on_one_rank_falls_back_on_all(run, cuda_only):
    run("failed_capture")


@pytest.mark.real_gpu
def test_the_timeout_covers_replays(run):
    output = run("silent_replay", check=False, launcher=torchrun)
    assert "replaying" in output and "timeout" in output.partition("replaying")[2].lower()


def test_ranks_on_one_gpu_are_refused(run, cuda_only):
    run("one_gpu_for_all")


def test_a_restart_on_two_nodes(device, tmp_path):
    flags = ["--nnodes=2", "--nproc-per-node=1", "--max-restarts=1", f"--master-port={free_port()}"]
    nodes = [
        start_torchrun(SCRIPT, "restart", device, tmp_path, flags=[*flags, f"--node-rank={node}"])
        for node in range(2)
    ]
    try:
        for rank, node in enumerate(nodes):
            assert f"passed on rank {rank}" in finish(node, 2 * SECONDS)  # it starts twice
    finally:
        for node in nodes:
            node.terminate()
