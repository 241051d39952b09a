"""Finding a fault in a pass: dumps, reproducers, `--check-each`, and when the verifier runs."""

import difflib
import re
import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardir
from shardir import Mesh, PassManager, Program, ShardirError, ir
from shardir.passes import checking
from shardir.passes.overlapping.overlap import Overlap
from tests.launcher import ROOT
from tests.models import Words, llama, words
from tests.parity import adamw, seeded
from tests.test_opt import opt  # noqa: F401
from tests.test_random_options import PLAN, Tiny, tokens
from tests.user_passes import Scale
from tests.zoo import text

# ruff: noqa: F811

MLP = (ROOT / "examples" / "mlp.mlir").read_text()
LOAD = ("--load", "tests.user_passes")


def training_step(make_model=Words, make_batch=words, mesh=None, **options):
    model = seeded(make_model)
    batch = seeded(make_batch)
    return str(shardir.export(model, batch, mesh or Mesh(dp=2), optimizer=adamw(model), **options))


@dataclass(frozen=True)
class Copy(ir.ModulePass):
    """Replaces every op and value by a new one."""

    name = "copy"

    def apply(self, ctx, module):
        body = module.body.clone()
        module.detach_region(module.body)
        module.add_region(body)


def test_a_diff_of_two_dumps_shows_only_the_change(opt):
    flags = "--load", __name__, "--scale=kind=aten.silu", "--copy", "--print-ir-before-all"
    _, _, err = opt(training_step(), *LOAD, *flags, "--cse")
    first, scaled, copied = (dump.splitlines() for dump in re.split(r"// -----//.*\n", err)[1:])
    added = [line for line in difflib.ndiff(first, scaled) if line.startswith("+")]
    assert added and all("aten.mul" in line for line in added) and len(added) == 6
    assert copied == scaled


@pytest.mark.parametrize(
    "flags",
    [("--propagate", "--crash"), ("--add-passes=lowered:scale,drop-reductions", "--auto-parallel")],
)
def test_a_reproducers_command_fails_in_the_same_way(opt, flags):
    source = MLP.replace("dist.reshard %narrow", "aten.tanh(%narrow)")
    code, _, err = opt(source, *LOAD, *flags, "--reproducer", "in.mlir")
    reproducer = Path("in.mlir").read_text()
    _, tool, *arguments, _ = shlex.split(reproducer.splitlines()[0])
    assert (code, tool) == (1, "shardir-opt")
    first, again = (
        re.search("error: .*", each)[0] for each in (err, opt(reproducer, *arguments)[2])
    )
    assert first == again and "the pass" in first


def test_no_reproducer_is_written_without_a_failure(opt):
    assert opt(MLP, "--auto-parallel", "--reproducer", "failed.mlir")[0] == 0
    assert not Path("failed.mlir").exists()


@dataclass(frozen=True)
class Edit(ir.ModulePass):
    """Makes one small change in place, which leaves the program malformed."""

    name = "edit"
    what: str = "nothing"

    def apply(self, ctx, module):
        product, relu, *_ = ir.body_ops(module)
        if self.what == "attribute":
            relu.attributes["dim"] = ir.to_attr(1)
        elif self.what == "operand":
            relu.operands[0] = product.operands[0]
        elif self.what == "type":
            ir.set_type(relu.results[0], ir.tensor_type((4, 128), "i32"))
        elif self.what == "argument":
            ir.set_type(product.operands[0], ir.tensor_type((4, 32), "f32"))
        elif self.what == "order":
            product.detach()
            relu.parent.insert_op_after(product, relu)
        elif self.what == "module":
            module.attributes["shardir.zero"] = ir.to_attr(7)


def test_a_pass_that_changes_nothing_is_not_verified():
    with mock.patch.object(checking, "verify") as verify:
        PassManager([Edit(), Edit(), Scale(), Edit()], verify_each=True).run(Program.parse(MLP))
    assert verify.call_count == 2  # the first has an input that nobody has verified


@pytest.mark.parametrize("what", ["attribute", "operand", "type", "argument", "order", "module"])
def test_any_change_is_verified(what):
    with pytest.raises(ShardirError, match="after the pass edit"):
        PassManager([Edit(), Edit(what)]).run(Program.parse(MLP))


@pytest.mark.slow
def test_check_each_names_the_first_pass_that_changes_the_result(opt):
    passes = "--add-passes=sharded:scale{by=1},negated", "--add-passes=lowered:scale{by=1.01}"
    flags = *LOAD, *passes, "--auto-parallel", "--localize", "--check-each"
    code, out, err = opt(MLP, *flags, "--print-ir-after=scale")
    assert (code, out, err.count("IR Dump")) == (1, "", 2)
    assert "error: the pass scale changes the result: the output is" in err
    code, _, err = opt(MLP, *flags, "--check-rtol=0.02")
    assert code == 0 and "the result after localize is not checked" in err


@pytest.mark.slow
def test_check_each_finds_a_built_in_pass_too(opt, monkeypatch):
    monkeypatch.setattr(Overlap, "apply", lambda _, ctx, op: Scale().apply(ctx, op))
    assert "the pass overlap changes" in opt(MLP, "--auto-parallel", "--check-each")[2]


@pytest.mark.slow
def test_check_each_sees_a_wrong_gradient_through_adam(opt):
    flags = "--scale=kind=aten.silu_backward", "--check-each"
    assert "changes the result: the update of" in opt(training_step(), *LOAD, *flags)[2]


TINY = partial(Tiny, True, (), 0.0, True), partial(tokens, 5, 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "axes", "options"),
    [
        (
            TINY,
            dict(dp=2, tp=2),
            dict(plan=PLAN, zero=3, sequence_parallel=True, clip_grad_norm=0.1),
        ),
        (TINY, dict(pp=2, dp=2), dict(microbatches=2, recompute=["blocks.*"], zero=1)),
        (TINY, dict(cp=2), dict(context_parallel="ring", precision="bf16")),
        (TINY, dict(dp=4), dict(tiles=2, dynamic=True, zero=2, zero_group=2, microbatches="auto")),
        ((partial(Tiny, True, (), 0.25, experts=2), TINY[1]), dict(ep=2), dict(rng="exact")),
        ((llama, text), dict(tp=2), dict(memory_limit="1GB")),
    ],
)
def test_check_each_finds_no_fault_in_the_pipeline(opt, case, axes, options):
    passes = [f"--add-passes={point}:cse,dce" for point in ("imported", "sharded", "lowered")]
    flags = *passes, "--auto-parallel", "--cse", "--dce", "--check-each"
    code, _, err = opt(training_step(*case, Mesh(**axes), **options), *flags)
    assert code == 0 and "NaN" not in err, err


def test_check_each_refuses_random_numbers_that_follow_the_layouts(opt):
    source = str(shardir.export(torch.nn.Dropout(), torch.ones(4), Mesh(dp=2)))
    assert 'export it with rng="exact"' in opt(source, "--auto-parallel", "--check-each")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rank=1"], "--rank goes with --emit=torch"),
        (["--emit=torch", "--report"], "each replace the output"),
        (["--emit=torch", "--rank=4"], "from 0 to 3"),
        (["--check-rtol=0.1"], "goes with --check-each"),
        (["--print-ir-before=auto-parallel"], "stands for other passes"),
        (["--add-passes=lower:cse"], "did you mean 'lowered'"),
    ],
)
def test_bad_flags(opt, flags, message):
    code, _, err = opt(MLP, *flags)
    assert code == 1 and message in err
