"""What Megatron's plan and hints cost in collectives, and where they put the weights."""

from collections import Counter

import pytest
import torch

import shardir
from shardir.dialects.dist.collectives import CommunicationOp
from shardir.dialects.dist.origin import origin_of
from shardir.dialects.module import body_ops
from tests.models import llama
from tests.parity import assert_parity
from tests.zoo import ZOO, text


def lowered(model, batch, mesh, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    program = shardir.export(
        model, batch, mesh, optimizer=optimizer, **{"plan": "megatron"} | options
    )
    return shardir.PassManager.parse(
        "canonicalize,plan,propagate,insert-reshards,lower-reshard"
    ).run(program)


def collectives_in(program, layer):
    """Of activations: sequence parallelism also reduces each norm's gradient."""
    ops = (
        op
        for op in body_ops(program.module)
        if isinstance(op, CommunicationOp) and layer in origin_of(op).module
    )
    return Counter(op.name.removeprefix("dist.") for op in ops if len(op.layouts[0][0].shape) > 1)


@pytest.mark.parametrize(
    ("name", "layer"), [("gpt2", "h.1."), ("gemma2", "layers.1."), ("bert", "layer.1.")]
)
def test_a_layer_costs_four_all_reduces(name, layer):
    make_model, make_batch = ZOO[name]
    assert collectives_in(lowered(make_model(), make_batch(), shardir.Mesh(tp=2)), layer) == {
        "all_reduce": 4
    }


def test_sequence_parallelism_scatters_and_gathers():
    """Two of the gathers repeat forward ones, so that only split activations are kept."""
    program = lowered(llama(), text(), shardir.Mesh(tp=2), sequence_parallel=True)
    assert collectives_in(program, "layers.1.") == {"reduce_scatter": 4, "all_gather": 6}


def test_a_fused_projection_is_split_within_each_piece():
    make_model, make_batch = ZOO["gpt2"]
    plan = lowered(make_model(), make_batch(), shardir.Mesh(tp=2)).plan
    assert plan["transformer.h.0.attn.c_attn.weight"] == "[_, (3, 64:tp)]"


@pytest.mark.parametrize(
    ("heads", "groups", "tp", "query_rows"),
    [(4, 2, 4, [1, 1, 1, 1]), (4, 1, 2, [2, 2]), (6, 2, 3, [2, 2, 2]), (9, 3, 2, [6, 3])],
)
def test_query_heads_stay_whole_and_split(heads, groups, tp, query_rows):
    config = {"num_attention_heads": heads, "num_key_value_heads": groups, "hidden_size": heads * 8}
    step = assert_parity(
        lambda: llama(num_hidden_layers=1, **config), text, shardir.Mesh(tp=tp), 1, plan="megatron"
    )
    held = [
        len(step.local_state(rank)["model.layers.0.self_attn.q_proj.weight"]) for rank in range(tp)
    ]
    assert held == [8 * count for count in query_rows]


def test_one_hint_is_enough_for_a_block():
    plan = lowered(
        llama(), text(), shardir.Mesh(tp=2), plan={"*.q_proj": "colwise", "*.down_proj": "rowwise"}
    ).plan
    split = {name.split(".")[-2]: layout for name, layout in plan.items() if "tp" in layout}
    columns = dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], "[tp, _]")
    assert split == columns | dict.fromkeys(["o_proj", "down_proj"], "[_, tp]")
