"""Ops that make a tensor from nothing. A rank makes only its own shard."""

from shardir.dialects.aten.labels import dims_of
from shardir.dialects.aten.local import Shard, local
from shardir.dialects.aten.op import Values, define
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.rules.rule import Rule, Signature
from shardir.dialects.sizes import Size, estimate

RANDOM_FILLS = {
    "rand": [],
    "randn": [],
    "randint": ["low: int = ...", "high: int"],
    "bernoulli": ["p: float = ..."],
    "uniform": ["from: float = ...", "to: float = ..."],
    "normal": ["mean: float = ...", "std: float = ..."],
    "trunc_normal": ["mean: float = ...", "std: float = ...", "a: float = ...", "b: float = ..."],
}
"""The random fills, each with its parameters.

All also take the `stride` of the tensor that eager PyTorch filled.
"""


@define("full", shape_arg="size")
def fill(op: Signature) -> Rule:
    return op.rule(([], [dims_of(op.outputs[0])]), fresh=True)


for _name, _parameters in RANDOM_FILLS.items():
    _schema = f"({', '.join([*_parameters, 'stride: List[int] = ...'])}) -> 1"
    define(_name, random=True, own=_schema)(fill)


@define("constant", own="(value: dense) -> 1")
def constant(op: Signature) -> Rule:
    return op.rule(([], [[None] * len(op.outputs[0])]))


@define("arange.start_step,start,default")
def arange(op: Signature) -> Rule:
    bounds = estimate((op.args.get("start", 0), op.args["end"], op.args.get("step", 1)))
    is_integral = all(isinstance(bound, int) for bound in bounds)
    if is_integral and estimate(op.outputs) != ((len(range(*bounds)),),):
        raise op.mismatch()
    return op.rule("->i", fresh=True, located="i")


@local("arange")
def arange_part(shard: Shard) -> Values:
    """Emits this rank's part of the range."""
    b = shard.builder
    start = shard.op.arg("start", 0)
    step = shard.op.arg("step", 1)
    run = shard.single_run("i")
    dtype = tensor_of(shard.types[0]).dtype
    is_integral = isinstance(start, Size) and isinstance(step, Size)
    if run and is_integral:
        return shard.run(start=start + run.start * step, end=start + run.stop * step, step=step)
    # With fractional bounds, rounding could change the number of elements.
    positions = shard.positions("i")
    if not is_integral:
        positions = b.aten("to", positions, dtype="f64")
    scaled = b.aten("mul", positions, other=step)
    return b.aten("to", b.aten("add", scaled, other=start), dtype=dtype)
