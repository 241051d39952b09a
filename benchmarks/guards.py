"""What it costs a step to check that the model is as it was traced, and that no tensor was replaced.

python -m benchmarks.guards
"""

import statistics
import time

import torch

import shardir
from benchmarks.models import WORKLOADS, Workload, llama3_8b
from benchmarks.race import print_table
from shardir.session.traces.source import Mode

ROUNDS = 100


def median_ms(function, rounds):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def measure(workload):
    """The guards' time and the step's, on one device."""
    model, batch = workload.model(), workload.batch()
    step = shardir.parallelize(
        model, batch, shardir.Mesh(dp=1), optimizer=torch.optim.AdamW(model.parameters())
    )
    whole = median_ms(lambda: step(batch), 5)
    return median_ms(
        lambda: (step._session.sync(), step._steps._traces.select(batch, Mode())), ROUNDS
    ), whole


def main():
    torch.set_num_threads(1)
    guards, whole = measure(WORKLOADS["small"])
    rows = [("small", f"{guards:.2f}", f"{2 * guards / whole:.2%}")]
    # Guards cost by the number of modules and tensors, so a narrow model of the same depth stands in.
    narrow = Workload("llama", 32, 32, 4, 1, 32, length=8, layers=llama3_8b().layers)
    rows.append(("Llama-3-8B's modules", f"{measure(narrow)[0]:.2f}", ""))
    print_table(("model", "guards, ms", "share of half a one-device step"), rows)


if __name__ == "__main__":
    main()
