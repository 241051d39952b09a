"""The races of quantized weights, 8-bit optimizers and fp8, each beside the same under DDP."""

from dataclasses import dataclass, replace
from functools import partial

import peft
import torch
import torch.distributed as dist
import transformers
import trl
from datasets import Dataset

import shardir
from benchmarks import peers
from benchmarks.features.trainers import trainers_for
from benchmarks.interfaces import distributed, mesh_along, parallelized
from benchmarks.race import WARM_UP, laps
from benchmarks.trainer_race import quiet_arguments, saved, text, tokenizer, trainer_laps

TOLERANCE = 0.02
"""Under DDP each rank has fp8 scales of its own, and 8-bit moments round."""


def in_fp8(workload):
    from torchao.float8 import convert_to_float8_training

    return convert_to_float8_training(workload.model())


def _adamw_8bit(model):
    import bitsandbytes

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return bitsandbytes.optim.AdamW8bit(trained, lr=peers.LEARNING_RATE)


def _steps(make_model, batch, axis, options):
    """Each interface's step with the 8-bit AdamW."""
    peer, whole, looped = (make_model() for _ in range(3))
    wrapped = peers.under_ddp(peer)
    distributed(looped, axis, **options)
    return {
        "peer": peers.training_step(wrapped, own_rows=True, optimizer=_adamw_8bit(peer)),
        "parallelize": parallelized(whole, batch, axis, _adamw_8bit(whole), **options),
        "distribute": peers.training_step(looped, optimizer=_adamw_8bit(looped)),
    }


class EightBitAdam:
    """A full fine-tune, whose 8-bit moments ZeRO 1 splits."""

    peer_name = "DDP"

    def races(self, workload, rounds, folder):
        options = dict(zero=1)
        steps = _steps(workload.model, workload.batch(0), "dp", options)
        yield laps(steps, workload.batch, rounds, tolerance=TOLERANCE)
        batches = [workload.batch(turn) for turn in range(WARM_UP + rounds)]
        trainers = trainers_for(workload.model, batches, folder, "dp", options, optim="adamw_8bit")
        yield trainer_laps(trainers, WARM_UP, TOLERANCE)


@dataclass(frozen=True)
class Qlora:
    """The usual recipe: NF4 with double quantization, LoRA on every linear layer, 8-bit AdamW.

    The trainer is `SFTTrainer` with its defaults, on texts of any length.
    """

    axis: str
    options: dict
    peer_name = "DDP"

    def races(self, workload, rounds, folder):
        # So that tp=2 splits the MLP between blocks of 64, as it does in a published model.
        workload = replace(workload, hidden=-(-workload.hidden // 128) * 128)
        make_model = partial(_adapted, saved(workload.model(), folder))
        steps = _steps(make_model, workload.batch(0), self.axis, self.options)
        yield laps(steps, workload.batch, rounds, tolerance=TOLERANCE)
        trainer = partial(_sft_trainer, make_model, workload, WARM_UP + rounds, folder)
        ranks = dist.get_world_size()
        peer, ours = trainer(ranks), trainer(ranks if self.axis == "dp" else 1)
        shardir.distribute_trainer(ours, mesh_along(self.axis), **self.options)
        yield trainer_laps({"peer": peer, "distribute_trainer": ours}, WARM_UP, TOLERANCE)


def _adapted(path):
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(path, quantization_config=quantization)
    base.config.use_cache = False
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(base, config).train()


def _sft_trainer(make_model, workload, steps, folder, parts):
    generator = torch.Generator().manual_seed(0)
    rows = [row for turn in range(steps) for row in workload.batch(turn)["input_ids"]]
    lengths = torch.randint(
        workload.length // 4, workload.length, (len(rows),), generator=generator
    )
    texts = [
        {"text": text(row[:length].clamp(1))} for row, length in zip(rows, lengths, strict=True)
    ]
    args = trl.SFTConfig(
        **quiet_arguments(folder),
        max_steps=steps,
        per_device_train_batch_size=workload.rows // parts,
        optim="adamw_8bit",
        learning_rate=peers.LEARNING_RATE,
        bf16=False,
        ddp_find_unused_parameters=False,
    )
    words = tokenizer(workload.vocabulary)
    return trl.SFTTrainer(
        make_model(), args, train_dataset=Dataset.from_list(texts), processing_class=words
    )
