"""A loop of one's own beside DDP and FSDP2, generation beside transformers' tensor parallelism, and TRL's SFTTrainer.

torchrun --nproc-per-node 2 -m benchmarks.own_loop [loop] [generation] [trainer]
"""

import argparse
import statistics
import tempfile
import time
from functools import partial

import torch
import torch.distributed as dist
import transformers

import shardir
from benchmarks import peers
from benchmarks.interfaces import distributed, own_loop
from benchmarks.models import WORKLOADS
from benchmarks.race import over_ranks, print_table, race, shared_folder, weighed
from benchmarks.trainer_race import saved, tokenizer

SMALL = WORKLOADS["small"]
NEW_TOKENS = 32


def loop(rounds):
    makers = {
        "own loop": lambda: own_loop(SMALL.model(), "dp"),
        "DDP": lambda: peers.ddp(SMALL.model()),
        "own loop, ZeRO 3": lambda: own_loop(SMALL.model(), "dp", zero=3),
        "FSDP2": lambda: peers.fsdp2(SMALL.model()),
    }
    steps, peaks = zip(*(weighed(make, SMALL.batch) for make in makers.values()), strict=True)
    seconds, peak = (
        race(dict(zip(makers, steps, strict=True)), SMALL.batch, rounds),
        dict(zip(makers, peaks, strict=True)),
    )
    pairs = [("own loop", "DDP"), ("own loop, ZeRO 3", "FSDP2")]
    rows = [
        (
            f"{a} / {b}",
            f"{1e3 * seconds[a]:.1f}",
            f"{seconds[a] / seconds[b]:.2f}",
            f"{peak[a] / peak[b]:.2f}",
        )
        for a, b in pairs
    ]
    print_table(("small", "ours, ms", "time ratio", "memory ratio"), rows)


def generating_models(workload, folder):
    """The same pretrained model over `tp`, as ours and with transformers' own plan."""
    load = partial(
        transformers.AutoModelForCausalLM.from_pretrained, saved(workload.model(), folder)
    )
    config = transformers.DistributedConfig(tp_size=dist.get_world_size())
    return {
        "ours": distributed(load(), "tp", plan="megatron"),
        "peer": load(distributed_config=config),
    }


def generate(model, prompt):
    lengths = dict(max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS)
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), use_cache=True, **lengths)


def generation(rounds):
    with shared_folder() as folder:
        models = generating_models(SMALL, folder)
    seconds = {name: [] for name in models}
    for turn in range(1 + rounds // 5):
        prompt, tokens = SMALL.batch(turn)["input_ids"][:, :32], []
        for name, model in models.items():
            dist.barrier()
            start = time.perf_counter()
            tokens.append(generate(model, prompt))
            seconds[name].append(over_ranks(time.perf_counter() - start, dist.ReduceOp.MAX))
        if not torch.equal(*tokens):
            raise SystemExit(f"the tokens differ in round {turn}")
    ours, peer = (statistics.median(times[1:]) for times in seconds.values())
    row = (
        "greedy, tp / transformers' own",
        f"{1e3 * ours / NEW_TOKENS:.1f}",
        f"{ours / peer:.2f}",
        f"{seconds['ours'][0]:.1f}",
    )
    print_table(("small", "ours, ms a token", "time ratio", "first call, s"), [row])


class StepTimes(transformers.TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        self.ends.append(time.perf_counter())


def trainer(rounds):
    import trl
    from datasets import Dataset

    data = Dataset.from_dict(
        {
            "input_ids": [
                row for turn in range(rounds) for row in SMALL.batch(turn)["input_ids"].tolist()
            ]
        }
    )
    seconds = {}
    for name in ("stock", "ours"):
        quiet = dict(report_to=[], disable_tqdm=True, save_strategy="no", logging_strategy="no")
        speed = dict(
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            ddp_find_unused_parameters=False,
        )
        rows = SMALL.rows // dist.get_world_size()
        args = trl.SFTConfig(
            tempfile.mkdtemp(), max_steps=rounds, per_device_train_batch_size=rows, **quiet, **speed
        )
        run = trl.SFTTrainer(
            SMALL.model(),
            args,
            train_dataset=data,
            processing_class=tokenizer(SMALL.vocabulary),
            callbacks=[times := StepTimes()],
        )
        run.remove_callback(transformers.PrinterCallback)
        if name == "ours":
            shardir.distribute_trainer(run, shardir.Mesh(dp=dist.get_world_size()))
        run.train()
        seconds[name] = statistics.median(
            b - a for a, b in zip(times.ends, times.ends[1:], strict=False)
        )
    row = (
        "SFTTrainer / its stock DDP run",
        f"{1e3 * seconds['ours']:.1f}",
        f"{seconds['ours'] / seconds['stock']:.2f}",
    )
    print_table(("small", "ours, ms", "time ratio"), [row])


def main():
    parts = {part.__name__: part for part in (loop, generation, trainer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for name in arguments.parts or parts:
        parts[name](arguments.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
