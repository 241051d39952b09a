"""The races of what is not a training step: evaluation, generation and checkpoints."""

import math
from dataclasses import replace
from functools import partial

import torch
import torch.distributed.checkpoint as dcp

import shardir
from benchmarks import peers
from benchmarks.checkpoints import as_dtensors
from benchmarks.features.trainers import grpo_trainers, trainers_for
from benchmarks.interfaces import distributed, parallelized
from benchmarks.own_loop import generate, generating_models
from benchmarks.race import WARM_UP, laps
from benchmarks.trainer_race import trainer_laps

GRPO_TOKENS = 16


class Evaluation:
    """The loss of a batch on `dp`. A trainer evaluates four batches."""

    peer_name = "each rank its rows"

    def races(self, workload, rounds, folder):
        step = parallelized(workload.model(), workload.batch(), "dp")
        stock = workload.model().eval()
        steps = {
            "peer": lambda batch: _evaluate(stock, peers.rows_of_rank(batch)),
            "parallelize": partial(step.evaluate, fn=_loss),
            "distribute": partial(_evaluate, distributed(workload.model(), "dp").eval()),
        }
        yield laps(steps, workload.batch, rounds)
        trainers = trainers_for(workload.model, [workload.batch(turn) for turn in range(4)], folder)
        steps = {name: partial(_evaluate_trainer, each) for name, each in trainers.items()}
        yield laps(steps, _no_batch, rounds)


def _loss(model, batch):
    return model(**batch).loss


@torch.no_grad()
def _evaluate(model, batch):
    return _loss(model, batch)


def _evaluate_trainer(trainer, _):
    return trainer.evaluate()["eval_loss"]


def _no_batch(_turn):
    return None


class Generation:
    """Greedy decoding on `tp`. The trainer is GRPO's, on `dp`, so its step also trains."""

    peer_name = "transformers' tp"

    def races(self, workload, rounds, folder):
        workload = replace(workload, length=workload.length // 4)
        rounds = max(3, rounds // 3)
        models = generating_models(workload, folder)
        steps = {
            "peer": partial(_sum_of_tokens, models["peer"]),
            "distribute": partial(_sum_of_tokens, models["ours"]),
        }
        yield laps(steps, workload.batch, rounds, warm_up=2, tolerance=0)
        trainers = grpo_trainers(workload, WARM_UP + rounds, folder, GRPO_TOKENS)
        # Under DDP each rank samples from a generator of its own, so the losses differ.
        yield trainer_laps(trainers, WARM_UP, tolerance=math.inf)


def _sum_of_tokens(model, batch):
    return generate(model, batch["input_ids"]).sum()


class Checkpoints:
    """A save and a load of ZeRO 3's state. A trainer's step is one that saves."""

    peer_name = "torch.distributed.checkpoint"

    def races(self, workload, rounds, folder):
        step = parallelized(workload.model(), workload.batch(), "dp", zero=3)
        step(workload.batch())
        state = as_dtensors(step.full_state_dict())
        model = distributed(workload.model(), "dp", zero=3)
        optimizer = peers.adamw(model)
        peers.training_step(model, optimizer=optimizer)(workload.batch())
        own = dict(model=model, optimizer=optimizer)
        actions = {
            "peer": (
                lambda path: dcp.save(state, checkpoint_id=path),
                lambda path: dcp.load(state, checkpoint_id=path),
            ),
            "parallelize": (step.save, step.load),
            "distribute": (partial(shardir.save, **own), partial(shardir.load, **own)),
        }
        steps = {name: partial(_round_trip, folder / name, *each) for name, each in actions.items()}
        yield laps(steps, str, rounds, warm_up=1)

        batches = [workload.batch(turn) for turn in range(WARM_UP + rounds)]
        saving = dict(save_strategy="steps", save_steps=1, save_total_limit=1)
        trainers = trainers_for(workload.model, batches, folder / "trainers", **saving)
        yield trainer_laps(trainers, WARM_UP)


def _round_trip(folder, save, load, name):
    """Returns 0 in place of a loss."""
    save(folder / name)
    load(folder / name)
    return 0
