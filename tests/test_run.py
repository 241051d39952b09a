"""`shardir-run` as a command: its input and output, its failures and restarts, and several nodes."""

import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh
from shardir.comm.workers.nodes import rank_if_invited
from shardir.tools import run
from shardir.tools.run_flags import keywords_of, parse_flags
from tests.emulation import is_emulated
from tests.launcher import ROOT, free_port
from tests.parity import assert_close, seeded

slow = pytest.mark.slow

RESUMING = ROOT / "tests" / "scripts" / "resuming.py"
SECONDS_TO_NOTICE = 10


@contextmanager
def running(*arguments, before=(), **variables):
    """Yields a `shardir-run`. No process of it outlives the block."""
    emulator = [
        "-c",
        "import tests, runpy; runpy.run_module('shardir.tools.run', None, '__main__')",
    ]
    program = emulator if is_emulated() else ["-m", "shardir.tools.run"]
    command = [*before, sys.executable, *program, *map(str, arguments)]
    variables = (
        os.environ
        | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), "EMULATED_GPUS": "4"}
        | variables
    )
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with psutil.Popen(command, env=variables, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in family_of(process):
                    each.kill()


def family_of(process):
    return [process, *process.children(recursive=True)]


def read_until(process, text):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if text in line:
            return "".join(lines)
    raise AssertionError(f"it never printed {text!r}:\n{''.join(lines)}")


def assert_all_end(processes):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + SECONDS_TO_NOTICE
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline, [each for each in processes if is_running(each)]
        time.sleep(0.05)


def trained(steps):
    """The model of `resuming.py` after some steps, in eager PyTorch."""
    model = seeded(lambda: nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 4)))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step in range(1, steps + 1):
        batch = torch.randn(8, 6, generator=torch.Generator().manual_seed(step))
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def saved_step(folder):
    """Returns the step of a checkpoint, after checking that it holds that step's weights."""
    model = shardir.distribute(trained(0), Mesh(dp=1), device="cpu")
    step = shardir.load(folder, model, torch.optim.Adam(model.parameters()))
    for weight, expected in zip(model.parameters(), trained(step).parameters(), strict=True):
        assert_close(weight.full_tensor(), expected.detach(), atol=1e-4)
    return step


def test_flags_become_the_keywords_of_distribute():
    line = "--nproc_per_node 4 --mesh=dp=2,tp=2 --zero 3 --sequence-parallel --no-skip-rows "
    line += "--recompute a.*,b --memory-limit 80GB --microbatches=auto train.py --zero 1"
    flags = parse_flags(line.split())
    assert keywords_of(flags) == {
        **dict(mesh=Mesh(dp=2, tp=2), zero=3, sequence_parallel=True, skip_rows=False),
        **dict(recompute=["a.*", "b"], memory_limit="80GB", microbatches="auto"),
    }
    assert run._ranks_on_node(parse_flags(["--mesh=dp=2,tp=3", "train.py"])) == 6
    assert flags.training_script_args == ["--zero", "1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--zero=7", RESUMING], "zero=7 is not valid"),
        (["--mesh=dp=2", "--nproc-per-node=3", RESUMING], "has 2 ranks, and not 3"),
        (["--nproc-per-node=0", RESUMING], "positive integer"),
        (["--plan=missing.json", RESUMING], "cannot read the plan"),
        (["missing.py"], "cannot open missing.py"),
    ],
)
def test_bad_flags_start_nothing(arguments, message, capsys):
    assert run.main(list(map(str, arguments))) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("shown", "rank"), [(b"k" * 32, 5), (b"x" * 32, 0), (b"k", 0)])
def test_only_a_worker_with_the_jobs_key_is_admitted(shown, rank):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(shown + (5).to_bytes(4))
        theirs.shutdown(socket.SHUT_WR)
        assert rank_if_invited(ours, b"k" * 32) == rank


@slow
def test_the_script_has_its_input_its_debugger_and_its_exit_code(tmp_path):
    (tmp_path / "beside.py").write_text("STATUS = 7")
    (script := tmp_path / "train.py").write_text(
        "import os, sys, beside\n"
        "print(__name__, sys.argv[1:], input(), 'RANK' in os.environ, flush=True)\n"
        "breakpoint()\n"
        "sys.exit(beside.STATUS)\n"
    )
    with running("--nproc-per-node=2", script, "--zero=1") as process:
        output, _ = process.communicate("typed\np 6 * 7\ncontinue\n", timeout=120)
    assert output.count("__main__ ['--zero=1'] typed False") == 1 and "(Pdb) 42" in output
    assert process.returncode == 7


@slow
def test_a_traceback_is_that_of_python(tmp_path):
    (script := tmp_path / "train.py").write_text("def train():\n    1 / 0\ntrain()\n")
    expected = subprocess.run([sys.executable, script], capture_output=True, text=True)
    with running("--nproc-per-node=2", script) as process:
        assert process.communicate(timeout=120)[0] == expected.stderr
    assert process.returncode == expected.returncode


@slow
def test_a_failed_run_restarts_from_its_checkpoint(tmp_path):
    with running("--mesh=dp=2", "--max-restarts=1", RESUMING, tmp_path, 5, FAIL_AT="3") as process:
        output, _ = process.communicate(timeout=300)
    assert re.findall(r"starts after step (\d)", output) == ["0", "3"]
    assert process.returncode == 0 and saved_step(tmp_path) == 5


@slow
def test_ctrl_c_ends_the_script_and_its_workers(tmp_path):
    with running("--mesh=dp=2", RESUMING, tmp_path, 10**6) as process:
        read_until(process, "step 3")
        family = family_of(process)
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=SECONDS_TO_NOTICE)
        assert_all_end(family)
    assert "KeyboardInterrupt" in output and "shardir.comm.groups.PeerError" not in output
    assert process.returncode == -signal.SIGINT and saved_step(tmp_path) >= 2


def drawn_kills():
    """Yields how many ranks run, whether the kill comes while they start, its delay, and its victim."""
    rng = random.Random(0)
    for _ in range(50):
        ranks = rng.choice([2, 2, 3])
        is_early = rng.random() < 0.2
        yield ranks, is_early, rng.uniform(0, 5 if is_early else 0.3), rng.choice(range(ranks))


@slow
@pytest.mark.parametrize(
    "first", [pytest.param(0, marks=pytest.mark.any_device), *range(5, 50, 5)], ids="from {}".format
)
def test_kills_leave_no_hang_no_orphan_and_no_damaged_checkpoint(first, tmp_path):
    for ranks, is_early, delay, victim in list(drawn_kills())[first : first + 5]:
        with running(
            f"--nproc-per-node={ranks}", RESUMING, tmp_path, 10**6, DP=str(ranks)
        ) as process:
            while len(family_of(process)) < ranks:
                time.sleep(0.01)
            if not is_early:
                read_until(process, "starts after")
                read_until(process, "step")
            time.sleep(delay)
            family = family_of(process)
            family[victim].kill()
            assert_all_end(family[1:])
            # A script that is still importing its libraries raises only when it needs the workers.
            output, _ = process.communicate(timeout=120 if is_early else SECONDS_TO_NOTICE)
        assert process.returncode != 0
        named = rf"PeerError: .*\(process {family[victim].pid}\) was killed by SIGKILL"
        assert not victim or re.search(named, output), output
        if (tmp_path / ".metadata").exists():
            saved_step(tmp_path)


@contextmanager
def two_hosts():
    """Yields the names of two network namespaces, which are also those of their interfaces."""
    names = [f"sd{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def ip(command):
        return subprocess.run(["ip", *command.split()], capture_output=True).returncode == 0

    with ExitStack() as stack:
        for name in names:
            if not shutil.which("ip") or not ip(f"netns add {name}"):
                pytest.skip("needs the right to make network namespaces")
            stack.callback(ip, f"netns delete {name}")
        assert ip("link add {0} netns {0} type veth peer name {1} netns {1}".format(*names))
        for host, name in enumerate(names, 1):
            assert ip(f"-n {name} address add 10.213.0.{host}/24 dev {name}")
            assert ip(f"-n {name} link set {name} up") and ip(f"-n {name} link set lo up")
        yield names


@contextmanager
def on_two_nodes(hosts, *arguments, **variables):
    common = ["--nnodes=2", "--master-addr=10.213.0.1", f"--master-port={free_port()}"]
    variables |= {"SHARDIR_SHARED_MEMORY": "0"}
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                running(
                    *(*common, f"--node-rank={index}", *arguments),
                    before=["ip", "netns", "exec", host],
                    **variables | {"GLOO_SOCKET_IFNAME": host},
                )
            )
            for index, host in enumerate(hosts)
        ]


@slow
def test_two_nodes_train_and_restart(tmp_path):
    arguments = ["--nproc-per-node=2", "--max-restarts=1", RESUMING, tmp_path, 5]
    with two_hosts() as hosts, on_two_nodes(hosts, *arguments, DP="4", FAIL_AT="3") as nodes:
        first, second = (node.communicate(timeout=500)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], first + second
    assert re.findall(r"starts after step (\d)", first) == ["0", "3"] and "step" not in second
    assert len(list(tmp_path.glob("*.distcp"))) == 4 and saved_step(tmp_path) == 5


@slow
def test_a_node_that_falls_silent_is_named(tmp_path):
    with two_hosts() as hosts, on_two_nodes(hosts, RESUMING, tmp_path, 10**6) as nodes:
        read_until(nodes[0], "step 3")
        families = [each for node in nodes for each in family_of(node)[1:]]
        subprocess.run(["ip", "-n", hosts[1], "link", "set", hosts[1], "down"], check=True)
        start = time.monotonic()
        read_until(nodes[0], "rank 1 (on 10.213.0.2) has died, or can no longer be reached")
        assert time.monotonic() - start < SECONDS_TO_NOTICE
        assert_all_end(families)
    assert saved_step(tmp_path) >= 2
