"""`passes=` on each entry point, `check` with passes or a program, and installed packages' passes."""

import os
import re
import sys
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, PassManager, Program, ShardirError, Step, ir
from shardir.frontend import custom_rules
from shardir.passes.spec import text_of
from shardir.support import plugins
from shardir.tools.opt import main
from tests.launcher import ROOT, on_processes
from tests.loops import plain
from tests.models import llama
from tests.parity import assert_close, assert_parity, parallel_step, seeded, sgd
from tests.user_passes import Bf16Reductions, Crash, DropReductions, Look, Negated, Scale

MLP = ROOT / "examples" / "mlp.mlir"
POINTS = ("imported", "sharded", "lowered")


class Net(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return self.down(self.up(x).tanh()).square().mean()


def rows(count=4, width=6):
    return torch.randn(count, width)


def exported(mesh=None, **options):
    model = seeded(Net)
    return shardir.export(model, rows(), mesh or Mesh(dp=2), optimizer=sgd(model), **options)


def count(program, name):
    return sum(op.name == name for op in ir.body_ops(program.module))


DOUBLED = Scale("aten.tanh")


def doubled(x, model):
    return model.down(2 * model.up(x).tanh()).square().mean()


@pytest.mark.any_device
def test_each_compile_runs_each_pass_once_and_in_order():
    looks = {point: Look() for point in POINTS}
    passes = {point: [Negated, looks[point]] for point in reversed(POINTS)}
    step = assert_parity(Net, rows, Mesh(dp=2), steps=1, passes=passes)
    assert count(step.program, "aten.neg") == 6 and "shardir.passes" not in str(step.program)
    step(rows(5))
    step.evaluate(rows())
    assert [len(look.seen) for look in looks.values()] == [step.compiles] * 3 == [3] * 3
    forms = [look.seen[0][1] & {"dist.reshard", "dist.all_reduce"} for look in looks.values()]
    assert forms == [set(), {"dist.reshard"}, {"dist.all_reduce"}]


def _call_in_own_loop():
    model = shardir.distribute(seeded(Net), Mesh(dp=2), passes={"sharded": [DOUBLED]})
    for x in (seeded(rows), seeded(partial(rows, 7))):
        assert_close(plain(model(x)), doubled(x, seeded(Net)))


def test_distribute_runs_them_for_each_shape():
    _call_in_own_loop()


def _give_ranks_other_options():
    passes = {"lowered": [Scale("aten.tanh", by=1.0 + int(os.environ["RANK"]))]}
    with pytest.raises(ShardirError, match="program"):
        parallel_step(Net, rows, Mesh(dp=2), passes=passes)


@dataclass(frozen=True)
class FailsOnRank1(ir.ModulePass):
    name = "fails-on-rank-1"

    def apply(self, ctx, module):
        assert os.environ["RANK"] != "1"


def _fail_on_one_rank():
    with pytest.raises((AssertionError, ShardirError), match="raised in the pass fails-on-rank-1"):
        parallel_step(Net, rows, Mesh(dp=2), passes=[FailsOnRank1()])


def _take_rank_0s_program():
    """Ranks whose ops are in other orders take rank 0's program, and keep their own passes."""
    look = Look()
    program = exported(passes={"lowered": [look]})
    if os.environ["RANK"] == "1":
        first, second = [op for op in ir.body_ops(program.module) if op.name == "dist.load"][:2]
        second.detach()
        first.parent.insert_op_before(second, first)
    Step(program, state=seeded(Net).state_dict())
    assert len(look.seen) == 1


def _on_two_ranks():
    for case in (
        _call_in_own_loop,
        _give_ranks_other_options,
        _fail_on_one_rank,
        _take_rank_0s_program,
    ):
        case()


@pytest.mark.slow
@pytest.mark.any_device
def test_on_real_processes():
    on_processes(_on_two_ranks)


@pytest.mark.slow
def test_distribute_trainer_takes_them(tmp_path):
    from tests.trainers import make_trainer, saved_model

    look = Look()
    trainer = make_trainer("plain", saved_model(tmp_path), tmp_path, 2)
    shardir.distribute_trainer(trainer, Mesh(dp=2), passes={"lowered": [look]}).train()
    assert any("dist.all_reduce" in ops for _, ops in look.seen)


@pytest.mark.slow
def test_rank_meshes_runs_them_on_each_mesh():
    look = Look()
    model = seeded(Net)
    ranking = shardir.rank_meshes(model, rows(), 2, optimizer=sgd(model), passes=[look], max_pp=1)
    assert {each.mesh.size_of("tp") for each in ranking} == {1, 2}
    assert {ir.mesh_of(module).size_of("tp") for module, _ in look.seen} == {1, 2}


def padded():
    ids = torch.randint(3, 20, (4, 64))
    mask = torch.arange(64) < torch.tensor([[5], [9], [64], [7]])
    return dict(input_ids=ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100))


@pytest.mark.slow
def test_the_packed_form_gets_them_too():
    look = Look()
    passes = {"imported": "cse,dce", "sharded": [Negated(), "cse,dce"], "lowered": [look]}
    assert_parity(llama, padded, Mesh(dp=2), passes=passes)
    assert ["@rows.plan" in ir.print_module(module) for module, _ in look.seen] == [False, True]


@pytest.mark.slow
def test_a_packed_program_can_be_checked_and_has_no_graph():
    model = seeded(llama)
    packed = shardir.export(model, padded(), Mesh(dp=2), optimizer=sgd(model))
    PassManager("auto-parallel{skip_rows}").run(packed)
    with pytest.raises(ShardirError, match="the pass scale changes the result"):
        shardir.check(packed, passes={"lowered": [Scale("aten.silu")]})
    with pytest.raises(ShardirError, match="a packed program has no standalone graph"):
        packed.graph()


@dataclass(frozen=True)
class SlowReductions(ir.ModulePass):
    """Puts a large product of zeros in front of each all-reduce of a matrix."""

    name = "slow-reductions"

    def apply(self, ctx, module):
        for op in ir.body_ops(module):
            if isinstance(op, ir.AllReduceOp) and len(ir.tensor_of(op.operands[0]).shape) == 2:
                b = ir.Builder(op)
                layout = ir.Layout.replicated(ir.mesh_of(module), (1 << 15, 1 << 15))
                (zeros,) = b.op(
                    "full", [], [ir.tensor_type(layout.shape, "f32", layout)], fill_value=0
                )
                total = b.compute("sum", b.compute("mm", zeros, zeros), shape=(), dim=[0, 1])
                op.operands[0] = b.compute("mul", op.operands[0], b.compute("exp", total))


@pytest.mark.slow
def test_the_planner_costs_their_effect():
    def plan(**options):
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(4096, 16384), nn.ReLU(), nn.Linear(16384, 4096))
            program = shardir.export(model, rows(4096, 4096), Mesh(tp=4), plan="auto", **options)
        return PassManager("auto-parallel").run(program)

    assert count(plan(), "dist.all_reduce") == 1
    assert count(plan(passes={"lowered": [SlowReductions()]}), "dist.all_reduce") == 0


def test_export_runs_the_first_point_and_keeps_the_others(monkeypatch):
    monkeypatch.setattr(PassManager, "known", dict(PassManager.known))
    program = exported(passes={"imported": [Negated()], "lowered": [DOUBLED]})
    assert count(program, "aten.neg") == 2
    saved = Program.parse(str(program))
    assert '#dist.passes<lowered "scale{kind=aten.tanh}">' in str(saved)
    with pytest.raises(ShardirError, match="unknown pass 'scale'"):
        Step(saved)
    PassManager.register(Scale)
    x = rows()
    for each in (program, saved):
        assert_close(Step(each, state=seeded(Net).state_dict())(x), doubled(x, seeded(Net)))


def test_text_that_cannot_hold_a_pass_is_not_taken_for_it():
    saved = Program.parse(str(exported(passes={"lowered": [Look()]})))
    with pytest.raises(ShardirError, match=r"look\{\.\.\.\}, whose options no text can hold"):
        saved.report()


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("a b,c", 'scale{kind="a b,c"}'),
        ('a"b', "scale{...}"),
        ("a\nb", "scale{...}"),
        (1, "scale{...}"),
    ],
)
def test_a_pass_as_text(kind, text):
    assert text_of(Scale(kind)) == text


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ({"lowerd": "cse"}, "unknown point 'lowerd'.*did you mean 'lowered'"),
        ("css", "unknown pass 'css'; did you mean 'cse'"),
        ([print], "is not a pass"),
        ({"lowered": {"cse"}}, "is not a pass"),
        ("overlap{size=1}", "overlap has no option 'size'"),
        ({"lowered": "localize"}, "localize cannot run inside the pipeline"),
    ],
)
def test_bad_values_are_refused_before_tracing(passes, message):
    with pytest.raises(ShardirError, match=message):
        shardir.parallelize(nn.Module(), rows(), Mesh(dp=2), passes=passes)


def test_an_exception_keeps_its_type_and_names_the_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDIR_REPRODUCER", str(tmp_path / "failed.mlir"))
    with pytest.raises(KeyError, match="raised in the pass crash") as caught:
        parallel_step(Net, rows, Mesh(dp=2), passes={"sharded": [Crash()]})
    assert caught.traceback[-1].name == "apply"
    assert "added-passes{point=sharded}" in (tmp_path / "failed.mlir").read_text()


@pytest.mark.slow
def test_a_pass_that_breaks_a_candidate_is_named():
    with pytest.raises(ShardirError, match="after the pass drop-reductions"):
        exported(Mesh(dp=2, tp=2), plan="auto", passes={"lowered": [DropReductions()]}).report()


@pytest.mark.parametrize(
    ("point", "axes", "options"),
    [
        ("lowered", dict(dp=2), {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                ("sharded", dict(dp=2), dict(zero=2)),
                ("lowered", dict(dp=2, pp=2), dict(microbatches=2, zero=1)),
                ("sharded", dict(dp=2, tp=2), dict(memory_limit="1GB")),
                ("lowered", dict(dp=2), dict(backend="inductor")),
            )
        ),
    ],
    ids=str,
)
def test_a_reduction_in_bf16_is_kept(point, axes, options):
    """The result is that of rounding each rank's gradient, and then their sum."""
    step = parallel_step(Net, rows, Mesh(**axes), passes={point: [Bf16Reductions()]}, **options)
    x = rows()
    step(x)
    model = seeded(Net)
    halves = [torch.autograd.grad(model(half) / 2, model.down.weight)[0] for half in x.chunk(2)]
    rounded = (halves[0].bfloat16() + halves[1].bfloat16()).float()
    gradient = (model.down.weight - step.full_state_dict()["down.weight"]) / 0.1
    assert_close(gradient, rounded, rtol=0, atol=1e-6)
    assert not torch.allclose(gradient, sum(halves), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_inductor_keeps_a_lossy_cast_between_two_ops():
    program = Program.parse("""
    dist.mesh @m = <dp = 1>
    func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
      %0 = aten.abs(%x) : tensor<8xf32>
      %1 = aten.to(%0) {lossy = true} : tensor<8xbf16>
      %2 = aten.to(%1) : tensor<8xf32>
      %3 = aten.neg(%2) : tensor<8xf32>
      func.return %3 : tensor<8xf32>
    }""")
    x = torch.randn(8)
    assert torch.equal(Step(program, backend="inductor")(x), -x.abs().bfloat16().float())


class Nameless(ir.ModulePass):
    """Emits a reshard or an op without a layout in front of the tanh, and is no dataclass."""

    def __init__(self, reshards):
        self.reshards = reshards

    def apply(self, ctx, module):
        (op,) = (op for op in ir.body_ops(module) if op.name == "aten.tanh")
        x = op.operands[0]
        whole = ir.Layout.replicated(ir.mesh_of(module), ir.tensor_of(x).shape)
        ir.Builder(op).reshard(x, whole) if self.reshards else ir.Builder(op).aten("neg", x)


@pytest.mark.parametrize(
    ("reshards", "message"), [(True, "too late for a dist.reshard"), (False, "Builder.compute")]
)
def test_an_op_that_does_not_fit_its_point_is_refused(reshards, message):
    with pytest.raises(ShardirError, match=rf"passes.py:\d+: .*{message}.*after the pass Nameless"):
        parallel_step(Net, rows, Mesh(dp=2), passes={"lowered": Nameless(reshards)})


@pytest.mark.slow
def test_a_program_in_bf16_is_compared_with_itself_in_that_precision():
    shardir.check(exported(precision="bf16"))
    with pytest.raises(ShardirError, match="the pass scale changes the result"):
        shardir.check(exported(precision="bf16", passes={"lowered": [DOUBLED]}))


def checked(*arguments, **options):
    model = seeded(Net)
    return shardir.check(model, rows(), *arguments, optimizer=sgd(model), steps=1, **options)


def test_check_names_the_first_pass_that_changes_the_result():
    """The pass leaves a program in fp64 alone, so a retry in that would forgive it."""
    passes = {"imported": "cse", "sharded": [Bf16Reductions()], "lowered": [Negated()]}
    with pytest.raises(
        ShardirError, match="the pass bf16-reductions changes the result: in step 1"
    ):
        checked(Mesh(dp=2), passes=passes)
    assert not checked(Mesh(dp=2), passes=passes, rtol=0.02).needed_fp64


def test_check_compares_a_program_with_its_model():
    program = PassManager("auto-parallel").run(exported())
    assert checked(program).values == 4
    with pytest.raises(ShardirError, match="the loss differs from eager PyTorch"):
        checked(PassManager([DOUBLED]).run(program))
    with pytest.raises(ShardirError, match="cannot take zero with a Program"):
        checked(program, zero=1)
    with pytest.raises(ShardirError, match="it needs optimizer="):
        shardir.check(Net(), rows(), program)


def test_check_compares_a_program_with_itself():
    program = Program.parse(MLP.read_text())
    assert "match the program before its passes" in str(shardir.check(program))
    with pytest.raises(ShardirError, match="the pass scale changes the result: the output is"):
        shardir.check(program, passes={"sharded": [Scale(by=1.01)]})
    with pytest.raises(ShardirError, match="to check a back end, give the model"):
        shardir.check(program, backend="inductor")
    with pytest.raises(ShardirError, match="compiled already"):
        shardir.check(PassManager("auto-parallel").run(program))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives a function that installs a package with one module, and these entry points."""

    def forget():
        plugins.installed.cache_clear()
        custom_rules._load_installed_rules.cache_clear()
        sys.modules.pop("my_plugin", None)

    def install(entry_points, source):
        metadata = tmp_path / "my_plugin-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my-plugin\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(entry_points)
        (tmp_path / "my_plugin.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        forget()

    yield install
    forget()


def test_an_installed_pass_can_be_named(install, capsys):
    entries = (
        "[shardir.passes]\nscale = my_plugin:Scale\nbroken = my_plugin:Gone\nodd = my_plugin:Scale"
    )
    install(entries, "from tests.user_passes import Scale")
    assert main(["--cse", str(MLP)]) == 0 and "my_plugin" not in sys.modules
    assert main(["--scale=by=3", str(MLP)]) == 0 and "other = 3.0" in capsys.readouterr().out
    assert count(exported(passes="scale{kind=aten.tanh}"), "aten.mul") > count(
        exported(), "aten.mul"
    )
    with pytest.raises(
        ShardirError, match=r"cannot load .*my_plugin:Gone' of the package my-plugin"
    ):
        PassManager("broken")
    with pytest.raises(ShardirError, match="whose name is 'odd'"):
        PassManager("odd")


@torch.library.custom_op("added_passes::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)


def test_an_installed_rule_applies(install):
    source = "import shardir\nshardir.sharding_rule('...->...')('added_passes::double')"
    install("[shardir.rules]\nmine = my_plugin", source)
    program = shardir.export(nn.Identity(), rows(), Mesh(dp=2), loss=lambda _, x: double(x).sum())
    assert re.search(r"added_passes\.double.*rule = \{spec", str(program))
