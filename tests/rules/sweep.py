"""PyTorch's own operator samples, with their inputs split unevenly, against eager PyTorch.

`python -m tests.rules.sweep [name...]` runs all of `op_db`, or the named ops, and prints what did not pass.
"""

import argparse
import logging
import random
import warnings
from collections import Counter
from contextlib import suppress
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from shardir import Mesh, ShardirError
from tests.rules.programs import (
    compiled,
    eager_loss_and_gradients,
    loss_and_gradients,
    random_layout,
)

# The import would otherwise forbid all later tests to set the flags of `torch.backends`.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal import common_methods_invocations as database

OPS = {op.full_name: op for op in database.op_db}
MESHES = (Mesh(a=2), Mesh(a=3), Mesh(a=2, b=2))
DTYPES = (torch.float64, torch.float32, torch.int64, torch.complex128, torch.bool)
VERDICTS = ("wrong", "crashed", "refused", "right", "dynamic", "no samples")
"""An op gets the first verdict that any of its samples has."""


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


class Call:
    """A sample, as a function of its tensors."""

    def __init__(self, op, sample):
        self.op = op
        self.leaves, self.tree = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def __call__(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.tree)
        # The random ops' samples seed the generator themselves, which a step must not do.
        with patch.object(
            database, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs)
        ):
            return tree_leaves(self.op(*args, **kwargs))

    def is_static(self):
        """Whether it gives dense tensors whose shapes follow from the shapes of dense inputs."""
        results = self(*(x.clone() for x in self.tensors))
        if not all(
            isinstance(x, torch.Tensor) and x.layout == torch.strided
            for x in (*self.tensors, *results)
        ):
            return False
        with suppress(Exception), FakeTensorMode(allow_non_fake_inputs=True) as mode:
            try:
                self(*(mode.from_tensor(x) for x in self.tensors))
            except (DataDependentOutputException, DynamicOutputShapeException):
                return False
        return True


def check_forward(call, mesh, placed):
    step, batch = compiled(call, mesh, *placed, rng="exact")
    torch.manual_seed(42)
    found = step(batch)
    torch.manual_seed(42)
    expected = call(*(x.clone() for x in batch))
    if "empty" in call.op.name:
        found, expected = [x.shape for x in found], [x.shape for x in expected]
    torch.testing.assert_close(list(found), expected, equal_nan=True, **tolerance(batch))


def check_gradients(call, mesh, placed):
    trained = [x.requires_grad for x in call.tensors]
    order = sorted(range(len(placed)), key=lambda i: not trained[i])
    parameters, inputs = (
        [placed[i] for i in order if trained[i]],
        [placed[i] for i in order if not trained[i]],
    )

    def loss(*tensors):
        return weighted_sum(call(*(tensors[order.index(i)].clone() for i in range(len(order)))))

    try:
        torch.manual_seed(42)
        expected = eager_loss_and_gradients(loss, parameters, inputs)
    except (RuntimeError, AttributeError):
        return
    if all(
        x.isfinite().all() and not x.is_complex() for x, _ in parameters
    ):  # else a step does not show the gradient
        torch.manual_seed(42)
        found = loss_and_gradients(loss, mesh, parameters, inputs, rng="exact")
        torch.testing.assert_close(found, expected, equal_nan=True, **tolerance(call.tensors))


def weighted_sum(results):
    """A loss in which each element has a weight of its own."""
    results = [
        torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
        for x in results
        if x.requires_grad
    ]
    return sum(
        (x.double() * torch.arange(x.numel(), dtype=torch.float64).view(x.shape).cos()).sum()
        for x in results
    )


def tolerance(tensors):
    return {"rtol": 2e-4, "atol": 1e-5} if any(x.dtype == torch.float32 for x in tensors) else {}


def unfit(call):
    """The outcome of a sample that cannot be tried, or else None."""
    try:
        with torch.no_grad():
            if not call.is_static():
                return Outcome("dynamic")
    except (RuntimeError, AssertionError):  # eager PyTorch cannot run it on a CPU
        return Outcome("no samples")
    return None


def failure(error, where):
    is_mismatch = isinstance(error, AssertionError) and any(
        w in str(error) for w in ("close", "equal", "match")
    )
    verdict = (
        "refused" if isinstance(error, ShardirError) else "wrong" if is_mismatch else "crashed"
    )
    message = " ".join(str(error).split())[:300]
    return Outcome(verdict, f"{where}: {type(error).__name__}: {message}")


def check_sample(call, rng):
    if outcome := unfit(call):
        return outcome
    mesh = rng.choice(MESHES)
    axes = [axis.name for axis in mesh.axes]
    placed = [
        (x.detach().contiguous().clone(), random_layout(rng, x.shape, axes, idle=0))
        for x in call.tensors
    ]
    options = [x for x in call.leaves if not torch.is_tensor(x)]
    where = f"{mesh} {[(list(x.shape), layout) for x, layout in placed]} {options}"
    for check in (check_forward, check_gradients)[: 1 + any(x.requires_grad for x in call.tensors)]:
        try:
            check(call, mesh, placed)
        except Exception as error:
            return failure(error, f"{check.__name__} {where}")
    return Outcome("right")


def calls_of(name):
    """The op's samples, in the widest dtype that it supports."""
    op = OPS[name]
    dtype = next((dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")), None)
    trains = (
        op.supports_autograd
        and dtype in op.supported_backward_dtypes("cpu")
        and dtype.is_floating_point
    )
    return (
        [Call(op, sample) for sample in op.sample_inputs("cpu", dtype, requires_grad=trains)]
        if dtype
        else []
    )


def check_op(name, count=3, seed=0):
    """Tries `count` of the op's samples."""
    rng = random.Random(f"{name} {seed}")
    with warnings.catch_warnings(action="ignore"):
        calls = calls_of(name)
        outcomes = [check_sample(call, rng) for call in rng.sample(calls, min(count, len(calls)))]
    return min(
        outcomes, key=lambda outcome: VERDICTS.index(outcome.verdict), default=Outcome("no samples")
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPS))
    parser.add_argument("--samples", type=int, default=3, help="for each op")
    parser.add_argument("--seed", type=int, default=0)
    options, counts = parser.parse_args(), Counter()
    logging.disable(logging.WARNING)
    for name in options.names:
        outcome = check_op(name, options.samples, options.seed)
        counts[outcome.verdict] += 1
        if outcome.verdict != "right":
            print(outcome.verdict, name, outcome.detail, flush=True)
    static = counts.total() - counts["dynamic"] - counts["no samples"]
    print(dict(counts), f"{counts['right']} of {static} ops with static shapes run and are right")
    return counts["wrong"] > 0


if __name__ == "__main__":
    raise SystemExit(main())
