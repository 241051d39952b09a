"""Published models on two real processes. Each launch runs the function of this file that its first argument names."""

import json
import os
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download

import shardir
from shardir import Mesh
from tests.launcher import on_processes, run_script, script_on_processes
from tests.parity import Eager, assert_close, seeded, sgd
from tests.test_pretrained import CONFIGS, EXACTLY, load_quietly, on_disk, scrambled
from tests.zoo import text

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {
    SMOL: hf.AutoModelForCausalLM,
    "distilbert/distilgpt2": hf.AutoModelForCausalLM,
    "openai-community/gpt2": hf.AutoModelForCausalLM,
    "google-bert/bert-base-uncased": hf.AutoModelForPreTraining,
    "google/vit-base-patch16-224": hf.AutoModelForImageClassification,
    "a saved Mixtral": hf.AutoModelForCausalLM,
}
STEPS, SAVED_AFTER, KILLED_AFTER = 5, 2, 3
STORY = "A pipeline gives each device some of the layers, and keeps them all busy by cutting the batch into pieces. "


def download(name):
    return snapshot_download(
        name, allow_patterns=["config.json", "*_config.json", "tokenizer.json", "model.safetensors"]
    )


def pretrained(auto, folder):
    return auto.from_pretrained(folder, dtype=torch.float32).train()


def lazy_step(auto, folder, batch, mesh, optimizer, **options):
    config = hf.AutoConfig.from_pretrained(folder)
    with shardir.lazy_init():
        model = auto.from_config(config, dtype=torch.float32)
    return shardir.parallelize(
        model, batch, mesh, optimizer=optimizer(model), plan="megatron", **options
    )


def example_for(name):
    if "vit" in name:
        return {"pixel_values": torch.zeros(2, 3, 224, 224), "labels": torch.tensor([0, 1])}
    return seeded(partial(text, 2, 8)) | (
        {"next_sentence_label": torch.tensor([0, 1])} if "/bert" in name else {}
    )


def load_and_export(name, folder, out):
    mesh, zero = (
        (Mesh(dp=2), 3) if "Mixtral" in name else (Mesh(tp=2), None)
    )  # tp leaves its experts replicated
    step = lazy_step(MODELS[name], folder, example_for(name), mesh, sgd, zero=zero)
    load_quietly(step, folder)
    expected = dict(pretrained(MODELS[name], folder).state_dict())
    assert sum(shard.nbytes for shard in step.local_state().values()) < 0.8 * sum(
        t.nbytes for t in expected.values()
    )
    assert_close(step.full_state_dict(), expected, **EXACTLY)
    step.save_pretrained(out, max_shard_size="200MB")


@pytest.mark.parametrize("name", MODELS)
def test_a_lazy_model_gets_from_pretraineds_weights_and_comes_back(name, tmp_path):
    if name == "a saved Mixtral":
        cls, config = CONFIGS["mixtral"]()
        scrambled(cls(config)).save_pretrained(folder := tmp_path / "moe")
    else:
        folder = download(name)
    script_on_processes(
        "tests.test_published", 2, "load_and_export", name, folder, tmp_path / "ours", timeout=1200
    )
    model = pretrained(MODELS[name], folder)
    model.save_pretrained(tmp_path / "theirs")
    assert_close(on_disk(tmp_path / "ours"), on_disk(tmp_path / "theirs"), **EXACTLY)
    assert_close(
        pretrained(MODELS[name], tmp_path / "ours").state_dict(), model.state_dict(), **EXACTLY
    )


def story_batches(folder):
    tokens = torch.tensor(hf.AutoTokenizer.from_pretrained(folder)(STORY * 4).input_ids)
    starts = torch.randint(
        len(tokens) - 16, (STEPS, 4, 1), generator=torch.Generator().manual_seed(0)
    )
    return [{"input_ids": ids, "labels": ids} for ids in tokens[starts + torch.arange(16)]]


def gentle_adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-4)


def train_until_killed(folder, run):
    batches = story_batches(folder)
    step = lazy_step(MODELS[SMOL], folder, batches[0], Mesh(pp=2), gentle_adamw, microbatches=4)
    step.load(folder)
    losses = []
    for batch in batches[:KILLED_AFTER]:
        losses.append(step(batch).item())
        if len(losses) == SAVED_AFTER:
            step.save(Path(run, "checkpoint"), extras=losses)
    if (
        os.environ["RANK"] == "0"
    ):  # in the next save, when the data is written and only the rename is left
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    step.save(Path(run, "checkpoint"), extras=losses)


def resume_and_export(folder, run):
    batches = story_batches(folder)
    step = lazy_step(MODELS[SMOL], folder, batches[0], Mesh(dp=2), gentle_adamw, zero=3)
    losses = step.load(Path(run, "checkpoint"))
    assert len(losses) == SAVED_AFTER
    losses += [step(batch).item() for batch in batches[SAVED_AFTER:]]
    step.save(Path(run, "checkpoint"), extras=losses)
    step.save_pretrained(Path(run, "export"))
    Path(run, f"losses-{os.environ['RANK']}.json").write_text(json.dumps(losses))


def test_a_pipeline_is_killed_and_resumes_under_zero_3(tmp_path):
    folder = download(SMOL)
    arguments = ("tests.test_published", "train_until_killed", folder, tmp_path)
    launch = on_processes(run_script, *arguments, check=False, timeout=1500)
    assert -signal.SIGKILL in launch.codes, launch.output
    script_on_processes(
        "tests.test_published", 2, "resume_and_export", folder, tmp_path, timeout=1500
    )
    assert (
        len(list((tmp_path / "checkpoint").iterdir())) == 4
    )  # nothing is left of the save that was killed

    model = pretrained(MODELS[SMOL], folder)
    eager = Eager(model, gentle_adamw(model))
    expected = [eager(batch).item() for batch in story_batches(folder)]
    for rank in range(2):
        assert_close(
            losses := json.loads((tmp_path / f"losses-{rank}.json").read_text()),
            expected,
            "the losses",
        )
    exported = pretrained(MODELS[SMOL], tmp_path / "export")
    assert_close(exported.state_dict(), model.state_dict(), "the weights")

    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("A pipeline gives each", return_tensors="pt")
    ours, theirs = (
        m.eval().generate(**prompt, max_new_tokens=8, do_sample=False) for m in (exported, model)
    )
    assert torch.equal(ours, theirs) and ours.shape[1] > prompt.input_ids.shape[1]
    print(losses, expected, tokenizer.decode(ours[0]), sep="\n")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
