"""Pointwise ops, casts and products."""

import math

from shardir.backend.lowering.schemas import find, parameters_of
from shardir.dialects.aten import OPS, pointwise
from tests.rules.samples.base import aten, bools, call, ints, names_in, own, real, samples, unit

INTEGRAL = ("bitwise", "__", "gcd", "lcm")
SCALARS = {
    "approximate": "tanh",
    "n": 1,
    "p": 1,
    "decimals": 1,
    "min": 0.2,
    "max": 0.7,
    "min_val": 0.2,
    "max_val": 0.7,
}
SCALARS |= {"is_result": False, "self_is_result": False}


@samples(*names_in(pointwise.NONLINEAR), *names_in(pointwise.LINEAR_IN_FIRST))
def pointwise_ops(op):
    """Each overload, with arguments made up from its schema. The second tensor is broadcast."""
    name = str(op).removeprefix("aten.")
    for overload in OPS[name].definition.overloads:
        kernel, integral = find("aten", name, overload), name.startswith(INTEGRAL)
        shapes, arguments = (
            [(3,), (1,) if name != "_prelu_kernel" and "backward" not in name else (3,), (3,)],
            {},
        )
        for parameter in parameters_of(kernel):
            if "Tensor" in parameter.type:
                arguments[parameter.name] = (
                    ints(5, *shapes.pop(0), low=1) if integral else unit(*shapes.pop(0))
                )
            elif parameter.required or parameter.name in SCALARS:
                arguments[parameter.name] = SCALARS.get(parameter.name, 2 if integral else 0.5)
        if name == "native_dropout_backward":
            arguments["mask"] = bools(3)
        yield call(
            kernel, *[arguments.pop("self")] if next(iter(arguments)) == "self" else [], **arguments
        )


@samples("add", "sub", "rsub", "mul", "div")
def arithmetic(op):
    yield call(op.Tensor, real(3, 1), unit(6))
    yield call(op.Tensor, ints(9, 3), unit())
    yield call(op.Tensor, ints(9, 3), ints(9, 3, low=1))
    yield (
        call(op.Tensor, bools(3), unit(3))
        if op not in (aten.sub, aten.rsub)
        else call(op.Scalar, real(3), 0)
    )
    yield call(op.Scalar, real(3), 2.5)
    yield call(op.Scalar, real(3), math.inf)
    yield call(op.Scalar, real(3), 0)


@samples("div")
def rounded_division():
    yield call(aten.div.Tensor_mode, ints(50, 5), ints(5, 5, low=2), rounding_mode="floor")
    yield call(aten.div.Scalar_mode, real(5), 0.3, rounding_mode="trunc")


@samples("to")
def casts():
    x = real(3, 2) * 3
    yield own("to", [x], x.long())
    yield own("to", [x], x.bfloat16())
    yield own("to", [x.long()], x.long().bool())
    yield own("to", [x.float()], x.float().double())


@samples("where")
def where():
    yield call(aten.where.self, bools(3, 1), real(3, 5), real(5))
    for constant in (0, 2):
        yield call(aten.where.ScalarOther, bools(5), real(5), constant)
        yield call(aten.where.ScalarSelf, bools(5), constant, real(5))
    yield call(aten.where.Scalar, bools(5), 1.0, 0.0)


@samples("masked_fill")
def masked_fill():
    yield call(aten.masked_fill.Tensor, real(3, 5), bools(5), real())
    yield call(aten.masked_fill.Scalar, real(3, 5), bools(3, 1), 0)
    yield call(aten.masked_fill.Scalar, real(5), bools(5), -1.5)


@samples("addmm")
def addmm():
    for bias in [(5,), (3, 5), (3, 1)]:
        yield call(aten.addmm, real(*bias), real(3, 6), real(6, 5))


@samples("mm", "bmm", "mv", "dot", "vdot")
def products(op):
    shapes = {aten.mm: [(3, 6), (6, 5)], aten.bmm: [(3, 2, 5), (3, 5, 2)], aten.mv: [(3, 5), (5,)]}
    yield call(op, *(real(*shape) for shape in shapes.get(op, [(5,), (5,)])))
