"""The ways out: a rank's `GraphModule`, and the same in torch-mlir's `torch` dialect."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch_mlir import compiler_utils

import shardir
from shardir import Mesh, PassManager, Program, ShardirError, ir
from shardir.backend.collectives import shards
from shardir.frontend.torch_dialect.bindings import make_context, mlir
from shardir.interop import trees
from tests.experts import Mixture
from tests.graph_ranks import rank_inputs, run_together
from tests.launcher import ROOT, on_processes
from tests.models import Words, llama, words
from tests.parity import adamw, assert_close, eager_step, seeded, sgd
from tests.test_random_options import PLAN, Tiny, amsgrad, momentum, tokens
from tests.zoo import text

MLP = (ROOT / "examples" / "mlp.mlir").read_text()


def tiny(dropout=0.0, masked=False):
    return partial(Tiny, True, (), dropout, masked), partial(tokens, 5, 6)


def compiled(make_model, make_batch, mesh, optimizer=sgd, **options):
    model = seeded(make_model)
    program = shardir.export(model, seeded(make_batch), mesh, optimizer=optimizer(model), **options)
    step = shardir.Step(program, state=model.state_dict(), device="cpu")
    return step.program, [step.local_state(rank) for rank in range(mesh.size)]


def train(program, graphs, states, batch, seed):
    """Runs a step of all the graphs, updates `states`, and returns each rank's loss."""
    leaves = trees.flatten(batch)[0]
    inputs = [
        rank_inputs(program, graph, leaves, own) for graph, own in zip(graphs, states, strict=True)
    ]
    before = [[tensor.clone() for tensor in own] for own in inputs]
    results = run_together(graphs, inputs, seed)
    assert_close(inputs, before, "a graph has written to its inputs", rtol=0, atol=0)
    for graph, own, given in zip(graphs, states, results, strict=True):
        updated = graph.meta["updated"]
        own.update(zip(updated, given[len(given) - len(updated) :], strict=True))
    return [given[0] for given in results if given[0].numel()]


def assert_graphs_train_as_eager(make_model, make_batch, mesh, optimizer=sgd, **options):
    program, states = compiled(make_model, make_batch, mesh, optimizer, **options)
    graphs = [program.graph(rank) for rank in range(mesh.size)]
    eager = eager_step(make_model, optimizer, **options)
    for turn in range(3):
        batch = seeded(make_batch, turn)
        losses = train(program, graphs, states, batch, turn)
        assert_close(losses, [seeded(partial(eager, batch), turn)] * max(len(losses), 1))
    for name, state in ir.states_of(program.module).items():
        if state.role == "parameter":
            layout = state.tensor.layout
            weight = shards.assemble(
                layout, {rank: own.get(name) for rank, own in enumerate(states)}
            )
            assert_close(weight, eager.model.state_dict()[name], name)
    return graphs


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("case", "axes", "options"),
    [
        (tiny(), dict(tp=2), dict(plan=PLAN, optimizer=adamw, clip_grad_norm=0.02)),
        slow(tiny(), dict(dp=2, tp=2, ranks=[2, 0, 3, 1]), dict(plan=PLAN, sequence_parallel=True)),
        slow(tiny(), dict(dp=3), dict(zero=3, optimizer=amsgrad, skip_nonfinite=True)),
        slow(tiny(masked=True), dict(dp=2), dict(zero=1, optimizer=momentum, microbatches=2)),
        slow(tiny(), dict(pp=2), dict(microbatches=2, schedule="zero-bubble")),
        slow(tiny(), dict(pp=2, dp=2), dict(microbatches=2, clip_grad_norm=0.02)),
        slow(tiny(masked=True), dict(cp=2), dict(context_parallel="ring")),
        slow(tiny(), dict(cp=3), dict(context_parallel="ulysses")),
        slow(tiny(), dict(dp=2), dict(tiles=2, recompute=["blocks.*"], dynamic=True)),
        slow(tiny(dropout=0.25), dict(dp=2), dict(rng="exact")),
        slow((Words, words), dict(tp=3), dict(plan="megatron")),
        slow((llama, text), dict(dp=2, tp=2), dict(plan="megatron", zero=1, optimizer=adamw)),
        slow(
            (partial(llama, attention_dropout=0.2), text),
            dict(tp=2),
            dict(plan="megatron", rng="exact"),
        ),
    ],
)
def test_the_graphs_train_as_eager_pytorch(case, axes, options):
    for graph in assert_graphs_train_as_eager(*case, Mesh(**axes), **options):
        calls = [node.target for node in graph.graph.nodes if node.op == "call_function"]
        libraries = {getattr(target, "namespace", target.__name__) for target in calls}
        assert libraries <= {"aten", "_c10d_functional", "getitem"}
        assert "_c10d_functional" in libraries


def _train_one_rank(axes, options, with_groups):
    mesh = Mesh(**axes)
    make_model, make_batch = tiny()
    model = seeded(make_model)
    batch = seeded(make_batch)
    program = shardir.export(model, batch, mesh, optimizer=sgd(model), **options)
    step = shardir.Step(program, state=model.state_dict(), device="cpu")
    state = {name: shard.clone() for name, shard in step.local_state().items()}
    groups = {name: dist.new_group() for name in axes} if with_groups else None
    graph = step.program.graph(int(os.environ["RANK"]), groups=groups)
    assert ("0" in graph.meta["groups"]) != with_groups
    results = graph(*rank_inputs(step.program, graph, trees.flatten(batch)[0], state))
    loss = step(batch)
    assert not results[0].numel() or torch.allclose(results[0], loss)
    updated = dict(zip(graph.meta["updated"], results[1:], strict=True))
    assert updated
    assert_close(updated, {name: step.local_state()[name] for name in updated})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axes", "options", "with_groups"),
    [
        (dict(dp=2), dict(zero=3), True),
        (dict(pp=2), dict(microbatches=2), False),
        (dict(cp=2), dict(context_parallel="ring"), False),
    ],
)
def test_a_graph_runs_on_torchs_own_collectives(axes, options, with_groups):
    on_processes(_train_one_rank, axes, options, with_groups)


def test_a_localized_program_gives_its_own_rank():
    program = PassManager("auto-parallel,localize{rank=3}").run(Program.parse(MLP))
    assert program.graph().meta["groups"] == {"tp": (2, 3)}
    assert program.graph(groups={"tp": "mine"}).meta["groups"] == {"mine": (2, 3)}
    with pytest.raises(ShardirError, match="already that of rank 3"):
        program.graph(0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(rank=4), "an integer from 0 to 3, not 4"),
        (dict(rank="0"), "an integer from 0 to 3, not '0'"),
        (dict(groups={"pt": "a"}), "'pt' is no axis"),
        (dict(groups={"tp": 3}), "a process group or its name"),
        (dict(device="gpu"), "'gpu' is no device"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ShardirError, match=message):
        Program.parse(MLP).graph(**arguments)


def test_random_numbers_that_a_graph_could_not_repeat_are_refused():
    program = shardir.export(nn.Dropout(), torch.ones(4), Mesh(dp=2))
    with pytest.raises(ShardirError, match='rng="exact"'):
        program.graph()


@pytest.mark.slow
def test_experts_are_refused():
    batch = torch.randn(4, 3, 6), torch.randint(2, (4, 3, 2))
    with pytest.raises(ShardirError, match="its sizes depend on the data"):
        shardir.export(Mixture(6, 2), batch, Mesh(ep=2)).graph()


def through_torch_mlir(text, folder, *later):
    """Lowers a file with torch-mlir's own pipeline, for which it is its own library."""
    (folder / "rank.mlir").write_text(text)
    first = f"torchdynamo-export-to-torch-backend-pipeline{{extra-library={folder}/rank.mlir}}"
    with make_context():
        module = mlir.Module.parse(text)
        pipeline = f"builtin.module({','.join([first, *later])})"
        compiler_utils.run_pipeline_with_repro_report(module, pipeline, "lowering")
        return str(module)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "axes", "options"),
    [
        (tiny(), dict(dp=2, tp=2), dict(plan=PLAN, zero=1, optimizer=adamw)),
        (tiny(), dict(pp=2), dict(microbatches=2)),
        (tiny(masked=True), dict(cp=2), dict(context_parallel="ring")),
        (tiny(dropout=0.25), dict(dp=2), dict(rng="exact", precision="bf16")),
        ((llama, text), dict(tp=2), dict(plan="megatron", clip_grad_norm=1.0)),
    ],
)
def test_torch_mlir_lowers_a_training_step(case, axes, options, tmp_path):
    program, _ = compiled(*case, Mesh(**axes), **options)
    lowered = through_torch_mlir(program.to_torch(1), tmp_path)
    assert 'torch.operator "torch.aten' not in lowered
    assert 'torch.operator "torch._c10d_functional.' in lowered


def test_torch_mlir_lowers_a_rank_with_a_collective(tmp_path):
    lowered = through_torch_mlir(Program.parse(MLP).to_torch(), tmp_path)
    assert 'torch.operator "torch._c10d_functional.all_reduce"' in lowered


def test_one_devices_program_goes_down_to_linalg_and_comes_back(tmp_path):
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.LayerNorm(6)))
    x = torch.randn(3, 4)
    program = shardir.export(model, x, Mesh(dp=1))
    written = program.to_torch()
    pipeline = "torch-backend-to-linalg-on-tensors-backend-pipeline"
    assert "linalg.matmul" in through_torch_mlir(written, tmp_path, pipeline)
    weights = map(model.state_dict().get, program.graph().meta["states"])
    assert_close(shardir.Step(Program.parse(written))(x, *weights), model(x))
