"""Ops that make a tensor from nothing. A rank makes only its own shard."""

from shardir.dialects.aten.labels import dims_of
from shardir.dialects.aten.local import Shard, local
from shardir.dialects.aten.op import Values, define
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.rules.rule import Rule, Signature
from shardir.dialects.sizes import Size, estimate


@define("full", shape_arg="size")
@define("rand", "randn", "randint", "bernoulli", "uniform", "normal", "trunc_normal", random=True, native=False)
def fill(op: Signature) -> Rule:
    return op.rule(([], [dims_of(op.outputs[0])]), fresh=True)


@define("constant", native=False)
def constant(op: Signature) -> Rule:
    return op.rule(([], [[None] * len(op.outputs[0])]))


@define("arange.start_step,start,default")
def arange(op: Signature) -> Rule:
    bounds = [estimate(bound) for bound in (op.args.get("start", 0), op.args["end"], op.args.get("step", 1))]
    if all(isinstance(bound, int) for bound in bounds) and estimate(op.outputs) != ((len(range(*bounds)),),):
        raise op.mismatch()
    return op.rule("->i", fresh=True, located="i")


@local("arange")
def arange_part(shard: Shard) -> Values:
    b, start, step = shard.builder, shard.op.arg("start", 0), shard.op.arg("step", 1)
    run, dtype = shard.single_run("i"), tensor_of(shard.types[0]).dtype
    is_integral = isinstance(start, Size) and isinstance(step, Size)
    if run and is_integral:
        return shard.run(start=start + run.start * step, end=start + run.stop * step, step=step)
    # With fractional bounds, rounding could change the number of elements.
    positions = shard.positions("i")
    if not is_integral:
        positions = b.aten("to", positions, dtype="f64")
    return b.aten("to", b.aten("add", b.aten("mul", positions, other=step), other=start), dtype=dtype)
