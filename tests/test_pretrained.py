"""Lazily built models load what transformers saved, and come back in the files that it would write."""

import json
import warnings
from functools import partial

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import shardir
from shardir import Mesh, ShardirError, ShardirWarning
from shardir.checkpoint import chunks, files
from shardir.integrations import weight_format
from tests.parity import assert_close, seeded, sgd
from tests.zoo import GQA, SIZE, TEXT, images, text

EXACTLY = {"rtol": 0, "atol": 0}
ONE_LAYER = {"num_hidden_layers": 1}
MOE = GQA | ONE_LAYER | {"experts_implementation": "batched_mm"}
CONFIGS = {
    "mixtral": lambda: (hf.MixtralForCausalLM, hf.MixtralConfig(**MOE, num_local_experts=12)),
    "qwen3_moe": lambda: (
        hf.Qwen3MoeForCausalLM,
        hf.Qwen3MoeConfig(
            **MOE, head_dim=16, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24
        ),
    ),
    "neox": lambda: (hf.GPTNeoXForCausalLM, hf.GPTNeoXConfig(**TEXT | ONE_LAYER)),
    "gpt2": lambda: (hf.GPT2LMHeadModel, hf.GPT2Config(**TEXT | ONE_LAYER | {"n_positions": 32})),
    "bert": lambda: (hf.BertForMaskedLM, hf.BertConfig(**TEXT | ONE_LAYER)),
    "vit": lambda: (
        hf.ViTForImageClassification,
        hf.ViTConfig(**SIZE | ONE_LAYER, image_size=32, patch_size=8, num_labels=10),
    ),
}


def scrambled(model):
    """With no weight at its initial value, so that one that fails to load shows."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    return model


def lazy_step(make_model, batch, mesh=None, **options):
    with shardir.lazy_init():
        model = make_model()
    options = {"plan": "megatron", "zero": 3} | options
    return shardir.parallelize(model, batch, mesh or Mesh(dp=2), optimizer=sgd(model), **options)


def on_disk(folder):
    return {
        name: tensor
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def load_quietly(step, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ShardirWarning)
        step.load(path, **options)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_saved_model_loads_and_comes_back(name, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 5000)
    cls, config = CONFIGS[name]()
    model = scrambled(seeded(partial(cls, config)))
    model.save_pretrained(tmp_path / "theirs", max_shard_size="200KB")
    step = lazy_step(partial(cls, config), images() if name == "vit" else text(), Mesh(dp=2, tp=2))
    step.save_pretrained(tmp_path / "fresh")
    assert on_disk(tmp_path / "fresh").keys() == on_disk(tmp_path / "theirs").keys()
    load_quietly(step, tmp_path / "theirs")
    assert_close(step.full_state_dict(), dict(model.state_dict()), **EXACTLY)
    step.save_pretrained(tmp_path / "ours", max_shard_size="100KB")
    assert_close(on_disk(tmp_path / "ours"), on_disk(tmp_path / "theirs"), **EXACTLY)
    assert_close(cls.from_pretrained(tmp_path / "ours").state_dict(), model.state_dict(), **EXACTLY)
    # The last release wrote the names that the model has in memory.
    save_file(
        {name: 2 * tensor for name, tensor in model.state_dict().items()},
        tmp_path / "old.safetensors",
    )
    load_quietly(step, tmp_path / "old.safetensors")
    assert_close(
        step.full_state_dict(),
        {name: 2 * tensor for name, tensor in model.state_dict().items()},
        **EXACTLY,
    )


def test_a_rank_reads_only_its_own_experts(tmp_path, monkeypatch):
    cls, config = CONFIGS["mixtral"]()
    model = seeded(partial(cls, config))
    model.save_pretrained(tmp_path)
    stored = weight_format(model).read(folder := files.Folder(tmp_path))
    name, names = "model.layers.0.mlp.experts.gate_up_proj", [[name] for name in model.state_dict()]
    fused = weight_format(model).to_model(stored, names).tensors[name]
    sizes, read_into = [], files.Folder.read_into
    monkeypatch.setattr(
        files.Folder, "read_into", lambda *args: (sizes.append(args[-1].nbytes), read_into(*args))
    )
    block = torch.empty(3, *fused.shape[1:])
    chunks.fill([((9, 0, 0), block)], fused)
    folder.close()
    assert_close(block, model.state_dict()[name][9:], **EXACTLY)
    assert sum(sizes) == block.nbytes and max(sizes) <= block.nbytes / 6


def test_a_body_saved_without_its_prefix_and_with_old_masks_loads(tmp_path):
    cls, config = CONFIGS["gpt2"]()
    model = scrambled(seeded(partial(cls, config)))
    save_file(
        {**model.transformer.state_dict(), "h.0.attn.bias": torch.ones(32, 32)},
        tmp_path / "model.safetensors",
    )
    step = lazy_step(partial(cls, config), text())
    load_quietly(step, tmp_path)
    assert_close(step.full_state_dict(), dict(model.state_dict()), **EXACTLY)


def test_a_new_head_is_listed_and_old_names_load(tmp_path):
    _, config = CONFIGS["bert"]()
    weights = scrambled(seeded(partial(hf.BertForPreTraining, config))).state_dict()
    old = {
        n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weights[n].clone()
        for n in weights
    }
    save_file(old, tmp_path / "model.safetensors")
    batch = {"input_ids": text()["input_ids"], "labels": torch.tensor([0, 1, 1, 0])}
    step = lazy_step(partial(hf.BertForSequenceClassification, config), batch)
    expected = step.full_state_dict() | {
        name: weights[name] for name in weights if name.startswith("bert.")
    }
    with pytest.raises(
        ShardirError, match=r"is missing 'classifier.weight', 'classifier.bias' \(strict=False"
    ):
        step.load(tmp_path)
    with pytest.warns(ShardirWarning) as caught:
        step.load(tmp_path, strict=False)
    lacks, has = (str(warning.message) for warning in caught)
    assert (
        "lacks 'classifier.weight', 'classifier.bias';" in lacks
        and "has 'cls.predictions.bias'" in has
    )
    assert_close(step.full_state_dict(), expected, **EXACTLY)


def test_files_that_do_not_fit_change_nothing(tmp_path):
    cls, config = CONFIGS["qwen3_moe"]()
    seeded(partial(cls, config)).save_pretrained(tmp_path)
    step, tensors = lazy_step(partial(cls, config), text()), on_disk(tmp_path)
    before = step.full_state_dict()
    faults = {
        "nothing in .* matches the model": {"other.weight": torch.ones(2)},
        r"has the shape \[3, 48, 64\]": {
            name: t for name, t in tensors.items() if ".experts.2." not in name
        },
        "cannot convert .*gate_up_proj": {
            name: t for name, t in tensors.items() if ".2.up_proj" not in name
        },
    }
    for message, stored in faults.items():
        save_file(stored, tmp_path / "model.safetensors")
        with pytest.raises(ShardirError, match=message):
            step.load(tmp_path, strict=False)
    assert_close(step.full_state_dict(), before, **EXACTLY)


def test_an_export_replaces_the_shards_of_the_last(tmp_path):
    cls, config = CONFIGS["neox"]()
    step = lazy_step(partial(cls, config), text())
    for limit, size in (("1GB", 10**9), (50_000, 50_000), ("200KB", 200_000), (10**9, 10**9)):
        step.save_pretrained(tmp_path, max_shard_size=limit)
        shards = {file.name: load_file(file) for file in tmp_path.glob("*.safetensors")}
        assert all(
            len(shard) == 1 or sum(t.nbytes for t in shard.values()) <= size
            for shard in shards.values()
        )
        others = {file.name for file in tmp_path.iterdir()} - {
            "config.json",
            "generation_config.json",
            *shards,
        }
        if size == 10**9:
            assert (list(shards), others) == (["model.safetensors"], set())
        else:
            assert others == {"model.safetensors.index.json"}
            homes = json.loads((tmp_path / others.pop()).read_text())["weight_map"]
            assert homes == {name: file for file, shard in shards.items() for name in shard}
        assert_close(
            dict(cls.from_pretrained(tmp_path).state_dict()), step.full_state_dict(), **EXACTLY
        )
    for limit in (0, "large", None):
        with pytest.raises(ShardirError, match="max_shard_size must be"):
            step.save_pretrained(tmp_path, max_shard_size=limit)
