"""Real batches on two processes: `parallelize` and `distribute` beside DDP, stock and tuned by hand.

torchrun --nproc-per-node 2 -m benchmarks.real_batches.steps
"""

import os
from functools import partial

import torch
import torch.distributed as dist

from benchmarks import peers
from benchmarks.interfaces import own_loop, parallelized
from benchmarks.race import laps, median, print_table
from benchmarks.real_batches import arguments
from benchmarks.real_batches.examples import LLAMA, examples, label_count, padded
from benchmarks.real_batches.tuned import Packed, own_examples


def stock():
    """Each rank pads its own examples to their longest."""
    step = peers.training_step(peers.under_ddp(LLAMA.model()))

    def run(batch):
        count = len(batch) // dist.get_world_size()
        own = batch[dist.get_rank() * count :][:count]
        return step({**padded(own), "num_items_in_batch": _labels_a_rank(batch)})

    return run


def tuned():
    step = peers.training_step(peers.under_ddp(Packed(LLAMA.model())))
    return lambda batch: step(
        {"examples": own_examples(batch), "num_items_in_batch": _labels_a_rank(batch)}
    )


def _labels_a_rank(batch):
    """The divisor with which DDP's mean over the ranks is the mean over all labels."""
    return label_count(batch) / dist.get_world_size()


def collated(step):
    """Our interfaces take the padded global batch."""
    return lambda batch: step(padded(batch))


def compare(kind, options):
    """Yields the table's rows for one kind of batch. A compile after the warm-up shows in the total."""
    make_batch = partial(examples, kind, options.seed)
    steps = {
        "stock": stock(),
        "tuned": tuned(),
        "parallelize": collated(parallelized(LLAMA.model(), padded(make_batch(0)), "dp")),
        "distribute": collated(own_loop(LLAMA.model(), "dp")),
    }
    times = laps(steps, make_batch, options.rounds, options.warm_up)
    medians = {name: median(each) for name, each in times.items()}
    totals = {name: sum(took.wall for took in each) for name, each in times.items()}
    for name, took in medians.items():
        ratios = (
            took.wall / medians["stock"].wall,
            took.wall / medians["tuned"].wall,
            totals[name] / totals["tuned"],
            took.cpu / medians["tuned"].cpu,
        )
        yield kind, name, f"{1e3 * took.wall:.0f}", *(f"{ratio:.2f}" for ratio in ratios)


def main():
    options = arguments.parse(__doc__)
    os.environ["SHARDIR_SHARED_MEMORY"] = str(int(options.shared_memory))
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    header = ("step", "median, ms", "over stock", "over tuned", "in total", "in CPU time")
    for kind in options.only:
        print_table((f"batch, seed {options.seed}", *header), list(compare(kind, options)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
