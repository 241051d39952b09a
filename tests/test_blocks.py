"""Repeated layers: as functions in a program, folded for the passes, and lowered once."""

import random
from collections import Counter
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import shardir
from shardir import Mesh, PassManager, Program, ShardirError, ir
from shardir.comm.op_order import order_free_fingerprint
from shardir.frontend.export import export_first_step
from shardir.passes.cost import estimate
from shardir.passes.order import PIPELINE
from shardir.passes.pipeline import Pipeline
from shardir.passes.unfolding import unfold_stacks
from shardir.passes.unfolding.stacks import split_stack
from tests.deep import STACKS, Layer, Stack, deep_zoo, points
from tests.models import llama
from tests.own_loop_step import OwnLoop
from tests.parity import (
    adamw,
    assert_close,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)
from tests.zoo import FAST_LINKS, ZOO

FLAT = Pipeline(PIPELINE.without("fold-stacks").entries)


@pytest.fixture
def large(monkeypatch):
    """Has even tiny layers count as large, so that they stay folded to the end."""
    monkeypatch.setattr(unfold_stacks, "LARGE_BYTES", 0)


def exported(make, mesh=None, batch=points, **options):
    model = seeded(make)
    mesh = mesh or Mesh(dp=2)
    return export_first_step(model, seeded(batch), mesh, optimizer=adamw(model), **options)


def after(passes, program):
    return PassManager(passes, verify_each=True).run(program.clone())


def count(program, name):
    return sum(op.name == name for op in program.module.walk())


def parts(program):
    """All that a flat program consists of, in order, with each op's origin."""
    lines = str(program).splitlines()
    states = sorted(line for line in lines if "dist.state" in line)
    return states, [line for line in lines if "dist.state" not in line]


@pytest.mark.sampled(count=3)
@pytest.mark.parametrize("name", STACKS)
def test_inline_gives_back_what_was_outlined_folded_or_split(name):
    make, stacks = STACKS[name]
    flat = exported(make, clip_grad_norm=1.0)
    outlined = Program.parse(str(after("outline-blocks", flat)))
    assert parts(after("inline", outlined)) == parts(flat)
    for program in (flat, outlined):
        folded = Program.parse(str(after("fold-stacks", program)))
        assert stacks in (None, count(folded, "dist.stack"))
        assert parts(after("inline", folded)) == parts(flat)
    for stack in ir.stacks_of(folded.module).values():
        cut = random.Random(name).randrange(1, stack.count)
        split_stack(folded.module, stack, [cut, stack.count - cut])
    resumed = after("inline", Program.parse(str(folded)))
    assert order_free_fingerprint(resumed.module) == order_free_fingerprint(flat.module)


OPTIONS = {
    "zero3": dict(mesh=Mesh(dp=2), zero=3, optimizer=adamw, clip_grad_norm=0.05),
    "tp": dict(mesh=Mesh(dp=2, tp=2), zero=1, plan="megatron", recompute=["layers.*", "embed"]),
    "lazy": dict(mesh=Mesh(dp=3), lazy=True),
    "idle ranks": dict(mesh=Mesh(dp=4), zero=3),
    "tiles": dict(mesh=Mesh(dp=1), tiles=2),
}


@pytest.mark.sampled(
    count=2, keep=["buffers-zero3", "twice-tp", "plain-idle ranks", "supervised-tiles"]
)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", STACKS)
def test_a_folded_step_matches_eager(name, options, large):
    make, stacks = STACKS[name]
    options = OPTIONS[options] | ({"recompute": ["up.*"]} if name == "hourglass" else {})
    step = assert_parity(make, points, steps=2, rng="exact", **options)
    assert stacks in (None, count(step.program, "dist.stack"))


@pytest.mark.sampled(count=2, keep=["buffers"])
@pytest.mark.parametrize("name", STACKS)
def test_a_folded_call_matches_eager(name, large):
    make, _ = STACKS[name]

    class ByKeyword(OwnLoop):
        def __call__(self, batch):
            return super().__call__({"x": batch})

    fixed = dict(lazy=False, clip_grad_norm=None, skip_nonfinite=False, precision=None)
    step = ByKeyword(make, Mesh(dp=2), sgd, device="cpu", zero=3, rng="exact", **fixed)
    assert_same_steps(step, eager_step(make), points)


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize("name", ZOO)
def test_deep_models_of_the_zoo_fold_and_match_eager(name, large):
    mesh = Mesh(ep=2, tp=2) if name in ("mixtral", "gpt_oss") else Mesh(dp=2, tp=2)
    make, batch = deep_zoo(name, 10 if name in ("gemma2", "gpt_oss") else 7)
    step = assert_parity(make, batch, mesh, steps=2, plan="megatron", zero=3, rng="exact")
    assert count(step.program, "dist.stack") == (2 if name == "t5" else 1)


@pytest.mark.any_device
def test_each_layer_draws_the_numbers_that_it_would_in_a_flat_program(monkeypatch):
    make, _ = STACKS["twice"]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = []
    for large_bytes in (0, 1 << 40):
        monkeypatch.setattr(unfold_stacks, "LARGE_BYTES", large_bytes)
        step = parallel_step(make, points, Mesh(dp=2), recompute=["layers.*"], device=device)
        for _ in range(2):
            step(seeded(points))
        assert count(step.program, "dist.stack") == (large_bytes == 0)
        weights.append(step.full_state_dict())
    assert_close(*weights)


def test_a_users_pass_sees_each_body_once_and_changes_every_layer():
    seen = Counter()

    @dataclass(frozen=True)
    class Count(ir.ModulePass):
        name = "count"
        key: str

        def apply(self, ctx, op):
            seen[self.key] = sum(each.name == "aten.tanh" for each in op.walk())

    @dataclass(frozen=True)
    class TanhToSin(ir.ModulePass):
        name = "tanh-to-sin"

        def apply(self, ctx, op):
            for each in [each for each in op.walk() if each.name == "aten.tanh"]:
                ir.erase(each, [ir.Builder(each).aten("sin", each.operands[0])])

    model, x = seeded(partial(Stack, depth=12)), seeded(points)
    passes = {"imported": [Count("imported")], "sharded": [Count("sharded")]}
    shardir.parallelize(model, x, Mesh(dp=2), optimizer=sgd(model), passes=passes)
    assert seen == {"imported": 1, "sharded": 3}
    model = seeded(partial(Stack, depth=12))
    step = shardir.parallelize(model, x, Mesh(dp=2), passes=[TanhToSin()])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "tanh", torch.Tensor.sin)
        expected = seeded(partial(Stack, depth=12))(x)
    assert_close(step(x), expected.detach())


def test_a_pass_that_lets_each_layers_value_escape_is_refused():
    @dataclass(frozen=True)
    class ReturnInner(ir.ModulePass):
        name = "return-inner"

        def apply(self, ctx, op):
            step = ir.entry_of(op)
            repeated = ir.Repetition(step.body.block).stack_of
            inner = next(each for each in repeated if each.name == "aten.tanh")
            ir.return_of(step).operands = [inner.results[0]]
            ir.refresh_signature(step)

    with pytest.raises(ShardirError, match=r"reads a value of each layer.*dist.collect.*inline"):
        after(PIPELINE.extended("sharded", [ReturnInner()]), exported(Stack))


@pytest.mark.parametrize(
    "options",
    [
        {"plan": {"layers.4.up": "colwise", "layers.4.down": "rowwise"}},
        {"recompute": ["layers.4"]},
        {"tiles": {"layers.4": 2}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_layer_that_an_option_names_stands_apart(options):
    program = after(
        PIPELINE.through("fold-stacks"), exported(partial(Stack, depth=12), Mesh(tp=2), **options)
    )
    folded = [block for s in ir.stacks_of(program.module).values() for (block,) in s.repeats]
    assert "layers.4" not in folded
    assert "layers.8" in folded


def test_passes_that_run_alone_get_the_flat_program():
    program = after("outline-blocks", exported(Stack))
    assert count(program, "func.call")
    assert count(after("canonicalize,plan,propagate", program), "aten.tanh") == 7


def test_an_error_names_the_layer_that_failed(large):
    class Picking(Layer):
        def __init__(self, index):
            super().__init__()
            self.register_buffer("columns", torch.arange(6) + 100 * (index == 5))

        def forward(self, x):
            return super().forward(x).index_select(1, self.columns)

    step = parallel_step(partial(Stack, Picking, depth=9), points, Mesh(dp=1))
    with pytest.raises(ShardirError, match=r"in module 'layers\.5'"):
        step(points())


BIG = dict(hidden_size=2048, intermediate_size=8192, num_attention_heads=16, num_key_value_heads=8)


def big_llama(layers, mesh, **options):
    with torch.device("meta"), shardir.lazy_init():
        model = llama(**BIG, num_hidden_layers=layers)
    ids = torch.zeros(16, 1024, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = {"input_ids": ids, "labels": ids}
    return shardir.export(model, batch, mesh, optimizer=optimizer, precision="bf16", **options)


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (Mesh(dp=8), {"zero": 3}),
        (Mesh(dp=8), {"zero": 0}),
        (Mesh(dp=16), {"zero": 2, "clip_grad_norm": 1.0}),
        (Mesh(dp=4, tp=2), {"zero": 1, "plan": "auto", "cluster": FAST_LINKS}),
        (Mesh(dp=8), {"zero": 3, "memory_limit": "3GB"}),
    ],
    ids=str,
)
def test_a_folded_step_is_predicted_to_be_as_good_as_a_flat_one(mesh, options):
    program = big_llama(10, mesh, **options)
    folded, flat = (
        estimate(PassManager(each).run(program.clone()).module) for each in (PIPELINE, FLAT)
    )
    assert ir.stacks_of(folded.module)
    assert folded.seconds <= 1.01 * flat.seconds
    assert folded.peak_bytes <= (ir.options_of(flat.module).memory_limit or 1.01 * flat.peak_bytes)
    assert folded.bytes_sent(0) == pytest.approx(flat.bytes_sent(0), rel=0.01)


def test_the_compiled_ops_do_not_grow_with_the_depth(large):
    sizes = []
    for depth in (7, 14):
        step = parallel_step(partial(Stack, depth=depth), points, Mesh(dp=2), adamw, zero=3)
        sizes.append(sum(1 for _ in ir.body_ops(step.program.module)))
    assert sizes[0] == pytest.approx(sizes[1], rel=0.05)


@dataclass(frozen=True)
class Noise(ir.ModulePass):
    name = "noise"

    def apply(self, ctx, op):
        for gradient in [each for each in ir.body_ops(op) if each.name == "optim.gradient"]:
            builder, (shape, dtype, _) = ir.Builder(gradient), ir.tensor_of(gradient.operands[0])
            noise = builder.aten("normal", shape=shape, dtype=dtype, mean=0.0, std=1.0)
            gradient.operands[0] = builder.aten("add", gradient.operands[0], noise)


def test_a_random_op_that_a_pass_adds_differs_in_each_layer(large):
    noisy, plain = (parallel_step(Stack, points, Mesh(dp=2), passes=x) for x in ([Noise()], []))
    for step in (noisy, plain):
        step(seeded(points))
    ours, theirs = noisy.full_state_dict(), plain.full_state_dict()
    names = [f"layers.{index}.up.weight" for index in range(7)]
    assert len({round((ours[name] - theirs[name]).sum().item(), 3) for name in names}) == 7


def test_a_weight_that_is_dealt_to_a_layer_must_not_change_before_the_backward_pass(large):
    def scaled(layers, x):
        for layer, gain in zip(layers, model.gains, strict=True):
            x = layer(x) * gain
        return x

    model = Stack(run=scaled, depth=8)
    model.gains = torch.nn.ParameterList(torch.rand(6) for _ in range(8)).requires_grad_(False)
    loss = shardir.distribute(model, Mesh(dp=2))(points())
    model.gains[4].mul_(3)
    with pytest.raises((ShardirError, RuntimeError), match=r"gains\.4"):
        loss.backward()


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize("last", ["insert-reshards", "lower-reshard"])
def test_a_program_whose_twins_are_not_declared_yet_is_whole(last):
    model, batch = seeded(Stack), points()
    program = shardir.export(model, batch, Mesh(dp=2), optimizer=sgd(model))
    program = Program.parse(str(after(PIPELINE.through(last), program)))
    assert program.plan.keys() == dict(model.named_parameters()).keys()
    assert shardir.check(program)
    assert shardir.check(model, batch, program, optimizer=sgd(model), steps=1)


def test_the_report_names_every_layer_that_an_op_stands_for(large):
    report = str(
        exported(Stack, Mesh(tp=2), plan={"*.up": "colwise", "*.down": "rowwise"}).report()
    )
    collectives = report.partition("Collectives")[2].partition("\n\n")[0]
    assert "layers.{0-6}" in collectives and "{0-1,6}" not in collectives
