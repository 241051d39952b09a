"""Prints the table of features, a row at a time."""

import argparse
import gc
import os
from typing import NamedTuple

import torch
import torch.distributed as dist

from benchmarks.features.catalog import FEATURES
from benchmarks.models import WORKLOADS, Workload
from benchmarks.race import median, print_row, print_table, shared_folder

INTERFACES = ("parallelize", "distribute", "distribute_trainer")


class Size(NamedTuple):
    workload: Workload
    rounds: int


SIZES = {"small": Size(WORKLOADS["tiny"], rounds=15), "large": Size(WORKLOADS["small"], rounds=5)}


def cells(feature, size, arguments):
    """The ratio for each interface, and the milliseconds of the first one's peer."""
    ratios, peers = {}, []
    with shared_folder() as folder:
        for times in feature.races(size.workload, arguments.rounds or size.rounds, folder):
            medians = {name: median(each) for name, each in times.items()}
            seconds = {
                name: took.cpu if arguments.cpu_time else took.wall
                for name, took in medians.items()
            }
            peers.append(seconds.pop("peer"))
            ratios |= {name: f"{own / peers[-1]:.2f}" for name, own in seconds.items()}
    gc.collect()  # or the next feature's steps would pay for these models
    return f"{1e3 * peers[0]:.1f}", *(ratios.get(name, "") for name in INTERFACES)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(FEATURES), default=list(FEATURES))
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    parser.add_argument(
        "--shared-memory",
        action="store_true",
        help="shardir's default on one node, in place of gloo",
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    os.environ["SHARDIR_SHARED_MEMORY"] = str(int(arguments.shared_memory))
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    print_table(("feature", "peer", "input", "peer, ms", *INTERFACES), [])
    for name in arguments.only:
        feature = FEATURES[name]
        for size in arguments.sizes:
            print_row((name, feature.peer_name, size, *cells(feature, SIZES[size], arguments)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
