"""Expert parallelism against eager PyTorch. `python -m tests.test_experts` runs the part on real processes."""

import logging

import pytest
import torch
import transformers as hf

import shardir
from shardir import Mesh
from shardir.dialects.dist.collectives import CommunicationOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import body_ops, states_of
from shardir.passes.cost import estimate
from shardir.passes.sharding.experts import stacked_experts
from tests.experts import Mixture, Routed, routed
from tests.launcher import on_ranks
from tests.parity import (
    Eager,
    adamw,
    assert_close,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)
from tests.zoo import DEEPSEEK, FAST_LINKS, MOE, ZOO, text

MODELS = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"]


def assert_experts_stay(step, axis="ep"):
    """Every stack of experts is split over the axis, and neither it nor its gradient moves along it."""
    module = step.program.module
    stacks = {
        name: state.tensor
        for name, state in states_of(module).items()
        if ".experts." in name or ".w" in name[-3:]
    }
    stacks = {
        name: tensor
        for name, tensor in stacks.items()
        if states_of(module)[name].role == "parameter"
    }
    assert stacks and all(
        axis in tensor.layout.notation.partition(",")[0] for tensor in stacks.values()
    )
    shapes = {tensor.shape for tensor in stacks.values() if len(tensor.shape) == 3}
    steps = [op for op in body_ops(module) if op.parent_op().sym_name.data != "startup"]
    for op in (op for op in steps if isinstance(op, CommunicationOp) and axis in dict(op.axes)):
        assert shapes.isdisjoint(tensor_of(value).shape for value in op.operands), op
    assert any(op.name == "dist.dispatch" and axis in dict(op.axes) for op in steps)


@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        (
            "mixtral",
            {"dp": 2, "ep": 2},
            {"zero": 3, "clip_grad_norm": 0.5, "optimizer": adamw, "lazy": True},
        ),
        ("qwen3_moe", {"ep": 4, "cp": 2}, {"zero": 1}),
        (
            "deepseek_v3",
            {"pp": 2, "ep": 2},
            {"microbatches": 2, "zero": 2, "schedule": "zero-bubble"},
        ),
        (
            "gpt_oss",
            {"ep": 2, "tp": 2},
            {"plan": "megatron", "sequence_parallel": True, "recompute": ["*.mlp"]},
        ),
    ],
)
def test_the_zoo_matches_eager(name, sizes, options):
    step = assert_parity(*ZOO[name], Mesh(**sizes), steps=2, **options)
    assert_experts_stay(step)
    assert "tp" not in sizes or "tp" in step.program.plan["model.layers.0.mlp.experts.down_proj"]


@pytest.mark.parametrize(
    ("sizes", "batches"),
    [
        pytest.param({"ep": 2}, routed([4]), id="one expert gets every token"),
        pytest.param({"ep": 4}, routed(), id="a rank has no expert and no row"),
        pytest.param({"ep": 3, "dp": 2}, routed([0, 1], rows=1, length=1), id="one token"),
    ],
)
def test_experts_and_ranks_may_get_no_tokens(sizes, batches):
    assert_experts_stay(assert_parity(Routed, batches, Mesh(**sizes), steps=2))


def test_balanced_stages_do_not_cut_through_experts():
    class OneLayer(torch.nn.Module):
        """Its experts are in no numbered block, and they are most of its work."""

        def __init__(self):
            super().__init__()
            self.mixture = Mixture(12, 5)

        def forward(self, x, choices):
            return self.mixture(x, choices)[0].square().mean()

    assert_parity(OneLayer, routed(), Mesh(pp=2), steps=2, microbatches=2)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_experts_that_pick_each_rows_matrix(name):
    def make():
        model = ZOO[name][0]()
        model.set_experts_implementation("batched_mm")
        return model

    step = assert_parity(make, text, Mesh(ep=2), steps=1)
    assert_experts_stay(step)
    assert sum(op.name == "dist.dispatch" for op in body_ops(step.program.module)) == 4


def test_one_program_serves_every_shape():
    options = {"microbatches": 2, "dynamic": {0: 16, 1: 16}}
    step, eager = parallel_step(Routed, routed(), Mesh(ep=2), **options), eager_step(Routed)
    for rows, length in ((6, 3), (9, 16), (3, 2)):
        assert_same_steps(step, eager, routed(rows=rows, length=length), range(1))
    assert step.compiles == 1
    assert_experts_stay(step)


def test_a_distributed_model_in_the_users_own_loop():
    model, eager = shardir.distribute(seeded(Routed), Mesh(dp=2, ep=2), zero=3), eager_step(Routed)
    own = Eager(model, sgd(model))
    assert_same_steps(own, eager, routed(), range(2))
    assert (
        len(model.layers[0].w1.to_local(rank=0).flatten()) <= model.layers[0].w1.numel() * 3 / 5 / 2
    )


def test_a_memory_budget_keeps_the_rows_sorted():
    free = estimate(
        compiled(Routed, Mesh(ep=2), routed(length=64), microbatches=2).module
    ).peak_bytes
    options = {"microbatches": 2, "memory_limit": int(0.9 * free), "recompute": "auto"}
    assert_experts_stay(assert_parity(Routed, routed(length=64), Mesh(ep=2), steps=1, **options))


def test_without_ep_the_tokens_stay_on_their_ranks():
    step = assert_parity(Routed, routed(), Mesh(dp=3), steps=2, microbatches=2)
    assert not any(op.axes for op in body_ops(step.program.module) if op.name == "dist.dispatch")
    assert {op.name for op in body_ops(step.program.module)}.isdisjoint(
        {"aten.sort", "dist.all_gather"}
    )


def test_a_checkpoint_opens_on_another_mesh(tmp_path):
    step, eager = (
        parallel_step(Routed, routed(), Mesh(ep=2), adamw, zero=3),
        eager_step(Routed, adamw),
    )
    assert_same_steps(step, eager, routed(), range(1))
    assert_same_steps(step, eager, routed(rows=5, length=4), range(1, 2))
    assert_experts_stay(step)
    step.save(tmp_path)
    resumed = parallel_step(Routed, routed(), Mesh(dp=2, ep=3), adamw, zero=1)
    resumed.load(tmp_path)
    assert_same_steps(resumed, eager, routed(), range(2, 4))


def test_evaluation_dispatches_too():
    make, batch = ZOO["gpt_oss"][0], seeded(text)
    step = parallel_step(make, text, Mesh(ep=2), microbatches=2)
    expected, output = seeded(make).eval()(**batch), step.evaluate(batch)
    assert_close((output.logits, output.loss), (expected.logits, expected.loss))


def compiled(make, mesh, batch=text, **options):
    with shardir.lazy_init():
        model = make()
    options = {name: value(model) if callable(value) else value for name, value in options.items()}
    program = shardir.export(model, batch(), mesh, optimizer=sgd(model), **options)
    return shardir.PassManager("auto-parallel").run(program)


@pytest.mark.parametrize(
    ("sizes", "layout"), [({"ep": 2, "tp": 2}, "[ep, _, _]"), ({"tp": 2}, "[tp, _, _]")]
)
def test_transformers_own_plans_are_accepted(sizes, layout):
    program = compiled(
        ZOO["mixtral"][0], Mesh(**sizes), plan=lambda model: model.tp_plan | model.ep_plan
    )
    assert program.plan["model.layers.1.mlp.experts.down_proj"] == layout
    assert program.plan["model.layers.1.self_attn.o_proj.weight"] == "[_, tp]"


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_a_familys_plan_may_name_layers_that_the_model_lacks(name):
    program = compiled(
        ZOO[name][0], Mesh(ep=2, tp=2), plan=lambda model: model.tp_plan | model.ep_plan
    )
    assert program.plan["model.layers.1.mlp.experts.down_proj"] == "[ep, _, _]"
    with pytest.raises(shardir.ShardirError, match="matches nothing"):
        compiled(
            ZOO[name][0],
            Mesh(ep=2, tp=2),
            plan=lambda model: model.tp_plan | {"model.layer.*": "colwise"},
        )


def test_experts_split_over_tp_share_its_tokens():
    step = assert_parity(
        Routed, routed(), Mesh(dp=2, tp=2), steps=2, plan={"layers.*.w?": "experts"}
    )
    assert_experts_stay(step, "tp")


def test_the_planner_splits_inside_experts_when_that_pays():
    def make():
        return hf.MixtralForCausalLM(
            hf.MixtralConfig(**MOE | {"num_hidden_layers": 1, "intermediate_size": 4096})
        )

    plan = compiled(make, Mesh(ep=2, tp=2), cluster=FAST_LINKS).plan
    assert plan["model.layers.0.mlp.experts.down_proj"] == "[ep, _, tp]"


def test_meshes_with_ep_are_ranked():
    with shardir.lazy_init():
        model = hf.MixtralForCausalLM(
            hf.MixtralConfig(**MOE | {"num_hidden_layers": 1, "intermediate_size": 1 << 16})
        )
    ranking = shardir.rank_meshes(
        model, text(), 2, max_pp=1, optimizer=adamw(model), plan="megatron"
    )
    order = [candidate.mesh for candidate in ranking]
    assert order.index(Mesh(pp=1, dp=1, ep=2, tp=1)) < order.index(Mesh(pp=1, dp=2, tp=1))
    assert "ep" in repr(ranking).splitlines()[0].split() + repr(ranking).splitlines()[1].split()


def test_a_shared_expert_hides_the_exchange():
    slow = {"base": "h100", "node_bandwidth": 1e8}
    program = compiled(
        lambda: hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(**DEEPSEEK)), Mesh(ep=2), cluster=slow
    )
    start = next(op for op in body_ops(program.module) if op.name == "dist.dispatch")
    meanwhile, op = [], start
    while (op := op.next_op) is not start.result.get_user_of_unique_use():
        meanwhile.append(op)
    assert any(op.name == "aten.mm" and "shared_experts" in str(op) for op in meanwhile)


def test_costs_follow_the_experts_that_a_rank_holds():
    whole, split = (compiled(Routed, Mesh(**{axis: 5}), routed(rows=10)) for axis in ("dp", "ep"))
    assert "5 a layer, up to 1 a rank along ep" in str(split.report())
    stacks = sum(
        states_of(whole.module)[name].tensor.bytes for name in stacked_experts(whole.module)
    )
    saved = (
        estimate(whole.module).memory["parameters"] - estimate(split.module).memory["parameters"]
    )
    assert saved == stacks * 4 / 5


def test_a_model_without_experts_is_told_so(caplog):
    with caplog.at_level(logging.WARNING, "shardir.remarks"):
        assert_parity(
            lambda: torch.nn.Linear(4, 4),
            lambda: torch.randn(6, 4),
            Mesh(dp=2, ep=2),
            zero=3,
            loss=squared,
        )
    assert "no experts" in caplog.text


def squared(model, x):
    return model(x).square().mean()


def the_zoo_on_processes(rank):
    for name in MODELS:
        assert_experts_stay(assert_parity(*ZOO[name], Mesh(ep=2), steps=2, device="cpu"))


def uneven_exchanges_on_processes(rank):
    """The second takes several rounds of shared memory, and only between some of the ranks."""
    assert_parity(
        Routed, routed(), Mesh(ep=3, ranks=[1, 2, 0]), steps=2, microbatches=2, device="cpu"
    )
    assert_parity(Routed, routed([4], rows=2, length=4000), Mesh(ep=3), steps=1, device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "count"), [(the_zoo_on_processes, 2), (uneven_exchanges_on_processes, 3)]
)
def test_real_processes(scenario, count):
    on_ranks(scenario, count=count, timeout=800)
