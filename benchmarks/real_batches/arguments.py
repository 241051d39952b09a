"""The command line that both tables of real batches take."""

import argparse

from benchmarks.real_batches.examples import KINDS


def parse(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--seed", type=int, default=0, help="of the lengths and the tokens")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--warm-up", type=int, default=4, help="rounds that are left for compiles")
    parser.add_argument(
        "--shared-memory",
        action="store_true",
        help="on two processes: shardir's default on one node, in place of gloo",
    )
    parser.add_argument(
        "--bf16",
        action="store_true",
        help="for the trainers: TRL's default, which a CPU without bf16 instructions emulates",
    )
    return parser.parse_args()
