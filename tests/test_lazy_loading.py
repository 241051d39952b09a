"""`lazy_init` around `from_pretrained` gives the weights of an ordinary load, and each rank reads only its slices."""

import copy
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    FineGrainedFP8Config,
    MixtralConfig,
    MixtralForCausalLM,
)

import shardir
from shardir import Mesh, ShardirError
from shardir.checkpoint.files import Folder
from tests.launcher import on_ranks
from tests.parity import assert_close, seeded
from tests.trainers import make_trainer, outcome, saved_model

TOKENS = torch.arange(2, 18).view(4, 4)


def causal(path, **options):
    return AutoModelForCausalLM.from_pretrained(path, **options)


def resized(path):
    model = causal(path)
    model.resize_token_embeddings(32)
    return model


def experts(path):
    sizes = dict(hidden_size=8, intermediate_size=12, num_attention_heads=2, num_key_value_heads=2)
    config = MixtralConfig(
        vocab_size=24, num_hidden_layers=1, num_local_experts=4, tie_word_embeddings=True, **sizes
    )
    seeded(lambda: MixtralForCausalLM(config)).save_pretrained(path, max_shard_size=2000)


def pickled(path):
    torch.save(causal(saved_model(path)).state_dict(), path / "pytorch_model.bin")
    (path / "model.safetensors").unlink()


def with_adapter(path):
    config = LoraConfig(r=2, init_lora_weights=False)
    get_peft_model(causal(saved_model(path / "base")), config).save_pretrained(path)


def in_fp8(path):
    """As DeepSeek and Qwen publish models, with a scale for each block."""
    file = Path(saved_model(path)) / "model.safetensors"
    tensors = load_file(file)
    for name in [name for name in tensors if "proj" in name]:
        tensors[f"{name}_scale_inv"] = torch.rand([size // 8 for size in tensors[name].shape])
        tensors[name] = (100 * tensors[name]).to(torch.float8_e4m3fn)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    config = AutoConfig.from_pretrained(path)
    config.quantization_config = FineGrainedFP8Config(weight_block_size=(8, 8)).to_dict()
    config.save_pretrained(path)


LOADS = {
    "as it is": (saved_model, causal),
    "rounded and widened": (
        saved_model,
        lambda path: causal(path, dtype=torch.bfloat16, device_map="auto").float(),
    ),
    "a copy": (saved_model, lambda path: copy.deepcopy(causal(path))),
    "a new head": (saved_model, AutoModelForSequenceClassification.from_pretrained),
    "more tokens": (saved_model, resized),
    "DoRA": (
        saved_model,
        lambda path: get_peft_model(causal(path), LoraConfig(r=2, use_dora=True)),
    ),
    "fused experts in several files": (experts, causal),
    "an adapter's folder": (with_adapter, causal),
    "an adapter through PEFT": (
        with_adapter,
        lambda path: PeftModel.from_pretrained(causal(path / "base"), path),
    ),
    "dequantized": (
        in_fp8,
        lambda path: causal(path, quantization_config=FineGrainedFP8Config(dequantize=True)),
    ),
    "a pickle": (pickled, causal),
}


def lazily(function, *arguments, **options):
    with shardir.lazy_init():
        return function(*arguments, **options)


def weights(model):
    named = dict(model.state_dict()) | dict(model.named_buffers())
    return {
        name: getattr(tensor, "full_tensor", tensor.detach)().cpu()
        for name, tensor in named.items()
    }


@pytest.mark.parametrize("case", LOADS)
def test_a_deferred_load_gives_the_weights_of_an_ordinary_one(case, tmp_path):
    save, load = LOADS[case]
    save(tmp_path)
    expected = weights(seeded(lambda: load(tmp_path)))
    model = seeded(lambda: lazily(load, tmp_path))
    assert_close(
        weights(shardir.distribute(model, Mesh(dp=2, tp=2), zero=3)), expected, rtol=0, atol=0
    )


def test_a_model_can_be_resized_and_adapted_after_the_block(tmp_path):
    def change(model):
        model.resize_token_embeddings(32)
        return get_peft_model(model, LoraConfig(r=2, use_dora=True))

    saved_model(tmp_path)
    expected = weights(seeded(lambda: change(causal(tmp_path))))
    model = seeded(lambda: change(lazily(causal, tmp_path)))
    assert_close(weights(shardir.distribute(model, Mesh(dp=2), zero=3)), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_buffer_that_no_state_dict_has_can_be_computed_from_the_files(tmp_path):
    def load():
        return get_peft_model(causal(tmp_path), LoraConfig(r=2, trainable_token_indices=[5, 6]))

    saved_model(tmp_path)
    expected = weights(seeded(load))
    model = seeded(lambda: lazily(load))
    assert_close(weights(shardir.distribute(model, Mesh(dp=2), zero=3)), expected, rtol=0, atol=0)


def counting_reads():
    return mock.patch.object(Folder, "read_into", autospec=True, side_effect=Folder.read_into)


@pytest.mark.slow
def test_nothing_is_read_until_a_step_starts_and_it_trains_as_usual(tmp_path):
    eager = causal(saved_model(tmp_path))
    with counting_reads() as reads:
        model = lazily(causal, tmp_path)
        assert not reads.called
    batch = dict(input_ids=TOKENS, labels=TOKENS)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = shardir.parallelize(
        model, batch, Mesh(dp=2, tp=2), optimizer=optimizer, plan="megatron", zero=3
    )
    for _ in range(2):
        loss = eager(**batch).loss
        assert_close(step(batch), loss.detach())
        loss.backward()
        torch.optim.SGD(eager.parameters(), 0.1).step()
        eager.zero_grad()


def test_without_shardir_the_weights_can_be_read_but_not_used(tmp_path):
    model = lazily(causal, saved_model(tmp_path))
    assert model.lm_head.weight.tolist() == causal(tmp_path).lm_head.weight.tolist()
    with pytest.raises(ShardirError, match=r"not read yet; give the model to shardir\.distribute"):
        model(TOKENS)
    with pytest.raises(ShardirError, match=r"lazy_init made has no"):
        model.save_pretrained(tmp_path / "copy")
    with pytest.raises(ShardirError, match="not read yet"):
        lazily(make_trainer, "sft", str(tmp_path), tmp_path, 2).train()
    with pytest.raises(ShardirError, match="precompute_ref_log_probs"):
        lazily(make_trainer, "dpo", str(tmp_path), tmp_path, 2, precompute_ref_log_probs=True)


def test_the_file_may_be_deleted_meanwhile_but_not_rewritten(tmp_path):
    expected = weights(causal(saved_model(tmp_path)))
    file = tmp_path / "model.safetensors"
    stale = lazily(causal, tmp_path)
    os.utime(file, ns=(0, 0))
    with pytest.raises(ShardirError, match="has changed since from_pretrained"):
        shardir.distribute(stale, Mesh(dp=2))
    model = lazily(causal, tmp_path)
    file.unlink()
    assert_close(weights(shardir.distribute(model, Mesh(dp=2))), expected)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "name", ["sft+lora", slow("dpo"), slow("grpo"), slow("grpo+lora"), slow("plain")]
)
def test_a_trainer_that_is_built_lazily_matches_the_stock_one(name, tmp_path):
    path = saved_model(tmp_path / "model")
    options = dict(max_steps=2, by_name=True)
    expected = outcome(make_trainer(name, path, tmp_path / "stock", 4, **options))
    trainer = lazily(make_trainer, name, path, tmp_path / "lazy", 2, **options)
    assert_close(outcome(shardir.distribute_trainer(trainer, Mesh(dp=2), zero=3)), expected)
    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())]
    models = [model for model in (trainer.model, *others) if isinstance(model, torch.nn.Module)]
    assert len(models) == {"dpo": 2, "grpo": 3, "grpo+lora": 2}.get(name, 1)
    assert all(
        2 * p.to_local().numel() == p.numel() for model in models for p in model.parameters()
    )


def read_own_slices(rank, folder):
    expected = weights(causal(folder / "0"))
    with counting_reads() as reads:
        model = shardir.distribute(lazily(causal, folder / "0"), Mesh(dp=2), zero=3)
    assert_close(weights(model), expected)
    held = sum(parameter.to_local().nbytes for parameter in model.parameters())
    assert held <= sum(call.args[-1].nbytes for call in reads.call_args_list) <= 1.25 * held
    model = shardir.distribute(lazily(causal, folder / str(rank)), Mesh(dp=2), zero=3)
    assert_close(weights(model), expected)


@pytest.mark.slow
def test_a_rank_reads_its_own_slices_unless_its_files_are_not_those_of_rank_0(tmp_path):
    other = causal(saved_model(tmp_path / "0"))
    torch.nn.init.ones_(other.lm_head.weight)
    other.save_pretrained(tmp_path / "1")
    on_ranks(read_own_slices, tmp_path)
