"""PEFT models over a lazily built base."""

import json

import peft
import pytest
import torch
import transformers as hf

from shardir import ShardirError
from tests.models import llama
from tests.parity import Eager, assert_close, assert_same_steps, seeded, sgd
from tests.test_pretrained import EXACTLY, lazy_step, load_quietly, on_disk, scrambled
from tests.zoo import text

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def lora(**options):
    return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], **options)


def base():
    return llama(tied=True, num_hidden_layers=1)


def injected(model):
    model.add_adapter(lora())
    return model


WRAPPERS = {
    "lora": lambda model: peft.get_peft_model(model, lora(task_type="CAUSAL_LM")),
    "with a trained head": lambda model: peft.get_peft_model(
        model, lora(modules_to_save=["lm_head"])
    ),
    "add_adapter": injected,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    scrambled(seeded(base, 1)).save_pretrained(path := tmp_path_factory.mktemp("base"))
    return path


def pretrained(folder):
    return hf.LlamaForCausalLM.from_pretrained(folder).train()


@pytest.mark.parametrize("kind", WRAPPERS)
def test_lora_loads_its_base_trains_and_saves_as_peft_does(kind, folder, tmp_path):
    step, model = (
        lazy_step(lambda: WRAPPERS[kind](base()), text()),
        WRAPPERS[kind](pretrained(folder)),
    )
    load_quietly(step, folder)
    model.load_state_dict(
        {name: t for name, t in step.full_state_dict().items() if "lora_A" in name}, strict=False
    )
    assert_close(step.full_state_dict(), dict(model.state_dict()), **EXACTLY)
    assert_same_steps(step, Eager(model, sgd(model)), text, range(2))
    step.save_pretrained(tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_close(on_disk(tmp_path / "ours"), on_disk(tmp_path / "theirs"))
    ours, theirs = (
        json.loads((tmp_path / name / "adapter_config.json").read_text())
        for name in ("ours", "theirs")
    )
    assert ours.keys() == theirs.keys() and ours["inference_mode"]
    batch = text()
    assert_close(
        peft.PeftModel.from_pretrained(pretrained(folder), tmp_path / "ours")(**batch).loss,
        step(batch),
    )
    load_quietly(step, tmp_path / "theirs")
    assert_close(step.full_state_dict(), dict(model.state_dict()))


def test_a_learned_prompt_is_saved_and_loaded(folder, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    step = lazy_step(lambda: peft.get_peft_model(base(), config), text())
    with pytest.warns(UserWarning, match="lacks 'prompt_encoder.default.embedding.weight';"):
        step.load(folder, strict=False)
    step.save_pretrained(tmp_path)
    batch, before = text(), step.full_state_dict()
    assert_close(
        peft.PeftModel.from_pretrained(pretrained(folder), tmp_path)(**batch).loss, step(batch)
    )
    load_quietly(step, tmp_path)
    assert_close(step.full_state_dict(), before, **EXACTLY)


def test_an_adapter_that_started_from_other_base_weights_is_refused(folder, tmp_path):
    step = lazy_step(lambda: peft.get_peft_model(base(), lora(use_dora=True)), text())
    with pytest.raises(ShardirError, match="use_dora started the adapter from the base weights"):
        step.load(folder, strict=False)


def test_another_models_files_are_refused(tmp_path):
    hf.GPT2Model(hf.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=9)).to(
        torch.half
    ).save_pretrained(tmp_path)
    with pytest.raises(ShardirError, match=r"nothing in .* matches the model"):
        lazy_step(lambda: WRAPPERS["lora"](base()), text()).load(tmp_path, strict=False)
