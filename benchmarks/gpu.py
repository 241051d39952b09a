"""Step time on one GPU, in bf16 with fp32 masters, from saved programs.

    python -m benchmarks.gpu DIRECTORY

Programs that are not in the directory yet are exported first, which needs no GPU.
"""

import argparse
import math
import random
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardir
from benchmarks import peers
from benchmarks.models import WORKLOADS, Workload, blocks, llama3_8b
from benchmarks.race import WARM_UP, print_table
from shardir.backend.compile import BACKENDS, compile_rank
from shardir.backend.env import Env
from shardir.comm.world import connect
from shardir.dialects.convention import convention_of

RATE = 1e-4
CASES = {
    "small": (WORKLOADS["small"], {"dp": 1}, {}),
    "370m": (Workload("llama", 2048, 8192, 32, 8, 32000, length=2048, layers=4), {"dp": 1}, {}),
    "8b-rank0": (llama3_8b(rows=16), {"dp": 8, "tp": 8}, {"plan": "megatron", "zero": 3}),
}


def export(name, path):
    workload, axes, options = CASES[name]
    model = workload.skeleton()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    program = shardir.export(
        model,
        workload.batch(),
        shardir.Mesh(**axes),
        optimizer=optimizer,
        precision="bf16",
        **options,
    )
    path.write_text(str(program))


def with_masters(model, mode=None):
    """Plain PyTorch with the same arithmetic as ours. `mode` is torch.compile's."""
    masters = [parameter.detach().clone() for parameter in model.parameters()]
    for parameter, master in zip(model.parameters(), masters, strict=True):
        parameter.data, master.grad = parameter.data.bfloat16(), torch.empty_like(master)
    parameters, optimizer = (
        list(model.parameters()),
        torch.optim.AdamW(masters, lr=RATE, fused=True),
    )
    forward = torch.compile(model, mode=mode, dynamic=False) if mode else model

    def step(batch):
        loss = forward(**batch).loss
        loss.backward()
        with torch.no_grad():
            torch._foreach_copy_([master.grad for master in masters], [p.grad for p in parameters])
            optimizer.step()
            torch._foreach_copy_(parameters, masters)
        model.zero_grad()
        return loss.detach().clone()

    return step


def one_rank(workload, text):
    def model():
        with torch.device("cuda"):
            return workload.model()

    makers = {
        "PyTorch, eager": lambda: with_masters(model()),
        "PyTorch, torch.compile": lambda: with_masters(model(), "default"),
        "PyTorch, torch.compile with CUDA graphs": lambda: with_masters(model(), "reduce-overhead"),
    }
    for backend in BACKENDS:
        makers[f"shardir, {backend}"] = lambda backend=backend: shardir.Step(
            shardir.Program.parse(text), state=model().state_dict(), backend=backend
        )
    return makers


def dtensor_rank(workload, axes):
    mesh, model = (
        init_device_mesh("cuda", tuple(axes.values()), mesh_dim_names=tuple(axes)),
        workload.skeleton(),
    )
    peers.shard_with_dtensor(model, mesh["tp"])
    for module in (*blocks(model), model):
        fully_shard(module, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    for parameter in model.to_empty(device="cuda").parameters():
        parameter.detach().to_local().normal_(std=0.02)
    for buffer in model.buffers():
        buffer.uniform_()
    groups = {}
    for parameter in model.parameters():
        groups.setdefault(parameter.device_mesh, []).append(parameter)
    optimizer = torch.optim.AdamW(
        [{"params": group} for group in groups.values()], lr=RATE, fused=True
    )

    def step(batch):
        loss = model(**{key: rows.chunk(axes["dp"])[0] for key, rows in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def our_rank(program, axes, backend):
    """Below `Step`, whose ranks would first compare their programs."""
    world, coords = connect(program.mesh, "cuda"), program.mesh.coords(0)
    env = Env(world.device, comm=world.comm(0))
    env.given = lambda _, layout: (
        0.02 * torch.randn(layout.local_shape(coords), device=world.device)
    )
    rank = compile_rank(program.module, 0, env, backend)
    rank.startup()
    defaults = [entry.default for entry in convention_of(program.module).hyperparameters]
    return lambda batch: rank.step(
        *(rows.chunk(axes["dp"])[0] for rows in batch.values()), *defaults
    )[0]


def faked_rank(workload, text, axes):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=math.prod(axes.values()))
    shardir.PassManager.parse("auto-parallel").run(program := shardir.Program.parse(text))
    ours = {
        f"shardir, {b}": lambda b=b: our_rank(program, axes, b) for b in ("eager", "cudagraphs")
    }
    return {"PyTorch, DTensor and FSDP2": lambda: dtensor_rank(workload, axes), **ours}


def timed(step, batch):
    torch.cuda.synchronize()
    start = time.perf_counter()
    loss = step(batch)
    torch.cuda.synchronize()
    return time.perf_counter() - start, float(loss)


def measure(name, text, rounds):
    workload, axes, _ = CASES[name]
    is_real = math.prod(axes.values()) == 1
    batch = {key: rows.cuda() for key, rows in workload.batch().items()}
    steps, runs, peaks = {}, {}, {}
    for label, make in (
        one_rank(workload, text) if is_real else faked_rank(workload, text, axes)
    ).items():
        before = torch.cuda.memory_allocated()
        steps[label] = make()
        runs[label] = [timed(steps[label], batch)]
        torch.cuda.reset_peak_memory_stats()  # after autotuning, and before any CUDA graph is recorded
        runs[label] += [timed(steps[label], batch) for _ in range(WARM_UP - 1)]
        peaks[label] = torch.cuda.max_memory_allocated() - before
        torch.cuda.empty_cache()
    for turn in range(rounds):
        for label in random.Random(turn).sample(list(steps), len(steps)):
            runs[label].append(timed(steps[label], batch))
    report(name, runs, peaks, is_real)


def report(name, runs, peaks, is_real):
    """The first contender is the reference. With faked communication the losses mean nothing."""
    medians = {
        label: statistics.median(seconds for seconds, _ in run[WARM_UP:])
        for label, run in runs.items()
    }
    reference, losses = (
        next(iter(medians.values())),
        {label: run[WARM_UP][1] for label, run in runs.items()},
    )
    rows = [
        [label, f"{1e3 * seconds:.1f}", f"{seconds / reference:.2f}", f"{peaks[label] / 1e9:.2f}"]
        + [f"{losses[label]:.3f}"] * is_real
        for label, seconds in medians.items()
    ]
    print_table(
        [f"{name}, {torch.cuda.get_device_name()}", "ms", "ratio", "peak GB"]
        + ["loss of step 4"] * is_real,
        rows,
    )
    if is_real and not math.isclose(min(losses.values()), max(losses.values()), rel_tol=1e-2):
        raise SystemExit(f"the losses differ: {losses}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        if not (path := arguments.directory / f"{name}.mlir").exists():
            export(name, path)
        if torch.cuda.is_available():
            measure(name, path.read_text(), arguments.rounds)
        else:
            print(f"{path} is ready; run this command on a machine with a GPU to time it")


if __name__ == "__main__":
    main()
