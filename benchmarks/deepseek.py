"""Plans DeepSeek-V3 at its real size for 256 devices, with no weights, and prints the time, the memory and the report.

python -m benchmarks.deepseek
"""

import argparse
import resource
import time

import torch
import transformers as hf

import shardir
from benchmarks.race import print_table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=61)
    parser.add_argument("--report", action="store_true")
    arguments = parser.parse_args()
    start = time.process_time()
    with shardir.lazy_init():
        model = hf.DeepseekV3ForCausalLM(
            hf.DeepseekV3Config(num_hidden_layers=arguments.layers, use_cache=False)
        )
    ids = torch.zeros(1024, 4096, dtype=torch.int64)
    program = shardir.export(
        model,
        {"input_ids": ids, "labels": ids},
        shardir.Mesh(pp=4, ep=64),
        optimizer=torch.optim.AdamW(model.parameters()),
        precision="bf16",
        zero=1,
        microbatches=16,
        recompute=["model.layers.*"],
    )
    exported = time.process_time()
    report = shardir.PassManager("auto-parallel").run(program).report()
    seconds = exported - start, time.process_time() - exported
    if arguments.report:
        print(report)
    parameters, peak = (
        sum(p.numel() for p in model.parameters()),
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    row = (
        f"{parameters / 1e9:.0f} B",
        *(f"{part:.0f}" for part in seconds),
        f"{peak * 1024 / 1e9:.1f}",
    )
    print_table(
        [
            "DeepSeek-V3, 256 devices",
            "export, CPU s",
            "compile and report, CPU s",
            "peak memory, GB",
        ],
        [row],
    )


if __name__ == "__main__":
    main()
