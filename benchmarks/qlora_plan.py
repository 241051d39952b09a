"""The plan for QLoRA of Llama-3-70B on two 24 GB cards: what it predicts, and what it takes here.

python -m benchmarks.qlora_plan

The model comes through `from_pretrained`, from a sparse file that has a header and no data.
"""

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
from shardir.checkpoint import safetensors
from shardir.checkpoint.chunks import Stored

WORKLOAD = replace(LLAMA3_70B, rows=2, length=512)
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
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        write_empty_model(folder)
        start = time.process_time()
        program = planned(folder, shardir.Mesh(tp=2))
        seconds = time.process_time() - start
    print(program.report())
    print(f"Loading and planning took {seconds:.0f} s.")


if __name__ == "__main__":
    main()
