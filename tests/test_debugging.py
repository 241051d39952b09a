"""`skip_nonfinite`, anomaly detection and the profiler. On real processes, this file is the script of each rank."""

import copy
import inspect
import math
import os
import re
from functools import partial

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from tests.launcher import script_on_processes
from tests.parity import (
    adamw,
    assert_close,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)

pytestmark = pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")

PLAN = {"*.up": "colwise", "*.down": "rowwise"}
SPLITS = {
    "one": dict(mesh=Mesh(dp=1)),
    "dp": dict(mesh=Mesh(dp=2), zero=3),
    "tp": dict(mesh=Mesh(tp=2), plan=PLAN),
    "pp": dict(mesh=Mesh(pp=2), stages=["second"], microbatches=2),
    "all": dict(
        mesh=Mesh(dp=2, pp=2, tp=2),
        plan=PLAN,
        zero=2,
        stages=["second"],
        microbatches=2,
        recompute=["first"],
    ),
}


class Block(nn.Module):
    """`knobs` has a row for each example. Ones do no harm, and each column can break one line."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, x, mask, knobs):
        x = x + self.down(self.up(x).tanh())
        scores = (x @ x.transpose(1, 2) + mask).masked_fill(
            torch.ones(3, 3).triu(1).bool(), -math.inf
        )
        x = scores.softmax(-1) @ x
        x = x + (x.square() * 0.1 + knobs[:, 0, None, None]).log()
        return x + ((x.square() + 1) * knobs[:, 1, None, None]).sqrt()


class Fragile(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()

    def forward(self, x, mask, knobs):
        return (
            self.second(self.first(x, mask, knobs[:, :2]), mask, knobs[:, 2:])
            .float()
            .square()
            .mean()
            / 100
        )


def examples(**changes):
    """Only the last example is changed, so only one rank or microbatch sees it."""
    batch = {"x": torch.randn(4, 3, 4), "mask": torch.zeros(4, 3, 3), "knobs": torch.ones(4, 4)}
    batch["mask"][:, :, 1] = -math.inf
    for name, (index, value) in changes.items():
        batch[name][-1, index] = value
    return batch


FAULTS = [
    (
        dict(knobs=(0, -1e9)),
        r"aten\.log gives NaN in the forward phase of module 'first'.* to the loss",
        ".log()",
    ),
    (
        dict(knobs=(2, -1e9)),
        r"aten\.log gives NaN in the forward phase of module 'second'",
        ".log()",
    ),
    (
        dict(knobs=(3, 0.0)),
        r"gives inf in the backward phase of module 'second'.* to a gradient",
        ".sqrt()",
    ),
    (
        dict(mask=(0, -math.inf)),
        r"softmax gives NaN in the forward phase of module 'first'",
        ".softmax(",
    ),
    (dict(x=(0, math.inf)), "the batch holds inf in 'x'", None),
]


def position_of(code):
    lines, first = inspect.getsourcelines(Block.forward)
    return f"test_debugging.py:{first + next(i for i, line in enumerate(lines) if code in line)}"


def states_of(step):
    ranks = [int(os.environ["RANK"])] if "RANK" in os.environ else range(step.program.mesh.size)
    return copy.deepcopy([step.local_state(rank) for rank in ranks])


@pytest.mark.sampled(count=3)
@pytest.mark.parametrize(
    ("split", "options"),
    [
        (
            "one",
            dict(
                optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9, dampening=0.5)
            ),
        ),
        ("dp", dict(optimizer=adamw, precision="bf16")),
        ("tp", dict(optimizer=sgd, clip_grad_norm=0.01)),
        ("pp", dict(optimizer=adamw, precision="fp16")),
        ("all", dict(optimizer=adamw)),
    ],
)
def test_a_gradient_that_is_not_finite_is_skipped(split, options):
    step, spared = (
        parallel_step(Fragile, examples, **SPLITS[split], **options, skip_nonfinite=True)
        for _ in range(2)
    )
    assert step.skipped is None
    for turn, changes in enumerate([dict(knobs=(1, 0.0)), {}, dict(knobs=(2, -1e4)), {}]):
        before, batch = states_of(step), seeded(partial(examples, **changes), turn)
        step(batch)
        assert bool(step.skipped) == bool(changes)
        for old, new in zip(before, states_of(step), strict=True) if changes else ():
            assert all(
                torch.equal(old[name], new[name]) for name in old if "loss_scale" not in name
            )
        if not changes:
            spared(batch)
    assert_close(step.full_state_dict(), spared.full_state_dict())
    assert not torch.equal(
        step.full_state_dict()["first.up.weight"], seeded(Fragile).first.up.weight
    )


def test_skipping_is_off_by_default_and_needs_an_optimizer():
    step = parallel_step(Fragile, examples, Mesh(dp=1), clip_grad_norm=1.0)
    step(examples(knobs=(1, 0.0)))
    assert step.skipped is None and step.full_state_dict()["first.up.weight"].isnan().all()
    with pytest.raises(ShardirError, match="skip_nonfinite needs gradients"):
        shardir.parallelize(Fragile(), examples(), Mesh(dp=1), skip_nonfinite=True)


@pytest.mark.sampled(count=2)
@pytest.mark.parametrize("split", SPLITS)
def test_an_anomaly_is_named_and_changes_nothing(split):
    eager = eager_step(Fragile, adamw)
    with torch.autograd.detect_anomaly():
        step = parallel_step(Fragile, examples, optimizer=adamw, **SPLITS[split])
        assert_same_steps(step, eager, examples, [0])
        before = states_of(step)
        for changes, message, code in FAULTS:
            with pytest.raises(ShardirError, match=message) as error:
                step(seeded(partial(examples, **changes)))
            assert error.value.where == (code and position_of(code))
            assert_close(states_of(step), before, rtol=0, atol=0)
        assert_same_steps(step, eager, examples, [1])
    assert_same_steps(step, eager, examples, [2])


def test_a_weight_that_is_already_nan_is_named():
    step = parallel_step(Fragile, examples, **SPLITS["dp"])
    step.load_state_dict(
        step.full_state_dict() | {"second.up.bias": torch.tensor([0, 0, 0, 0, 0, math.nan])}
    )
    with (
        torch.autograd.detect_anomaly(),
        pytest.raises(ShardirError, match=r"'second\.up\.bias' holds NaN.*rank 1"),
    ):
        step(examples())


def test_an_anomaly_in_the_update_is_named():
    step = parallel_step(
        Fragile, examples, Mesh(dp=2), lambda model: torch.optim.Adam(model.parameters(), eps=0)
    )
    with (
        torch.autograd.detect_anomaly(),
        pytest.raises(ShardirError, match="optimizer gives NaN in the update phase"),
    ):
        step(
            examples()
            | {
                "knobs": torch.tensor([1e30, 1e-30, 1e30, 1e-30]).expand(4, 4),
                "x": torch.zeros(4, 3, 4),
            }
        )


def test_an_overflow_under_a_loss_scale_is_no_anomaly():
    step = parallel_step(
        Fragile, examples, Mesh(dp=2), precision="fp16", loss=lambda model, b: 1e3 * model(**b)
    )
    with torch.autograd.detect_anomaly():
        step(examples())
    assert step.skipped and step.local_state()["loss_scale"] == 2**15


def test_an_output_may_be_masked_but_not_nan():
    def masked(model, x):
        return (model(x) + (x > 0).float().log()).log_softmax(-1)

    step = shardir.parallelize(nn.Linear(2, 2), torch.ones(2, 2), Mesh(dp=2), loss=masked)
    with torch.autograd.detect_anomaly():
        assert step(torch.eye(2)).isinf().sum() == 2
        with pytest.raises(ShardirError, match=r"aten\.log gives -inf.* to the output"):
            step(torch.zeros(2, 2))
    with torch.autograd.detect_anomaly(check_nan=False):
        assert step(torch.zeros(2, 2)).isnan().all()


def paths_in(profile):
    """Each event with the ranges around it."""

    def path(event):
        return f"{path(event.cpu_parent)} > {event.name}" if event.cpu_parent else event.name

    return "\n".join({path(event) for event in profile.events()})


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        (
            "dp",
            [
                r"dist::all_gather\(dp\)$",
                r"dist::reduce_scatter\(dp\)$",
                r"dist::all_reduce\(dp\) wait$",
            ],
        ),
        (
            "pp",
            [
                r"dist::send\(pp\)$",
                r"dist::recv\(pp\)$",
                "shardir::microbatch 1 > shardir::backward",
            ],
        ),
    ],
)
def test_the_profiler_shows_phases_modules_and_collectives(split, expected):
    step, eager = parallel_step(Fragile, examples, **SPLITS[split]), eager_step(Fragile)
    with torch.profiler.profile() as profile:
        assert_same_steps(step, eager, examples, [0])
    paths = paths_in(profile)
    rank = os.environ.get("RANK", "1")
    layer = "first" if rank == "0" else "second"
    for phase in ("forward", "backward"):
        expected = [
            *expected,
            rf"^shardir::rank {rank}.* shardir::{phase} > module::{layer} > module::{layer}\.up > aten",
        ]
    for pattern in [*expected, "shardir::update > aten::_fused_sgd_"]:
        assert re.search(pattern, paths, re.MULTILINE), f"{pattern} is not in\n{paths}"
    assert not re.search("shardir::rank .* > shardir::rank", paths)
    assert_same_steps(step, eager, examples, [1])


def test_neither_aid_costs_anything_while_it_is_off(monkeypatch):
    step = parallel_step(Fragile, examples, **SPLITS["pp"])
    with torch.profiler.profile(), torch.autograd.detect_anomaly():
        step(examples())
    with torch.profiler.profile():
        step(examples())
    monkeypatch.setattr("shardir.backend.debugging.profiling._Ranges.show", None)
    monkeypatch.setattr("shardir.backend.debugging.anomalies.severity_of", None)
    assert step(examples()).isfinite()


@pytest.mark.slow
def test_both_aids_work_with_inductor():
    step = parallel_step(Fragile, examples, **SPLITS["tp"], backend="inductor")
    with torch.profiler.profile() as profile:
        assert_same_steps(step, eager_step(Fragile), examples, [0])
    assert all(
        name in paths_in(profile)
        for name in ("shardir::forward", "module::first", "dist::all_reduce(tp)")
    )
    with torch.autograd.detect_anomaly(), pytest.raises(ShardirError, match=FAULTS[0][1]):
        step(examples(**FAULTS[0][0]))


def test_real_processes():
    assert script_on_processes("tests.test_debugging", 2).count("rank is done") == 2


if __name__ == "__main__":
    test_a_gradient_that_is_not_finite_is_skipped("dp", dict(optimizer=adamw, precision="bf16"))
    test_an_anomaly_is_named_and_changes_nothing("dp")
    test_an_anomaly_is_named_and_changes_nothing("pp")
    test_the_profiler_shows_phases_modules_and_collectives(
        "pp", [r"dist::send\(pp\)$", r"dist::recv\(pp\)$"]
    )
    print("rank is done", flush=True)
