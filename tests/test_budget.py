"""One memory limit decides ZeRO, microbatches, tiles and recomputation, and the real peak stays under it."""

import re
from collections import Counter
from functools import cache, partial
from itertools import pairwise

import pytest
import torch
from torch import nn

import shardir
from benchmarks.race import weighed
from shardir import Mesh, PassManager, Program, ShardirError
from shardir.dialects.compile_stage import record_of
from shardir.dialects.module import body_ops
from shardir.dialects.settings import options_of
from shardir.passes.cost import estimate
from tests.parity import adamw, assert_parity, assert_same_steps, eager_step, parallel_step, seeded
from tests.test_tiles import PLAN, Model, plain, tokens

SLOW_PRODUCTS = {"base": "h100", "launch": 0, "latency": 0, "node_hop": 0, "single_flops": 1e11}
"""On a GPU, all kernels of so small a model would take the same time."""


def batch():
    return tokens(8, 64)


@cache
def exported(mesh):
    model = seeded(Model)
    options = dict(loss=plain, plan={}, cluster=SLOW_PRODUCTS, offload=[])
    return str(shardir.export(model, batch(), mesh, optimizer=adamw(model), **options))


def compiled(options="", mesh=Mesh(dp=2)):  # noqa: B008
    return PassManager(f"auto-parallel{{{options}}}").run(Program.parse(exported(mesh)))


def least_memory(compile_):
    with pytest.raises(ShardirError, match="no plan fits") as refusal:
        compile_(1000)
    return int(re.search(r"least possible is ([\d,]+)", refusal.value.message)[1].replace(",", ""))


def counts(program):
    return Counter(op.name for op in body_ops(program.module))


def test_a_program_that_fits_is_left_alone():
    assert (
        counts(compiled("memory_limit=1GB"))
        == counts(compiled("recompute=auto"))
        == counts(compiled())
    )


def test_cheap_ops_are_repeated_before_dear_ones():
    free = compiled("tiles=head:8")
    peak = estimate(free.module).peak_bytes
    loose, tight = (
        compiled(f"tiles=head:8 zero=0 memory_limit={int(peak * share)}") for share in (0.9, 0.75)
    )
    assert counts(loose)["aten.silu"] > counts(free)["aten.silu"]
    assert counts(tight)["aten.mm"] > counts(loose)["aten.mm"] == counts(free)["aten.mm"]


def test_at_equal_memory_it_is_no_slower_than_recomputing_every_layer():
    layers = estimate(compiled("recompute=layers.* tiles=1").module)
    chosen = estimate(
        compiled(f"recompute=auto tiles=1 zero=0 memory_limit={layers.peak_bytes}").module
    )
    assert chosen.peak_bytes <= layers.peak_bytes and chosen.seconds < layers.seconds


@pytest.mark.slow
def test_the_measured_peak_is_under_each_limit_and_tighter_ones_cost_time():
    def make(limit):
        return parallel_step(
            Model, batch, Mesh(dp=1), adamw, loss=plain, memory_limit=limit, cluster=SLOW_PRODUCTS
        )

    least, most, seconds = (
        least_memory(make),
        estimate(compiled(mesh=Mesh(dp=1)).module).peak_bytes,
        [],
    )
    for limit in (most, (3 * least + most) // 4, least):
        step, peak = weighed(lambda limit=limit: make(limit), lambda _: batch())
        assert 0.85 * estimate(step.program.module).peak_bytes <= peak <= limit
        seconds.append(estimate(step.program.module).seconds)
    assert least < most / 3 and all(a < b for a, b in pairwise(seconds))


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (Mesh(dp=2), dict(zero=3)),
        (Mesh(pp=2), dict(microbatches=4)),
        (Mesh(tp=2), dict(plan=PLAN, sequence_parallel=True)),
    ],
    ids=repr,
)
def test_the_least_memory_gives_the_same_answer(mesh, options):
    options = dict(
        loss=plain,
        cluster=SLOW_PRODUCTS,
        rng="exact" if "pp" not in repr(mesh) else None,
        **options,
    )
    model = lambda: Model(0.2 if options["rng"] else 0.0)  # noqa: E731
    least = least_memory(
        lambda limit: parallel_step(model, batch, mesh, memory_limit=limit, **options)
    )
    step = assert_parity(model, batch, mesh, steps=1, memory_limit=least, **options)
    savings = record_of(step.program.module).savings
    assert savings["tiles"] and savings["recomputed"]


@pytest.mark.parametrize(
    ("mesh", "shapes", "limit"),
    [
        (Mesh(dp=2, cp=2), [(16, 64), (15, 63), (13, 57)], 300_000),
        pytest.param(
            Mesh(dp=2, cp=2), [(16, 64), (15, 63), (16, 61)], None, marks=pytest.mark.slow
        ),
        pytest.param(Mesh(cp=4), [(2, 64), (2, 61), (1, 63)], None, marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_a_limit_that_fits_a_batch_fits_smaller_ones(mesh, shapes, limit):
    def make(limit):
        return parallel_step(
            Model, partial(tokens, *shapes[0]), mesh, loss=plain, zero=3, memory_limit=limit
        )

    limit = limit or least_memory(make)
    step = make(limit)
    eager = eager_step(Model, loss=plain)
    for turn, shape in enumerate(shapes):
        assert_same_steps(step, eager, partial(tokens, *shape), [turn])
    assert all(
        estimate(program.module).peak_bytes <= limit
        for program in step._session.programs._programs.values()
    )


def test_microbatches_are_as_few_as_fit():
    off = "zero=0 tiles=1 recompute=embed"
    peaks = {
        count: estimate(compiled(f"{off} microbatches={count}").module).peak_bytes
        for count in (1, 2, 4)
    }
    for count, peak in peaks.items():
        assert (
            options_of(compiled(f"{off} microbatches=auto memory_limit={peak}").module).microbatches
            == count
        )


def test_microbatches_fill_a_pipeline():
    assert options_of(compiled("microbatches=auto", Mesh(pp=2)).module).microbatches == 8


def test_microbatches_that_would_change_the_answer_are_not_chosen():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    loss = lambda model, x: model(x).square().mean()  # noqa: E731
    options = dict(optimizer=adamw(model), loss=loss, microbatches="auto", memory_limit=1000)
    with pytest.raises(ShardirError, match="no plan fits"):
        PassManager("auto-parallel").run(
            shardir.export(model, torch.randn(64, 8), Mesh(dp=2), **options)
        )


def test_zero_stays_inside_a_node_if_that_fits():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
    cluster = {"base": "h100", "node_size": 4, "network_bandwidth": 1e8}
    loss = lambda model, x: model(x).square().mean()  # noqa: E731

    def chosen(limit):
        options = dict(
            optimizer=adamw(model), loss=loss, memory_limit=limit, cluster=cluster, microbatches=2
        )
        program = PassManager("auto-parallel").run(
            shardir.export(model, torch.randn(16, 512), Mesh(dp=8), **options)
        )
        return options_of(program.module)

    assert (chosen("8MB").zero_group, chosen(least_memory(chosen)).zero_group) == (4, None)


@pytest.mark.slow
def test_the_report_says_what_was_chosen():
    program = compiled(
        f"zero=0 memory_limit={least_memory(lambda limit: compiled(f'zero=0 memory_limit={limit}'))}"
    )
    report = " ".join(Program.parse(str(program)).report().split())
    assert re.search(
        r"Memory budget .*tiles head in \d+.*recomputed silu x \d.*cost .* a step.*would save",
        report,
    )


def test_a_refusal_names_a_teacher():
    teacher = torch.nn.Linear(8, 4096)

    def loss(model, batch):
        return plain(model, batch) + teacher(model.hidden(batch["ids"]).detach()[:1, :1]).mean()

    with pytest.raises(
        shardir.ShardirError, match=r"a teacher part of the model \(.* 147,456 bytes"
    ) as error:
        parallel_step(Model, lambda: tokens(1, 7), Mesh(cp=2), loss=loss, memory_limit=1000)
    assert "microbatches" not in str(error.value)
