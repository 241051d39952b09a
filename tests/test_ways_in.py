"""The ways in beside a model: a `torch.export.ExportedProgram`, and the `torch` dialect."""

import io
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.export import Dim

import shardir
from shardir import Mesh, Program, ShardirError, ir
from shardir.frontend import traced_step
from tests.launcher import on_processes
from tests.loops import plain
from tests.models import Words, llama, words
from tests.parity import Eager, adamw, assert_close, assert_same_steps, eager_step, seeded, sgd
from tests.zoo import text

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


def as_tuple(rows=4):
    batch = words(rows)
    return tuple(batch.values()) if isinstance(batch, dict) else tuple(batch)


def exported(make_model=Words, dynamic=False):
    rows = Dim("rows", max=64)
    shapes = ({0: rows}, {0: rows}) if dynamic else None
    return torch.export.export(seeded(make_model), seeded(as_tuple), dynamic_shapes=shapes)


@pytest.mark.any_device
def test_it_trains_as_its_model_with_a_plan_by_module_and_new_shapes():
    program = exported(dynamic=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", shardir.ShardirWarning)
        step = shardir.parallelize(
            program, as_tuple(), Mesh(tp=2), optimizer=sgd(program.module()), plan=PLAN
        )
        eager = eager_step(Words)
        assert_same_steps(step, eager, as_tuple)
        assert step.compiles == 1
        assert_same_steps(step, eager, partial(as_tuple, 5), range(1))
    assert step.program.plan["blocks.0.down.weight"] == "[_, tp]"
    origins = map(ir.origin_of, ir.body_ops(step.program.module))
    assert ("blocks.1.up", "models.py") in {(each.module, each.file) for each in origins}
    assert_close(plain(program.state_dict["embed.weight"]), eager.model.embed.weight)
    with pytest.raises(ShardirError, match="Guard failed"):
        step(tuple(each[:, :3] for each in as_tuple()))


@pytest.mark.slow
def test_it_is_traced_once():
    program = exported()
    step = shardir.parallelize(program, as_tuple(), Mesh(dp=2), optimizer=sgd(program.module()))
    with mock.patch.object(traced_step, "trace", side_effect=AssertionError):
        for _ in range(3):
            step(as_tuple())


def test_distribute_takes_a_module_whose_forward_is_generated():
    layers, x = nn.Sequential(nn.Linear(2, 2)), torch.randn(2, 2)
    expected = layers(x)
    model = shardir.distribute(torch.fx.symbolic_trace(layers), Mesh(dp=2))
    torch.testing.assert_close(plain(model(x)), expected)


def _train_in_own_loop():
    program = exported()
    model = shardir.distribute(program, Mesh(dp=2), zero=3, recompute=["blocks.0"])
    assert_same_steps(_Plain(model, adamw(model)), eager_step(Words, adamw), as_tuple)


class _Plain(Eager):
    def __call__(self, batch):
        return plain(super().__call__(batch))

    def full_state_dict(self):
        return {name: plain(tensor) for name, tensor in self.model.state_dict().items()}


@pytest.mark.slow
@pytest.mark.parametrize("run", [lambda work: work(), on_processes], ids=["simulated", "real"])
def test_distribute_returns_a_module(run):
    run(_train_in_own_loop)


@pytest.mark.slow
def test_the_other_entry_points_take_it(tmp_path):
    torch.export.save(exported(partial(Words, dropout=0.2, tied=False)), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    by_name = dict(zip(("ids", "labels"), as_tuple(), strict=True))
    keywords = dict(optimizer=sgd(program.module()))
    shardir.check(program, by_name, Mesh(pp=2), stages=["blocks.1"], microbatches=2, **keywords)
    assert "optim.sgd" in str(shardir.export(program, by_name, Mesh(dp=2), **keywords))
    assert shardir.rank_meshes(program, as_tuple(), 2, **keywords)


class Normed(nn.Module):
    def __init__(self, trains_shift):
        super().__init__()
        self.trains_shift = trains_shift
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
        self.scale = torch.arange(4.0)

    def forward(self, x):
        with torch.set_grad_enabled(self.trains_shift):
            shift = self.layers[0].weight.sum()
        return (self.layers(x) * self.scale + shift).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("decomposed", [False, True])
def test_buffers_are_updated_and_eval_mode_is_refused(decomposed):
    make_batch = partial(torch.randn, 6, 4)
    make_model = partial(Normed, trains_shift=decomposed)  # decomposing drops `no_grad`
    program = torch.export.export(seeded(make_model), (make_batch(),))
    if decomposed:
        program = program.run_decompositions()
    eager = eager_step(make_model)
    step = shardir.parallelize(program, make_batch(), Mesh(dp=2), optimizer=sgd(program.module()))
    assert_same_steps(step, eager, make_batch)
    with pytest.raises(ShardirError, match=r"batch_norm.* in training mode"):
        step.evaluate(make_batch())


@pytest.mark.slow
def test_a_llama_takes_the_megatron_plan():
    batch = dict(seeded(text)) | {"use_cache": False}
    program = torch.export.export(seeded(llama), (), batch)
    step = shardir.parallelize(
        program, batch, Mesh(tp=2), optimizer=sgd(program.module()), plan="megatron"
    )
    eager = eager_step(llama)
    for _ in range(3):
        assert_close(step(batch), eager(batch))
    assert step.program.plan["model.layers.0.mlp.down_proj.weight"] == "[_, tp]"


@pytest.fixture(scope="module")
def stock():
    from torch_mlir import fx

    model = seeded(lambda: nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 6)))
    return model, fx.export_and_import(model, torch.randn(4, 6)).operation


def test_parse_reads_the_torch_dialect(stock):
    model, module = stock
    x = torch.randn(4, 6)
    assert_close(shardir.Step(Program.parse(module.get_asm()))(x), model(x))
    module.write_bytecode(file := io.BytesIO())
    plan = {"arg0": "[dp, _]", "weight0": "[tp, _]"}
    step = shardir.Step(Program.parse(file.getvalue(), mesh=Mesh(dp=2, tp=2), plan=plan))
    assert_close(step(x), model(x))
    assert plan.items() <= step.program.plan.items()


def test_parse_names_the_fault_in_the_torch_dialect(stock):
    with pytest.raises(ShardirError, match=r"model\.mlir:\d+:\d+: .*gelo"):
        Program.parse(stock[1].get_asm().replace("gelu", "gelo"), "model.mlir")
    with pytest.raises(ShardirError, match="mesh= gives <tp = 2>, but the program declares"):
        Program.parse("dist.mesh @m = <dp = 2>", mesh=Mesh(tp=2))
