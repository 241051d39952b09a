"""`shardir-calibrate`: measures the machines at hand, and writes a file for `cluster=`."""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from shardir.api.parallelize import parallelize
from shardir.backend.collectives.interface import CommGroup
from shardir.comm.world import connect
from shardir.dialects.dist.mesh import Mesh
from shardir.passes.cost import Cluster, estimate
from shardir.support.errors import ShardirError
from shardir.support.files import write_atomically

_DTYPES = (torch.bfloat16, torch.float32, torch.float64)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "shardir-calibrate", description="Measures this hardware for the cost model."
    )
    parser.add_argument(
        "-o", "--output", default="cluster.json", metavar="FILE", help="default: cluster.json"
    )
    parser.add_argument(
        "--processes", type=int, help="default: one for each GPU, or else 2; ignored under torchrun"
    )
    flags = parser.parse_args(argv)
    if "RANK" not in os.environ:
        processes = (torch.cuda.device_count() or 2) if flags.processes is None else flags.processes
        if processes < 1:
            parser.error("--processes must be at least 1")
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
        ]
        return subprocess.call(
            [
                *launcher,
                f"--nproc-per-node={processes}",
                "-m",
                "shardir.tools.calibrate",
                "-o",
                flags.output,
            ]
        )
    try:
        cluster = measure()
        if dist.get_rank() == 0:
            write_atomically(flags.output, json.dumps(asdict(cluster), indent=2) + "\n")
            print(f"wrote {flags.output}")
    except ShardirError as error:
        sys.exit(f"shardir-calibrate: error: {error}")
    return 0


def measure() -> Cluster:
    """Every rank calls this, and all get the same figures.

    They measure at once, as they would train.
    """
    size = int(os.environ["WORLD_SIZE"])
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if size % node_size:
        raise ShardirError(
            f"{size} processes do not fill nodes of {node_size}; start as many on each node"
        )
    bench = _Bench(Mesh(network=size // node_size, node=node_size))
    if bench.on_gpu:
        properties = torch.cuda.get_device_properties(bench.device)
        name = properties.name
        memory = properties.total_memory
    else:
        name = "cpu"
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // node_size
    figures = {
        "base": "h100",
        "name": f"calibrated {name}",
        "memory": memory,
        "node_size": node_size,
    }
    # A shared machine's speed drifts, so the kernels are timed at several moments.
    first = bench.compute()
    links = bench.links()
    second = bench.compute()
    third = bench.compute()
    compute = {name: statistics.median((first[name], second[name], third[name])) for name in first}
    kernels = Cluster.of(bench.world.all_gather_object(figures | compute | links)[0])
    return replace(kernels, **bench.world.all_gather_object(bench.small_steps(kernels))[0])


class _Link(NamedTuple):
    hops: int
    """Of one round of a ring. A gather takes one round, and an all-reduce two."""
    all_reduce: float
    all_gather: float
    """The seconds of each for a few bytes."""
    bandwidth: float


class _Bench:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.world = connect(mesh)
        self.device = self.world.device
        self.on_gpu = self.device.type == "cuda"
        self.elements = 1 << (26 if self.on_gpu else 20)
        self.side = 4096 if self.on_gpu else 512

    def compute(self) -> dict[str, float]:
        large, other = (
            torch.randn(self.elements // 1024, 1024, device=self.device) for _ in range(2)
        )
        bandwidth = 3 * large.nbytes / self.seconds(lambda: large + other, repeats=10)
        repacking = self.repacking(self.flops(torch.float32, 0.0), bandwidth)
        flops = {dtype: self.flops(dtype, repacking / bandwidth) for dtype in _DTYPES}
        nonlinear = (
            lambda x: x.log_softmax(1),
            torch.tanh,
            F.silu,
            lambda x: F.rms_norm(x, [1024]),
        )
        nonlinear_seconds = self.seconds(
            lambda: [function(large).shape for function in nonlinear], repeats=3
        )
        return {
            "half_flops": flops[torch.bfloat16],
            "single_flops": flops[torch.float32],
            "double_flops": flops[torch.float64],
            "memory_bandwidth": bandwidth,
            "nonlinear_share": 2 * len(nonlinear) * large.nbytes / nonlinear_seconds / bandwidth,
            "attention_share": self.attention_share(flops),
            "update_share": self.update_bandwidth() / bandwidth,
            "repacking": repacking,
            "host_bandwidth": self.host_bandwidth(large) if self.on_gpu else 0.0,
        }

    def host_bandwidth(self, large: torch.Tensor) -> float:
        pinned = torch.empty_like(large, device="cpu", pin_memory=True)
        return large.nbytes / self.seconds(lambda: large.copy_(pinned, non_blocking=True))

    def attention_share(self, flops: dict[torch.dtype, float]) -> float:
        """Causal, forward and backward, in the dtype that the device would train in."""
        dtype, length = (torch.bfloat16, 2048) if self.on_gpu else (torch.float32, 256)
        q = torch.randn(
            2,
            8,
            length,
            128 if self.on_gpu else 32,
            device=self.device,
            dtype=dtype,
            requires_grad=True,
        )
        seconds = self.seconds(
            lambda: torch.autograd.grad(
                F.scaled_dot_product_attention(q, q, q, is_causal=True), q, q
            )
        )
        return 3.5 * 2 * q.numel() * length / seconds / flops[dtype]

    def update_bandwidth(self) -> float:
        """AdamW reads four tensors and writes three."""
        parameter = torch.nn.Parameter(torch.ones(4 * self.elements, device=self.device))
        parameter.grad = torch.ones_like(parameter)
        return 7 * parameter.nbytes / self.seconds(torch.optim.AdamW([parameter], fused=True).step)

    def repacking(self, flops: float, bandwidth: float) -> float:
        """From what products of few rows take beyond their roofline, with more weights than the
        caches hold.
        """
        weights = torch.ones(32, self.side, self.side, device=self.device)
        rows = torch.ones(16, self.side, device=self.device)
        seconds = self.seconds(lambda: [rows @ weight.T for weight in weights])
        reading = weights.nbytes / bandwidth
        return max(seconds - max(2 * len(rows) * weights.numel() / flops, reading), 0) / reading

    def small_steps(self, cluster: Cluster) -> dict[str, float]:
        """`launch` and `overhead`, from real steps of two depths whose kernels have next to nothing
        to do.
        """
        extra = list[float]()
        launches = list[float]()
        for depth in (1, 24):
            layers = (torch.nn.Linear(32, 32), torch.nn.LayerNorm(32), torch.nn.SiLU())
            model = torch.nn.Sequential(
                *(copy.deepcopy(layer) for _ in range(depth) for layer in layers)
            )
            batch = torch.ones(8 * self.mesh.size, 32)
            optimizer = torch.optim.AdamW(model.parameters())
            with parallelize(
                model, batch, Mesh(dp=self.mesh.size), optimizer=optimizer, loss=_mean_square
            ) as step:
                seconds = self.seconds(partial(step, batch), repeats=8)
                free, unit = (
                    estimate(step.program.module, replace(cluster, launch=x)).seconds
                    for x in (0.0, 1.0)
                )
            extra.append(seconds - free)
            launches.append(unit - free)
        launch = max((extra[1] - extra[0]) / (launches[1] - launches[0]), 0.0)
        return {"launch": launch, "overhead": max(extra[0] - launch * launches[0], 0.0)}

    def flops(self, dtype: torch.dtype, seconds_a_byte: float) -> float:
        """The rate without the time for repacking, which the cost model adds to each product."""
        matrix = torch.randn(self.side, self.side, device=self.device).to(dtype)
        seconds = self.seconds(lambda: matrix @ matrix.T)
        return 2 * self.side**3 / max(seconds - 3 * matrix.nbytes * seconds_a_byte, seconds / 2)

    def links(self) -> dict[str, float]:
        """Measures through the groups that a step would use, which on the CPU may be shared
        memory."""
        comm = self.world.comm(self.world.ranks[0])
        groups = [
            comm.group(self.mesh, (axis,)) for axis in reversed(self.mesh.axes) if axis.size > 1
        ]
        if not groups:
            print(
                "one process cannot measure links, so they keep the figures of the h100 preset",
                file=sys.stderr,
            )
            return {}
        node = self.link(groups[0])
        network = self.link(groups[-1]) if len(groups) > 1 else None
        hop = max(node.all_reduce - node.all_gather, 0.0) / node.hops
        latency = max(node.all_gather - node.hops * hop, 0.0)
        network = network or node
        return {
            "latency": latency,
            "node_hop": hop,
            "network_hop": max(network.all_reduce - latency, 0.0) / (2 * network.hops),
            "node_bandwidth": node.bandwidth,
            "network_bandwidth": network.bandwidth,
            "overlap": self.overlap(groups[-1]),
            "pack_limit": max(group.pack_limit for group in groups),
        }

    def link(self, group: CommGroup) -> _Link:
        """Small collectives are timed between products, as in a step.

        In a tight loop no thread has to be woken.
        """
        ranks = len(group.ranks)
        matrix = torch.randn(self.side // 2, self.side // 2, device=self.device)
        small, gathered, large = (
            torch.zeros(count, device=self.device) for count in (64, 64 * ranks, 2 * self.elements)
        )
        runs = (
            lambda: matrix @ matrix,
            lambda: (matrix @ matrix, group.all_reduce(small, "sum")()),
            lambda: (matrix @ matrix, group.all_gather(gathered, small, [64] * ranks)()),
        )
        alone, *after_product = self.in_turns(runs, repeats=10, rounds=15)
        all_reduce, all_gather = (max(seconds - alone, 0.0) for seconds in after_product)
        transfer = self.seconds(lambda: group.all_reduce(large, "sum")(), repeats=3)
        bandwidth = (
            2 * (ranks - 1) / ranks * large.nbytes / max(transfer - all_reduce, transfer / 2)
        )
        return _Link(ranks - 1, all_reduce, all_gather, bandwidth)

    def overlap(self, group: CommGroup) -> float:
        large = torch.zeros(2 * self.elements, device=self.device)
        matrix = torch.randn(self.side, self.side, device=self.device)

        def both() -> None:
            wait = group.all_reduce(large, "sum")
            _ = matrix @ matrix
            wait()

        apart = [
            self.seconds(run, 3)
            for run in (lambda: group.all_reduce(large, "sum")(), lambda: matrix @ matrix)
        ]
        return min(max((sum(apart) - self.seconds(both, 3)) / min(apart), 0.0), 1.0)

    def seconds(self, run: Callable[[], object], repeats: int = 1) -> float:
        return self.in_turns([run], repeats, rounds=9)[0]

    def in_turns(
        self, runs: Sequence[Callable[[], object]], repeats: int, rounds: int
    ) -> list[float]:
        """The median seconds of each, after two rounds of warming up."""
        samples = [list[float]() for _ in runs]
        for _ in range(rounds):
            for run, own in zip(runs, samples, strict=True):
                dist.barrier()
                start = self.now()
                for _ in range(repeats):
                    run()
                own.append((self.now() - start) / repeats)
        return [statistics.median(own[2:]) for own in samples]

    def now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


def _mean_square(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return model(batch).square().mean()


if __name__ == "__main__":
    sys.exit(main())
