"""Seeded random reshards, and what each rank must hold by plain indexing."""

import functools
import math
import random
from typing import NamedTuple

import torch

from shardir import PassManager, Program
from shardir.backend.compile import compile_rank
from shardir.backend.env import Env
from shardir.dialects.dist.collectives import CommunicationOp
from shardir.dialects.dist.dims import Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh, grid
from shardir.dialects.dist.types import tensor_type
from shardir.dialects.module import body_ops
from shardir.interop.dtypes import DTYPES
from shardir.passes.resharding import bytes_sent

COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class Spelling(NamedTuple):
    """A layout as it was drawn, before the compiler makes it canonical."""

    dims: list
    partial: list
    reduction: str
    at: list

    def layout(self, mesh):
        return Layout.of(mesh, self.dims, self.partial, self.reduction, self.at)

    def resized(self, shape):
        """For a shape whose dims are multiples of this one's."""
        scales = [
            size // (math.prod(f.size for f in dim) or 1)
            for dim, size in zip(self.dims, shape, strict=True)
        ]
        dims = [
            (*dim[:-1], dim[-1]._replace(size=dim[-1].size * k))
            for dim, k in zip(self.dims, scales, strict=True)
        ]
        return self._replace(dims=dims)

    def shard(self, whole, coords):
        if any(coords[axis.name] != index for axis, index in self.at):
            return None
        for d, dim in enumerate(self.dims):
            indices = torch.arange(whole.shape[d]).view([factor.size for factor in dim])
            for i, factor in enumerate(dim):
                for axis in factor.axes:
                    chunks = [*indices.chunk(axis.size, i), *[indices.narrow(i, 0, 0)] * axis.size]
                    indices = chunks[coords[axis.name]]
            whole = whole.index_select(d, indices.flatten())
        return whole


def random_mesh(rng, sizes=None):
    sizes = sizes or rng.choice(
        [[rng.choice([1, 2, 2, 3, 4][: 6 - n]) for _ in range(n)] for n in (1, 2, 2, 3)]
    )
    ranks = list(range(math.prod(sizes)))
    if rng.random() < 0.5:
        rng.shuffle(ranks)
    return Mesh(**dict(zip("abc", sizes, strict=False)), ranks=ranks)


def random_shape(rng):
    return [
        rng.choice([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 12, 24] * 3 + [0])
        for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3]))
    ]


def random_spelling(rng, mesh, shape):
    dims = [[(size, [])] for size in shape]
    for dim in dims:
        while (size := dim[-1][0]) and len(dim) < 3 and rng.random() < 0.3:
            major = rng.choice([d for d in range(1, size + 1) if size % d == 0])
            dim[-1:] = [(major, []), (size // major, [])]
    partial, at = [], []
    for axis in rng.sample(mesh.axes, len(mesh.axes)):
        role = rng.choice(["split"] * 4 + ["copy", "copy", "partial", "partial", "at"])
        if role == "split" and dims:
            rng.choice(rng.choice(dims))[1].append(axis)
        elif role == "partial":
            partial.append(axis)
        elif role == "at":
            at.append((axis, rng.randrange(axis.size)))
    factors = [tuple(Factor(size, tuple(axes)) for size, axes in dim) for dim in dims]
    return Spelling(factors, partial, rng.choice(["sum", "sum", "sum", "max", "min"]), at)


class Case:
    def __init__(self, seed, mesh=None, like=None):
        """`like` is a case whose roles of the axes this one keeps, on another shape, so that they share buckets."""
        rng = random.Random(seed)
        self.mesh = mesh = mesh or random_mesh(rng)
        shape = random_shape(rng)
        self.before, self.after = (
            random_spelling(rng, mesh, shape),
            random_spelling(rng, mesh, shape),
        )
        if like:
            shape = [size * rng.choice([1, 2, 3]) for size in like.whole.shape]
            self.before, self.after = like.before.resized(shape), like.after.resized(shape)
        self.source, self.target = self.before.layout(mesh), self.after.layout(mesh)
        self.dtype = rng.choice(
            [torch.float32, torch.float32, torch.float64, torch.int64, torch.int16, torch.bool]
        )
        self.dtype = like.dtype if like else self.dtype
        generator = torch.Generator().manual_seed(seed)
        low, high = (0, 2) if self.dtype == torch.bool else (-999, 999)
        self.terms = [
            torch.randint(low, high, shape, generator=generator).to(self.dtype)
            for _ in grid(self.before.partial)
        ]
        self.whole = functools.reduce(COMBINE[self.before.reduction], self.terms)
        self.strided = rng.random() < 0.5
        self.label = f"seed {seed}: {shape} on {mesh}, {self.source} -> {self.target}"

    def operand(self, rank):
        coords = self.mesh.coords(rank)
        term = list(grid(self.before.partial)).index(
            {axis.name: coords[axis.name] for axis in self.before.partial}
        )
        shard = self.before.shard(self.terms[term], coords)
        if shard is None:
            return torch.empty(0, dtype=self.dtype)
        return torch.stack([shard, shard], -1)[..., 0] if self.strided else shard.clone()

    def check(self, results):
        """`results` has every rank's shard."""
        for rank, result in enumerate(results):
            expected = self.after.shard(self.whole, self.mesh.coords(rank))
            if expected is None:
                assert not result.numel(), self.label
            else:
                terms = [results[peer] for peer in self.mesh.group(self.after.partial, rank)]
                assert torch.equal(
                    functools.reduce(COMBINE[self.after.reduction], terms), expected
                ), self.label


def cases_on(mesh, seed):
    first = Case(seed, mesh)
    return [
        first,
        Case(seed + 1, mesh),
        Case(seed + 2, mesh, like=first),
        Case(seed + 3, mesh, like=first),
    ]


def program_of(cases):
    """One @main that makes all the reshards, lowered and then read back from its text."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    before, after = (
        [
            tensor_type(layout.shape, names[case.dtype], layout)
            for case in cases
            for layout in [getattr(case, side)]
        ]
        for side in ("source", "target")
    )
    arguments, results = (
        ", ".join(f"%x{i}: {t}" for i, t in enumerate(before)),
        ", ".join(map(str, after)),
    )
    program = Program.parse(f"""
        dist.mesh @m = {cases[0].mesh}
        func.func @main({arguments}) -> ({results}) {{
            {" ".join(f"%y{i} = dist.reshard %x{i} : {t}" for i, t in enumerate(after))}
            func.return {", ".join(f"%y{i}" for i in range(len(cases)))} : {results}
        }}""")
    PassManager.parse("lower-reshard,overlap{bucket_bytes=100000}").run(program)
    return Program.parse(str(program))


def check_in(world, cases):
    """Each rank's results, its untouched operands, and the bytes that it sends."""
    module = program_of(cases).module
    collectives = [op for op in body_ops(module) if isinstance(op, CommunicationOp)]

    def run(rank):
        comm, operands = world.comm(rank), [case.operand(rank).to(world.device) for case in cases]
        before = comm.sent
        results = compile_rank(module, rank, Env(world.device, comm=comm)).step(*operands)
        assert math.isclose(
            comm.sent - before, sum(bytes_sent(op, rank) for op in collectives), abs_tol=1e-3
        )
        assert all(
            torch.equal(x.cpu(), case.operand(rank))
            for x, case in zip(operands, cases, strict=True)
        )
        return [result.cpu() for result in results]

    by_rank = [
        results for process in world.all_gather_object(world.run(run)) for results in process
    ]
    for case, results in zip(cases, zip(*by_rank, strict=True), strict=True):
        case.check(results)
