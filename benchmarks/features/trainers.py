"""A stock trainer under DDP, and the same one under `distribute_trainer`."""

import torch.distributed as dist
import transformers
import trl
from datasets import Dataset

import shardir
from benchmarks import peers
from benchmarks.interfaces import mesh_along
from benchmarks.trainer_race import quiet_arguments, reward, saved, text, tokenizer

DATA_AXES = ("dp", "ep")


def trainers_for(make_model, batches, folder, axis="dp", options=None, stock=None, **arguments):
    """Both take a step on each batch. Only the peer gets the arguments in `stock`."""
    rows = [
        dict(zip(batch, row, strict=True))
        for batch in batches
        for row in zip(*batch.values(), strict=True)
    ]

    def trainer(name, parts, **own):
        size = len(rows) // len(batches) // parts
        args = transformers.TrainingArguments(
            **quiet_arguments(folder / name) | arguments | own,
            max_steps=len(batches),
            per_device_train_batch_size=size,
            per_device_eval_batch_size=size,
            train_sampling_strategy="sequential",
            learning_rate=peers.LEARNING_RATE,
            ddp_find_unused_parameters=False,
        )
        built = transformers.Trainer(make_model(), args, train_dataset=rows, eval_dataset=rows)
        built.remove_callback(transformers.PrinterCallback)
        return built

    ranks = dist.get_world_size()
    stock = stock or {}
    peer = trainer("peer", ranks * stock.get("gradient_accumulation_steps", 1), **stock)
    ours = trainer("ours", ranks if axis in DATA_AXES else 1)
    return _as_contenders(peer, ours, axis, **options or {})


def grpo_trainers(workload, steps, folder, new_tokens):
    """Each step samples a group of answers to one prompt for each rank."""
    path = saved(workload.model(), folder)
    prompts = (row for turn in range(steps) for row in workload.batch(turn)["input_ids"])
    data = Dataset.from_list([{"prompt": text(row)} for row in prompts])

    def trainer():
        args = trl.GRPOConfig(
            **quiet_arguments(folder),
            max_steps=steps,
            per_device_train_batch_size=workload.rows,
            num_generations=workload.rows,
            max_completion_length=new_tokens,
            bf16=False,
        )
        words = tokenizer(workload.vocabulary)
        return trl.GRPOTrainer(path, reward, args, train_dataset=data, processing_class=words)

    return _as_contenders(trainer(), trainer(), "dp")


def _as_contenders(peer, ours, axis, **options):
    ours = shardir.distribute_trainer(ours, mesh_along(axis), **options)
    return {"peer": peer, "distribute_trainer": ours}
