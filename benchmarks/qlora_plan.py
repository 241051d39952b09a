"""The plan for QLoRA of Llama-3-70B on two 24 GB cards: what it predicts, and what it takes here.

python -m benchmarks.qlora_plan [--report]

The model comes through `from_pretrained`, from a sparse file that has a header and no data.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import peft
import torch
import transformers

import shardir
from benchmarks.planning import LLAMA3_70B
from benchmarks.race import print_table
from shardir.checkpoint import safetensors
from shardir.checkpoint.chunks import Stored
from shardir.dialects.settings import options_of
from shardir.passes.cost import estimate

WORKLOAD = replace(LLAMA3_70B, rows=2, length=1024)
CARDS = {
    "base": "a100",
    "name": "two 24 GB cards",
    "memory": 24e9,
    "half_flops": 120e12,
    "memory_bandwidth": 800e9,
    "node_size": 2,
    "node_bandwidth": 20e9,
}
"""Round figures for consumer cards, joined by PCIe."""
MESHES = {"dp": shardir.Mesh(dp=2), "tp": shardir.Mesh(tp=2)}


def write_empty_model(folder):
    with torch.device("meta"):
        model = WORKLOAD.model().bfloat16()
    model.config.save_pretrained(folder)
    weights = model.state_dict()
    stored = {name: Stored(tuple(each.shape), each.dtype, []) for name, each in weights.items()}
    file = Path(folder, safetensors.FILE)
    size = file.write_bytes(safetensors.header_of(stored))
    os.truncate(file, size + sum(each.nbytes for each in weights.values()))


def planned(folder, mesh):
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    with shardir.lazy_init():
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=quantization, dtype=torch.bfloat16
        )
        model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    program = shardir.export(
        model, WORKLOAD.batch(), mesh, optimizer=optimizer, cluster=CARDS, memory_limit="24GB"
    )
    shardir.PassManager.parse("auto-parallel").run(program)
    return program


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(MESHES), default=list(MESHES))
    parser.add_argument("--report", action="store_true", help="print each whole report too")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_empty_model(folder)
        for name in arguments.only:
            start = time.process_time()
            program = planned(folder, MESHES[name])
            seconds = time.process_time() - start
            if arguments.report:
                print(program.report())
            cost = estimate(program.module)
            figures = f"{cost.seconds:.1f}", f"{cost.peak_bytes / 1e9:.1f}", f"{seconds:.0f}"
            rows.append((MESHES[name].notation, options_of(program.module).zero or 0, *figures))
    print_table(("mesh", "zero", "predicted s a step", "predicted GB a card", "load and plan, s"), rows)


if __name__ == "__main__":
    main()
