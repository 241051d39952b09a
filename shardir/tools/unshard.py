"""`python -m shardir.tools.unshard FOLDER`: lets a trainer without shardir resume from a
checkpoint.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from shardir.integrations.trainer.optimizer_file import FILE, unshard
from shardir.support.errors import ShardirError


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m shardir.tools.unshard", description=f"Writes a checkpoint's {FILE}."
    )
    parser.add_argument(
        "checkpoint", type=Path, help="a checkpoint-N folder that a distributed trainer wrote"
    )
    checkpoint = parser.parse_args(argv).checkpoint
    try:
        unshard(checkpoint)
    except ShardirError as error:
        sys.exit(f"{parser.prog}: error: {error}")
    print(f"wrote {checkpoint / FILE}")


if __name__ == "__main__":
    main()
