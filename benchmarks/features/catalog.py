"""The features, by the names that `--only` takes.

Each has a `peer_name`, and `races(workload, rounds, folder)`, which yields the times of each race
by contender. One contender is "peer", and the others are named after their interfaces.
"""

import random
from dataclasses import replace
from functools import partial

import peft
import torch

from benchmarks import peers, pipelines
from benchmarks.features import low_bit
from benchmarks.features.low_bit import EightBitAdam, Qlora
from benchmarks.features.others import Checkpoints, Evaluation, Generation
from benchmarks.features.training import Training
from benchmarks.features.vision_language import VisionLanguage
from benchmarks.models import Workload
from benchmarks.tiles import ChunkedLoss


def _one_long_row(workload):
    return replace(workload, rows=1, length=2 * workload.rows * workload.length)


def _rows_for_microbatches(workload):
    return replace(workload, rows=2 * pipelines.MICROBATCHES, length=workload.length // 2)


def _with_lora(workload):
    return peft.get_peft_model(workload.model(), peft.LoraConfig(r=8, task_type="CAUSAL_LM"))


def _of_any_length(workload, turn):
    """From half of the workload's length to one and a half times it."""
    length = workload.length // 2 + random.Random(turn).randrange(workload.length)
    return replace(workload, length=length).batch(turn)


def _pipeline(workload):
    return pipelines.peer(workload, *pipelines.SCHEDULES["1f1b"])


def _of_model(peer, build=Workload.model):
    return lambda workload: peer(build(workload))


_DDP = _of_model(peers.ddp)

FEATURES = {
    "dp": Training("DDP", _DDP),
    "zero1": Training(
        "ZeroRedundancyOptimizer", _of_model(peers.ddp_with_zero_1), options=dict(zero=1)
    ),
    "zero3": Training("FSDP2", _of_model(peers.fsdp2), options=dict(zero=3)),
    "tp": Training("hand-written", _of_model(peers.handwritten_tp), "tp", dict(plan="megatron")),
    "cp": Training(
        "one device", _of_model(peers.one_device), "cp", adapt=_one_long_row, stock_trainer=None
    ),
    "experts": Training(
        "DDP",
        _DDP,
        "ep",
        adapt=lambda each: replace(each, architecture="mixtral", hidden=each.width),
    ),
    "stages": Training(
        "torch's 1F1B",
        _pipeline,
        "pp",
        dict(microbatches=pipelines.MICROBATCHES),
        adapt=_rows_for_microbatches,
    ),
    "microbatches": Training(
        "DDP with no_sync",
        _of_model(partial(peers.ddp_with_accumulation, microbatches=2)),
        options=dict(microbatches=2),
        stock_trainer=dict(gradient_accumulation_steps=2),
    ),
    "tiles": Training(
        "linear_cross_entropy",
        _of_model(peers.ddp, lambda workload: ChunkedLoss(workload.model())),
        options=dict(tiles=2),
    ),
    "recompute": Training(
        "DDP with checkpointing",
        _of_model(peers.ddp_with_checkpointing),
        options=dict(recompute="model.layers.*"),
        stock_trainer=dict(activation_checkpointing=True),
    ),
    # On the CPU the copies save nothing and hide behind nothing, so this shows all that they cost.
    "offload": Training(
        "FSDP2", _of_model(peers.fsdp2), options=dict(zero=3, offload=["optimizer", "weights"])
    ),
    "bf16": Training(
        "DDP with autocast",
        _of_model(peers.ddp_with_autocast),
        options=dict(precision="bf16"),
        stock_trainer=dict(bf16=True),
        tolerance=torch.finfo(torch.bfloat16).eps,
    ),
    "lora": Training("DDP", _of_model(peers.ddp, _with_lora), model=_with_lora),
    "qlora": Qlora("dp", dict(zero=3)),
    "qlora_tp": Qlora("tp", dict(plan="megatron")),
    "adamw_8bit": EightBitAdam(),
    "fp8": Training(
        "DDP",
        _of_model(peers.ddp, low_bit.in_fp8),
        options=dict(zero=3),
        model=low_bit.in_fp8,
        tolerance=low_bit.TOLERANCE,
    ),
    "lengths": Training("DDP", _DDP, batch=_of_any_length),
    "recurrent": Training(
        "DDP",
        _DDP,
        adapt=partial(replace, architecture="lstm", layers=2),
        batch=_of_any_length,
    ),
    "llava": VisionLanguage("llava"),
    "gemma3": VisionLanguage("gemma3"),
    "qwen-vl": VisionLanguage("qwen", is_traceable=False),
    "qwen3-vl": VisionLanguage("qwen3", is_traceable=False),
    "evaluation": Evaluation(),
    "generation": Generation(),
    "checkpoints": Checkpoints(),
}
