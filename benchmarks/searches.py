"""CPU seconds to a mesh and a plan for Qwen3 on 16 H100s, in bf16 with AdamW, under memory_limit="72GB".

python -m benchmarks.searches [MODEL ...] [--rows N] [--length N] [--only CASE ...]

The models are built from their sizes, with no weights. Each case is a fresh process, and counts from the trace to the
program for all ranks. The mesh that is given is the one that was chosen.
"""

import argparse
import multiprocessing
import os
import tempfile
import time

import torch
import transformers as hf

import shardir
from benchmarks.race import print_table
from shardir.dialects.settings import options_of
from shardir.frontend.export import export_first_step
from shardir.passes.cost import estimate
from shardir.passes.searching.decisions import remembering
from shardir.session.meshes.candidates import data_parallel
from shardir.session.meshes.choice import MeshChoice
from shardir.session.meshes.search import Scope, rank_program

DEVICES = 16
LIMIT = "72GB"
SHARED = dict(vocab_size=151936, head_dim=128, tie_word_embeddings=False, use_cache=False)
MODELS = {
    "Qwen3-32B": hf.Qwen3Config(
        hidden_size=5120,
        intermediate_size=25600,
        num_attention_heads=64,
        num_key_value_heads=8,
        num_hidden_layers=64,
        **SHARED,
    ),
    "Qwen3-30B-A3B": hf.Qwen3MoeConfig(
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_attention_heads=32,
        num_key_value_heads=4,
        num_hidden_layers=48,
        **SHARED,
    ),
}
BY_HAND = dict(plan={}, zero=3, recompute=["model.layers.*"])
CASES = {
    "mesh left out": dict(memory_limit=LIMIT),
    "from the cache": dict(memory_limit=LIMIT),
    "mesh given": dict(memory_limit=LIMIT),
    "rank_meshes": dict(memory_limit=LIMIT),
    "ZeRO 3, all recomputed": BY_HAND,
    "the same with the limit": dict(BY_HAND, tiles=1, offload=[], memory_limit=LIMIT),
}
WITH_CACHE = ("mesh left out", "from the cache")


def compile_once(name, shape, case, mesh, cache):
    """Returns the CPU seconds, the mesh, the ZeRO stage, and the predicted seconds and bytes."""
    os.environ["SHARDIR_CACHE"] = cache
    with shardir.lazy_init():
        model = hf.AutoModelForCausalLM.from_config(MODELS[name])
    ids = torch.empty(shape, dtype=torch.int64, device="meta")
    batch = {"input_ids": ids, "labels": ids}
    options = dict(optimizer=torch.optim.AdamW(model.parameters()), precision="bf16")
    options |= CASES[case]
    rank_meshes = shardir.rank_meshes  # it loads lazily, and that must not be timed
    start = time.process_time()
    if case == "rank_meshes":
        best = rank_meshes(model, batch, DEVICES, **options)[0]
        return time.process_time() - start, best.mesh, best.zero, best.seconds, best.peak_bytes
    with remembering():  # these are the steps of `parallelize`, which would also need the devices
        mesh = mesh if case == "mesh given" else data_parallel(DEVICES)
        program = export_first_step(model, batch, mesh, **options)
        if case in WITH_CACHE:
            mesh = rank_program(program.module, Scope())[0].mesh
            MeshChoice(mesh, {}).apply(program.module)
        shardir.PassManager.parse("auto-parallel").run(program)
    seconds = time.process_time() - start
    cost = estimate(program.module)
    return seconds, mesh, options_of(program.module).zero or 0, cost.seconds, cost.peak_bytes


def rows_of(name, shape, cases):
    mesh = data_parallel(DEVICES)
    fresh = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with fresh, tempfile.TemporaryDirectory() as folder:
        for case in cases:
            cache = folder if case in WITH_CACHE else "0"
            cpu, found, zero, seconds, peak = fresh.apply(
                compile_once, (name, shape, case, mesh, cache)
            )
            mesh = found if case == "mesh left out" else mesh
            yield (
                name,
                case,
                f"{cpu:.1f}",
                found.notation,
                zero,
                f"{seconds:.3f}",
                f"{peak / 1e9:.1f}",
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, metavar="CASE")
    flags = parser.parse_args()
    shape = flags.rows, flags.length
    rows = [row for name in flags.models or MODELS for row in rows_of(name, shape, flags.only)]
    header = ("model", "case", "CPU s", "mesh", "zero", "predicted s a step", "predicted GB")
    print_table(header, rows)


if __name__ == "__main__":
    main()
