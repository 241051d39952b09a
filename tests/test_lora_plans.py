"""Plans split a model with low-rank adapters as they split the model alone."""

from functools import partial

import peft
import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from shardir.dialects.dist.types import tensor_of
from tests.models import llama
from tests.parity import assert_parity
from tests.test_plans import lowered
from tests.zoo import ZOO, text

small = partial(llama, num_hidden_layers=1)


def with_lora(make=small, **config):
    config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | config
    return peft.get_peft_model(make(), peft.LoraConfig(**config))


def base_layouts(program):
    """Under the names that the weights have without PEFT."""
    plan = {name: layout for name, layout in program.plan.items() if "lora_" not in name}
    return {
        name.removeprefix("base_model.model.").replace(".base_layer", ""): layout
        for name, layout in plan.items()
    }


@pytest.mark.parametrize("plan", ["megatron", "tp_plan"])
def test_a_lora_model_trains_with_its_base_weights_split(plan):
    plans = {"megatron": "megatron", "tp_plan": with_lora().tp_plan}
    step = assert_parity(with_lora, text, Mesh(tp=2), steps=2, plan=plans[plan])
    assert base_layouts(step.program) == lowered(small(), text(), Mesh(tp=2), plan=plans[plan]).plan
    layouts = {name.partition(".mlp.")[2]: layout for name, layout in step.program.plan.items()}
    assert (
        layouts["up_proj.base_layer.weight"]
        == layouts["up_proj.lora_B.default.weight"]
        == "[tp, _]"
    )
    assert (
        layouts["down_proj.base_layer.weight"]
        == layouts["down_proj.lora_A.default.weight"]
        == "[_, tp]"
    )


@pytest.mark.parametrize(
    "mesh, options",
    [
        (Mesh(tp=2), {}),
        pytest.param(Mesh(dp=2, tp=2), dict(zero=3, microbatches=2), marks=pytest.mark.slow),
        pytest.param(Mesh(pp=2, tp=2), dict(recompute=["*.layers.*"]), marks=pytest.mark.slow),
    ],
)
def test_adapters_share_the_reductions_of_their_base_layers(mesh, options):
    make_model = partial(with_lora, llama, r=3)
    step = assert_parity(make_model, text, mesh, steps=2, plan="megatron", **options)
    reductions = [op for op in step.program.module.walk() if op.name == "dist.all_reduce"]
    shapes = {tensor_of(value).shape for op in reductions for value in op.operands}
    # Of the narrow tensors, only the gradients of `lora_B` are left.
    assert {shape[0] for shape in shapes if shape[-1:] == (3,)} <= {llama().config.hidden_size}


@pytest.mark.sampled
@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["q_proj", "v_proj"], "r": 32},
        {
            "target_modules": ["embed_tokens", "o_proj", "up_proj"],
            "r": 1,
            "modules_to_save": ["lm_head"],
        },
        {"use_dora": True},
    ],
    ids=["wide", "embedding", "dora"],
)
@pytest.mark.parametrize("plan", ["megatron", "tp_plan"])
def test_other_adapters(config, plan):
    plan = small().tp_plan if plan == "tp_plan" else plan
    found = base_layouts(lowered(with_lora(**config), text(), Mesh(tp=2), plan=plan))
    expected = lowered(small(), text(), Mesh(tp=2), plan=plan).plan
    expected[
        "lm_head.modules_to_save.default.weight"
        if "modules_to_save" in config
        else "lm_head.weight"
    ] = expected.pop("lm_head.weight")
    assert {name: found[name] for name in expected} == expected


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_on_a_fused_projection():
    plan = base_layouts(lowered(with_lora(ZOO["gpt2"][0]), text(), Mesh(tp=2)))
    assert plan["transformer.h.0.attn.c_attn.weight"] == "[_, (3, 64:tp)]"


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.frozen = nn.Linear(inputs, outputs).requires_grad_(False)
        self.side = nn.Sequential(
            nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)
        )

    def forward(self, x):
        return self.frozen(x) + self.side(x)


@pytest.mark.parametrize("plan", ["megatron", {"1.0": "colwise", "1.2": "rowwise"}], ids=str)
def test_home_made_adapters(plan):
    def make():
        return nn.Sequential(
            nn.LayerNorm(6), nn.Sequential(Adapted(6, 16), nn.GELU(), Adapted(16, 6))
        )

    options = {"plan": plan, "loss": lambda model, x: model(x).pow(2).mean()}
    found = assert_parity(
        make, lambda: torch.randn(4, 6), Mesh(tp=2), steps=2, **options
    ).program.plan
    assert (found["1.0.frozen.weight"], found["1.2.frozen.weight"]) == ("[tp, _]", "[_, tp]")


@pytest.mark.parametrize(
    ("key", "message"), [("*.mlp", "no module with a weight"), ("*.qproj", "matches nothing")]
)
def test_a_key_that_names_no_single_layer_is_still_refused(key, message):
    with pytest.raises(ShardirError, match=message):
        shardir.export(with_lora(), text(), Mesh(tp=2), plan={key: "colwise"})
