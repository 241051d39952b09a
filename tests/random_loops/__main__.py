"""Runs the seeds from FIRST up to LAST. Ranks stop at the first failure, after which they may be out of step."""

import argparse
import os
import sys
import tempfile
import traceback
from pathlib import Path

from tests.random_loops.programs import check
from tests.random_loops.setups import FOR_TWO_RANKS, SIMULATED


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", help="for checkpoints; all ranks need the same one")
    arguments = parser.parse_args()
    is_rank = "RANK" in os.environ
    failures = 0
    with tempfile.TemporaryDirectory() as own_folder:
        for seed in range(arguments.first, arguments.last):
            folder = Path(arguments.folder or own_folder, str(seed))
            try:
                check(seed, folder, FOR_TWO_RANKS if is_rank else SIMULATED, arguments.device)
            except Exception:
                traceback.print_exc()
                failures += 1
            if failures and is_rank:
                break
    print(f"{failures} of the programs failed")
    return bool(failures)


sys.exit(main())
