"""Every model of the zoo, with its dropout on, against eager PyTorch."""

import logging

import pytest

import shardir
from tests.parity import assert_parity
from tests.zoo import FAST_LINKS, ZOO

MESHES = [{"dp": 2}, {"dp": 3}, {"tp": 2}, {"tp": 3}, {"dp": 2, "tp": 2}]
UNSPLIT = (
    "experts",
    "gate.weight",
    "position",
    "wpe",
    "token_type",
    "transform",
    "classifier",
    "norm",
)
UNSPLIT += (
    "router",
    "_a_proj",
)  # and latent attention's first projections, whose results are normalised
"""Matrices that Megatron's plan leaves whole."""


def spelled(sizes):
    return "x".join(f"{axis}{size}" for axis, size in sizes.items())


@pytest.mark.sampled
@pytest.mark.parametrize("sizes", MESHES, ids=spelled)
@pytest.mark.parametrize("name", ZOO)
def test_megatron_matches_eager(name, sizes, caplog):
    with caplog.at_level(logging.WARNING, "shardir.remarks"):
        step = assert_parity(
            *ZOO[name], shardir.Mesh(**sizes), steps=2, plan="megatron", rng="exact"
        )
    assert "no sharding rule" not in caplog.text
    if "tp" in sizes and name != "resnet":
        whole, local = step.full_state_dict(), step.local_state(0)
        matrices = [key for key in local if key in whole and whole[key].ndim == 2]
        kept = [key for key in matrices if local[key].shape == whole[key].shape]
        assert matrices
        assert [key for key in kept if not any(word in key.lower() for word in UNSPLIT)] == []


@pytest.mark.sampled(count=3)
@pytest.mark.parametrize("name", ZOO)
def test_a_searched_plan_matches_eager(name):
    """On hardware whose links are fast enough that splitting these small models pays."""
    step = assert_parity(
        *ZOO[name], shardir.Mesh(dp=2, tp=2), steps=2, rng="exact", cluster=FAST_LINKS
    )
    assert any("tp" in layout for layout in step.program.plan.values())


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "vit"])
@pytest.mark.parametrize("sizes", [{"dp": 2, "tp": 3}, {"cp": 3, "tp": 2}], ids=spelled)
def test_split_sequences_match_eager(name, sizes):
    options = {"plan": "megatron", "sequence_parallel": True, "rng": "exact"}
    assert_parity(*ZOO[name], shardir.Mesh(**sizes), steps=2, **options)


@pytest.mark.parametrize("method", ["ring", pytest.param("ulysses", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["llama", "bert", "t5", "deepseek_v3"])
def test_context_parallelism_matches_eager(name, method):
    mesh = shardir.Mesh(ep=2, cp=2) if name == "deepseek_v3" else shardir.Mesh(cp=3)
    step = assert_parity(*ZOO[name], mesh, steps=1, context_parallel=method, rng="exact")
    assert ("dist.shift" in str(step.program)) == (method == "ring")
