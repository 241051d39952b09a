"""Hugging Face's trainers on a tiny Llama. `python -m tests.trainers FOLDER NAME...` compares them under torchrun."""

import os
import random
import sys
from pathlib import Path

import torch
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    DataCollatorForLanguageModeling,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import shardir
from tests.parity import assert_close, seeded

disable_progress_bars()

WORDS = ["<pad>", "<eos>", *"abcdefghijklmnopqrstuv"]


def tokenizer():
    backend = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>")
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", model_input_names=names
    )


def saved_model(folder, **sizes):
    sizes = (
        dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
        | sizes
    )
    sizes.setdefault("vocab_size", len(WORDS))
    config = LlamaConfig(pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes)
    seeded(lambda: LlamaForCausalLM(config)).save_pretrained(folder)
    return str(folder)


def rows(*columns):
    rng = random.Random(0)
    texts = {
        name: [" ".join(rng.choices(WORDS[2:], k=rng.randint(2, 6))) + " " for _ in range(18)]
        for name in columns
    }
    return Dataset.from_dict(texts)


def reward(completions, **_):
    return [sum(map(ord, completion)) % 7 / 7 for completion in completions]


def make_trainer(name, path, output, rows_per_device, by_name=False, **arguments):
    """`name` is a trainer's, with "+lora" for PEFT. Adam's large `eps` keeps it from blowing up rounding noise.

    With `by_name`, TRL loads the model itself, and GRPO has a reward model too.
    """
    kind, _, lora = name.partition("+")
    arguments = {
        **dict(
            output_dir=str(output),
            use_cpu=True,
            bf16=False,
            report_to=[],
            disable_tqdm=True,
            logging_steps=1,
        ),
        **dict(
            per_device_train_batch_size=rows_per_device,
            per_device_eval_batch_size=rows_per_device,
            max_steps=3,
        ),
        **dict(learning_rate=0.01, adam_epsilon=1e-3, max_grad_norm=0.5, save_strategy="no")
        | arguments,
    }
    model = path if by_name and kind != "plain" else LlamaForCausalLM.from_pretrained(path)
    common = dict(model=model, processing_class=tokenizer())
    if kind == "plain":
        data = rows("text").map(lambda row: tokenizer()(row["text"]), remove_columns=["text"])
        collator = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
        args = TrainingArguments(**arguments)
        return Trainer(
            **common,
            args=args,
            train_dataset=data,
            eval_dataset=data.take(5),
            data_collator=collator,
        )
    torch.manual_seed(1)
    common["peft_config"] = LoraConfig(r=2, task_type="CAUSAL_LM") if lora else None
    if kind == "sft":
        data = rows("text")
        return SFTTrainer(
            **common, args=SFTConfig(**arguments), train_dataset=data, eval_dataset=data.take(5)
        )
    if kind == "dpo":
        return DPOTrainer(
            **common,
            args=DPOConfig(**arguments),
            train_dataset=rows("prompt", "chosen", "rejected"),
        )
    args = GRPOConfig(**arguments, num_generations=2, max_completion_length=4, beta=0.1)
    rewards = dict(reward_funcs=reward)
    if by_name:
        rewards = dict(reward_funcs=[reward, path], reward_processing_classes=[None, tokenizer()])
    return GRPOTrainer(**common, args=args, train_dataset=rows("prompt"), **rewards)


def outcome(trainer, **train):
    """What a run logs and saves."""
    trainer.train(**train)
    trainer.save_model(folder := Path(trainer.args.output_dir) / "final")
    keys = ("loss", "grad_norm", "eval_loss", "reward", "entropy", "mean_token_accuracy")
    logs = {
        f"{key} {log['step']}": torch.tensor(log[key])
        for log in trainer.state.log_history
        for key in keys
        if key in log
    }
    return logs | load_file(next(folder.glob("*model.safetensors")))


CASES = {
    "plain": dict(
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        gradient_checkpointing=True,
    ),
    "sft+lora": dict(gradient_accumulation_steps=2, eval_strategy="steps", eval_steps=3),
}


def on_one_device(name, folder, **arguments):
    path = saved_model(folder / "model")
    return outcome(make_trainer(name, path, folder / "eager", 4, **CASES.get(name, {}) | arguments))


def on_mesh(name, folder, mesh, options, resume=None, **arguments):
    output, rows_per_device = folder / f"on {mesh.notation}", 4 // mesh.size_of("dp")
    trainer = make_trainer(
        name, str(folder / "model"), output, rows_per_device, **CASES.get(name, {}) | arguments
    )
    return outcome(
        shardir.distribute_trainer(trainer, mesh, **options), resume_from_checkpoint=resume
    )


if __name__ == "__main__":
    for name in sys.argv[2:]:
        folder = Path(sys.argv[1]) / name
        expected, saving = (
            torch.load(folder / "expected.pt"),
            dict(save_steps=2, save_strategy="steps"),
        )
        assert_close(on_mesh(name, folder, shardir.Mesh(dp=2), dict(zero=3), **saving), expected)
        resume = str(folder / "on dp = 2" / "checkpoint-2")
        if name != "grpo":  # whose samples are not part of its checkpoint
            assert_close(
                on_mesh(name, folder, shardir.Mesh(tp=2), dict(plan="megatron"), resume), expected
            )
        print(f"rank {os.environ['RANK']} passed {name}", flush=True)
