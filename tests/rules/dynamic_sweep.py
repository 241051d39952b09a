"""The samples of `sweep.py` with a dynamic first dim: one program must be right for other row counts too.

`python -m tests.rules.dynamic_sweep [name...]` runs all of `op_db`, or the named ops, and prints what did not pass.
"""

import argparse
import logging
import random
import warnings
from collections import Counter
from contextlib import suppress

import torch

import shardir
from tests.rules import sweep
from tests.rules.programs import Function, random_layout
from tests.rules.sweep import OPS, Outcome

VERDICTS = ("wrong", "crashed", "refused", "fixed", "guarded", "right")
"""An op gets the first verdict that any of its samples has.

The last three give the right answers for three row counts: with a program for each, with two that a guard such as
`rows <= columns` tells apart, or with one.
"""


def with_rows(tensors, rows):
    """The tensors that have as many rows as the first one get `rows`, which repeat their own."""
    count = len(tensors[0])
    return tuple(
        x[torch.arange(rows) % count] if x.dim() and len(x) == count else x.clone() for x in tensors
    )


def batches_for(function, tensors):
    """The sample, and up to two with more rows that the op takes. Gives each with eager PyTorch's results."""
    count = len(tensors[0])
    torch.manual_seed(42)
    found = [(tensors, function(*(x.clone() for x in tensors)))]
    for rows in dict.fromkeys((count + 3, count + 4, 2 * count, 3 * count)):
        with suppress(RuntimeError, ValueError, IndexError, AssertionError):
            torch.manual_seed(42)
            found.append((with_rows(tensors, rows), function(*with_rows(tensors, rows))))
    return found[:3]


def dynamic_step(model, batch, mesh, layouts, **options):
    inputs, dynamic = dict(enumerate(layouts)), {0: {0: (1, None)}}
    return shardir.parallelize(
        model, batch, mesh, inputs=inputs, plan={}, rng="exact", dynamic=dynamic, **options
    )


def check_forward(call, mesh, tensors, layouts):
    step = dynamic_step(Function(call), tensors, mesh, layouts)
    for batch, expected in batches_for(call, tensors):
        torch.manual_seed(42)
        found = list(step(batch))
        if "empty" in call.op.name:
            found, expected = [x.shape for x in found], [x.shape for x in expected]
        torch.testing.assert_close(found, expected, equal_nan=True, **sweep.tolerance(batch))
    return step.compiles


def check_gradients(call, mesh, tensors, layouts):
    """A parameter has a fixed shape, so each row of an input gets the same one added."""
    trained = [
        index for index, x in enumerate(call.tensors) if x.requires_grad and not x.is_complex()
    ]
    offsets = [
        torch.zeros_like(tensors[index][0] if tensors[index].numel() > 1 else tensors[index].sum())
        for index in trained
    ]

    def loss(*given):
        added, inputs = dict(zip(trained, given, strict=False)), given[len(trained) :]
        return sweep.weighted_sum(
            call(*(x + added[i] if i in added else x.clone() for i, x in enumerate(inputs)))
        )

    def eager(*batch):
        leaves = [x.clone().requires_grad_() for x in offsets]
        by_row = [x.expand_as(batch[index]) for x, index in zip(leaves, trained, strict=True)]
        value = loss(*by_row, *batch)
        gradients = torch.autograd.grad(value, leaves + by_row, materialize_grads=True)
        if any((x.isfinite() & (x.abs() > 1e14)).any() for x in gradients[len(leaves) :]):
            raise RuntimeError("repeated rows make a matrix singular: its gradient is all rounding")
        return [value.detach(), *gradients[: len(leaves)]]

    try:
        batches = batches_for(eager, tensors)
    except (RuntimeError, AttributeError):
        return 1
    model = Function(loss, offsets)
    step = dynamic_step(
        model, tensors, mesh, layouts, optimizer=torch.optim.SGD(model.parameters(), lr=1.0)
    )
    for batch, expected in batches:
        step.load_state_dict({f"p{index}": x for index, x in enumerate(offsets)})
        torch.manual_seed(42)
        found = [step(batch), *(-x for x in step.full_state_dict().values())]
        torch.testing.assert_close(found, expected, equal_nan=True, **sweep.tolerance(batch))
    return step.compiles


def check_sample(call, rng):
    mesh, tensors = (
        rng.choice(sweep.MESHES),
        tuple(x.detach().contiguous().clone() for x in call.tensors),
    )
    axes = [axis.name for axis in mesh.axes]
    # A dim whose size varies cannot be spelled as factors, which a prime has none of.
    layouts = [random_layout(rng, (7, *x.shape[1:])[: x.dim()], axes, idle=0) for x in tensors]
    options = [x for x in call.leaves if not torch.is_tensor(x)]
    where = f"{mesh} {[(list(x.shape), layout) for x, layout in zip(tensors, layouts, strict=True)]} {options}"
    compiles = 1
    for check in (check_forward, check_gradients)[: 1 + any(x.requires_grad for x in call.tensors)]:
        try:
            compiles = max(compiles, check(call, mesh, tensors, layouts))
        except Exception as error:
            return sweep.failure(error, f"{check.__name__} {where}")
    return Outcome(VERDICTS[-min(compiles, 3)], where)


def check_op(name, count=1, seed=0):
    """A sample that fails with fixed shapes too says nothing of dynamic ones."""
    rng, outcomes = random.Random(f"{name} {seed}"), []
    with warnings.catch_warnings(action="ignore"):
        calls = [
            call
            for call in sweep.calls_of(name)
            if call.tensors and call.tensors[0].shape[:1] > (1,)
        ]
        for call in rng.sample(calls, min(count, len(calls))):
            outcome = sweep.unfit(call) or check_sample(call, rng)
            if outcome.verdict in VERDICTS[-2:] or sweep.check_sample(call, rng).verdict == "right":
                outcomes.append(outcome)
    return min(
        outcomes,
        key=lambda outcome: VERDICTS.index(outcome.verdict),
        default=Outcome("no static sample"),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPS))
    parser.add_argument("--samples", type=int, default=1, help="for each op")
    parser.add_argument("--seed", type=int, default=0)
    options, counts = parser.parse_args(), Counter()
    logging.disable(logging.WARNING)
    for name in options.names:
        outcome = check_op(name, options.samples, options.seed)
        counts[outcome.verdict] += 1
        if outcome.verdict in VERDICTS[:-1]:
            print(outcome.verdict, name, outcome.detail, flush=True)
    passed, tried = (
        counts["right"] + counts["guarded"],
        sum(counts[verdict] for verdict in VERDICTS),
    )
    print(dict(counts), f"{passed} of {tried} ops are right with a dynamic first dim")
    return counts["wrong"] > 0


if __name__ == "__main__":
    raise SystemExit(main())
